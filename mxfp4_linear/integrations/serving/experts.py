"""One rank's share of a layer of routed experts, quantized expert by expert as the tensors come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mxfp4_linear.backends.packed import PackedExperts
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.ops import packing
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.checkpoint.matrices import dequantize_fp8
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.codec import BLOCK, SCALE_BIAS, MXFP4Tensor, block_count, quantize, require_finite
from weight_tools.model.entries import Entry


@dataclass(frozen=True)
class Place:
    """Where a rank stands: among those that divide each expert, and those that deal them out."""

    local: Mapping[int, int]  # this rank's slot for each expert that it holds
    rank: int = 0
    ranks: int = 1


def share(intermediate: int, recipe: Recipe, rank: int, ranks: int) -> range:
    """A rank's part of the inner width. Whole blocks are dealt, so the last may get none."""
    unit = max(BLOCK, recipe.transform.size if recipe.transform else 0)
    each, more = divmod(-(-intermediate // unit), ranks)
    start, stop = ((r * each + min(r, more)) * unit for r in (rank, rank + 1))
    return range(min(start, intermediate), min(stop, intermediate))


def obstacles(
    parts: Sequence[Entry], count: int, hidden: int, top_k: int, weights_on_input: bool
) -> dict[str, bool]:
    """What any server may ask of the experts in `parts` that we do not do, and whether it does."""
    stored = len({part.expert.number for part in parts if part.expert})
    width = next((part.matrix.n for part in parts if part.split == "input"), None)
    return {
        "router weights on the input of several experts": weights_on_input and top_k > 1,
        "experts of other sizes than the checkpoint's": (stored, width) != (count, hidden),
    }


@dataclass(frozen=True)
class _Piece:
    """What some of a checkpoint's tensors give one projection of one expert."""

    entry: Entry
    keys: tuple[str, ...]
    is_bias: bool


class ExpertsShard:
    """`keys` are the tensors to hand to `take`, in any order. Then `finish` makes the weights."""

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        parts: Sequence[Entry],
        recipe: Recipe,
        place: Place,
    ) -> None:
        self.name, self.recipe, self.place, self._checkpoint = name, recipe, place, checkpoint
        down = next(part.matrix for part in parts if part.split == "input")
        self.hidden, self.columns = down.n, share(down.k, recipe, place.rank, place.ranks)
        self.is_gated = any(part.expert and part.expert.part == "gate_proj" for part in parts)
        pieces = [piece for part in parts for piece in self._pieces(part)]
        self.has_bias = any(piece.is_bias for piece in pieces)
        self.keys: dict[str, list[_Piece]] = {key: [] for piece in pieces for key in piece.keys}
        for piece in filter(self._is_here, pieces):
            for key in piece.keys:
                self.keys[key].append(piece)
        self.awaited = {key for key, own in self.keys.items() if own}
        self._waiting: dict[str, Tensor] = {}
        self._staged: list[MXFP4Tensor] = []  # up and down, in plain MXFP4
        self._biases: list[Tensor] = []

    @property
    def is_open(self) -> bool:
        return bool(self._staged)

    @property
    def is_idle(self) -> bool:
        return not (self.place.local and self.columns)

    def require_whole(self) -> None:
        if self.awaited:
            raise ValueError(f"the checkpoint lacks {min(self.awaited)}")

    def open(self, device: torch.device, dtype: torch.dtype, current: PackedExperts | None) -> None:
        """Make room for the tensors. An update, which may be partial, starts from the `current`."""
        count, width = len(self.place.local), len(self.columns)
        shapes = (count, width * (1 + self.is_gated), self.hidden), (count, self.hidden, width)
        self._dtype = dtype
        if current is None:
            self._staged = [_zeros(shape, device) for shape in shapes]
        else:
            self._staged = list(packing.unpack_experts(current))
        held = (current.up.bias, current.down.bias) if current else (None, None)
        self._biases = [
            torch.zeros(shape[:2], dtype=dtype, device=device) if bias is None else bias.clone()
            for shape, bias in zip(shapes, held, strict=True)
        ]

    def make_up(self) -> None:
        """Random weights, for a server that is told to load none."""
        for q in self._staged:
            q.codes.random_(256)
            q.scales.fill_(SCALE_BIAS - 12)
        self.awaited.clear()

    def take(self, key: str, tensor: Tensor) -> None:
        pieces = self.keys[key]
        self._waiting[key] = tensor
        # An update may bring plain values for experts that were stored quantized.
        is_plain = key == pieces[0].keys[0] and tensor.dtype.itemsize > 1
        keys = (key,) if is_plain else pieces[0].keys
        if all(each in self._waiting for each in keys):
            tensors = [self._waiting.pop(each) for each in keys]
            for piece in pieces:
                self._put(piece, tensors)
            self.awaited.difference_update(pieces[0].keys)

    def finish(self, nonlinearity: Nonlinearity, batch_invariant: bool) -> PackedExperts:
        (up, down), biases, self._staged, self._biases = self._staged, self._biases, [], []
        require_finite(up, self.name)
        require_finite(down, self.name)
        packed = packing.pack_experts(
            up, down, nonlinearity, self.recipe.activations, batch_invariant
        )
        transform = self.recipe.transform
        matrix = transform.matrices(None).to(up.codes.device) if transform else None
        first, second = (
            weight._replace(bias=bias if self.has_bias else None, transform=matrix)
            for weight, bias in zip((packed.up, packed.down), biases, strict=True)
        )
        return packed._replace(up=first, down=second)

    def _pieces(self, entry: Entry) -> list[_Piece]:
        matrix = entry.matrix
        keys = tuple(part.name for part in (matrix.stored, matrix.scale) if part)
        bias = matrix.stack_bias or self._checkpoint.tensors.get(f"{entry.name}.bias")
        return [_Piece(entry, keys, False)] + ([_Piece(entry, (bias.name,), True)] if bias else [])

    def _is_here(self, piece: _Piece) -> bool:
        assert piece.entry.expert is not None
        # The ranks' outputs are summed, so only one may add the last bias.
        is_repeated = piece.is_bias and piece.entry.split == "input" and self.place.rank > 0
        return (
            piece.entry.expert.number in self.place.local and bool(self.columns) and not is_repeated
        )

    def _put(self, piece: _Piece, tensors: list[Tensor]) -> None:
        entry, matrix = piece.entry, piece.entry.matrix
        assert entry.expert is not None
        if len(self._checkpoint.weights[entry.key].shape) == 3:
            tensors = [tensor[entry.expert.number] for tensor in tensors]
        is_down, own = entry.split == "input", self.columns
        rows = matrix.rows if is_down else matrix.rows[own.start : own.stop]
        columns = own if is_down else range(self.hidden)
        first = len(own) if self.is_gated and entry.expert.part == "up_proj" else 0
        slot = self.place.local[entry.expert.number], slice(first, first + len(rows))
        staged, wanted = self._staged[is_down], slice(rows.start, rows.stop, rows.step)
        if piece.is_bias:
            self._biases[is_down][slot] = tensors[0][wanted]
        elif tensors[0].dtype == torch.uint8:
            blocks = slice(columns.start // BLOCK, columns.stop // BLOCK)
            codes = tensors[0].reshape(len(tensors[0]), -1, BLOCK // 2)
            staged.codes[slot] = codes[wanted, blocks].flatten(1)
            staged.scales[slot] = tensors[1].view(torch.uint8)[wanted, blocks]
        else:
            values, device = tensors[0], staged.codes.device
            if len(tensors) > 1 and matrix.scheme:
                tile = matrix.scheme.tile
                values = dequantize_fp8(values.to(device), tensors[1], tile, matrix.dtype)
            values = (values.T if matrix.transposed else values)[
                wanted, columns.start : columns.stop
            ]
            q = quantize(values.to(device), self.recipe.rule)
            staged.codes[slot], staged.scales[slot] = q.codes, q.scales


def _zeros(shape: tuple[int, ...], device: torch.device) -> MXFP4Tensor:
    blocks = block_count(shape[-1])
    codes, scales = (
        torch.zeros(*shape[:-1], width, dtype=torch.uint8, device=device)
        for width in (blocks * BLOCK // 2, blocks)
    )
    return MXFP4Tensor(codes, scales, torch.Size(shape))
