"""A transformers model's routed experts as one `MXFP4Experts`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear import reference
from mxfp4_linear.experts import MXFP4Experts
from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.experts import Experts, routing
from mxfp4_linear.integrations.transformers.modules import Piece
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import warn_once
from mxfp4_linear.ops import packing
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.codec import MXFP4Tensor

_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")


def assemble(
    loop: Experts, path: str, pieces: Mapping[str, Piece], dtype: torch.dtype
) -> nn.Module:
    """What takes the place of `loop`, which stands at `path`. `pieces` go by their own paths."""
    numbers = range(loop.num_experts)
    by_part = [[pieces[f"{path}.{number}.{part}"] for number in numbers] for part in loop.parts]
    nonlinearity = _nonlinearity(loop)
    if all(isinstance(piece.weight, MXFP4Tensor) for piece in pieces.values()):
        if nonlinearity and _are_alike(by_part):
            return RoutedExperts(loop, by_part, nonlinearity)
        reason = "they differ in transforms" if nonlinearity else "their nonlinearity is unknown"
        warn_once(f"routed experts run one by one, which is slower: {reason}")
    filled = Experts(modules.outline(loop))
    for name, piece in pieces.items():
        filled.set_submodule(name.removeprefix(f"{path}."), piece.module(dtype))
    return filled


class RoutedExperts(MXFP4Experts):
    """It is called as transformers calls its experts. `by_part` has a list for each projection."""

    def __init__(
        self, loop: Experts, by_part: Sequence[Sequence[Piece]], nonlinearity: Nonlinearity
    ) -> None:
        (up, up_bias), (down, down_bias) = _stack(by_part[:-1]), _stack(by_part[-1:])
        first, last = by_part[0][0], by_part[-1][0]
        transform = first.transform, last.transform
        name = nonlinearity.name
        super().__init__(up, down, up_bias, down_bias, name, first.activations, transform=transform)
        self.nonlinearity, self.parts = nonlinearity, loop.parts
        modules.remember(self, loop)

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        route = routing(hidden_states, top_k_index, top_k_weights, self.num_experts)
        return super().forward(hidden_states, *route)

    def projections(self) -> Iterator[tuple[str, "Projection"]]:
        """Each expert's matrices, by their paths under this module."""
        for number, place in itertools.product(range(self.num_experts), range(len(self.parts))):
            yield f"{number}.{self.parts[place]}", Projection(self, number, place)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}0.down_proj.mxfp4_format" in state_dict:
            self._gather(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _gather(self, state: dict[str, Any], prefix: str) -> None:
        """Migrates a state dict that holds an `MXFP4Linear` for each expert and projection."""
        by_part: list[list[Piece]] = [[] for _ in self.parts]
        for path, own in self.projections():
            layer = MXFP4Linear(own.quantized_weight(), own.bias, activations=self.activations)
            start = f"{prefix}{path}."
            keys = [key for key in state if key.startswith(start)]
            layer.load_state_dict({key.removeprefix(start): state.pop(key) for key in keys})
            piece = Piece(layer.quantized_weight(), layer.bias, layer.transform, layer.activations)
            by_part[own.place].append(piece)
        if not _are_alike(by_part):
            raise ValueError(f"the stored experts of {prefix[:-1]} differ in their transforms")
        gathered = RoutedExperts(Experts(modules.outline(self)), by_part, self.nonlinearity)
        state |= gathered.state_dict(prefix=prefix)


@dataclass(frozen=True)
class Projection:
    """One matrix of one expert, for code that reads it as it would an `MXFP4Linear`."""

    experts: RoutedExperts
    number: int
    place: int  # among `experts.parts`

    @property
    def in_features(self) -> int:
        return self.experts.intermediate_size if self._is_down else self.experts.hidden_size

    @property
    def out_features(self) -> int:
        return self.experts.hidden_size if self._is_down else self.experts.intermediate_size

    @property
    def activations(self) -> str:
        return self.experts.activations

    @property
    def transform(self) -> Tensor | None:
        return self.experts.down_transform if self._is_down else self.experts.up_transform

    @property
    def bias(self) -> Tensor | None:
        stack = self.experts.down_bias if self._is_down else self.experts.up_bias
        return None if stack is None else stack.data[self.number, self._rows]

    def quantized_weight(self) -> MXFP4Tensor:
        q = packing.unpack_expert(self.experts.packed, self.number)[self._is_down]
        shape = torch.Size((self.out_features, self.in_features))
        return MXFP4Tensor(q.codes[self._rows], q.scales[self._rows], shape)

    @property
    def _is_down(self) -> bool:
        return self.place == len(self.experts.parts) - 1

    @property
    def _rows(self) -> slice:
        start = 0 if self._is_down else self.place * self.out_features
        return slice(start, start + self.out_features)


def _stack(by_part: Sequence[Sequence[Piece]]) -> tuple[MXFP4Tensor, Tensor | None]:
    """[experts, the rows of each part in turn, ...]"""
    pieces: list[Any] = [piece for expert in zip(*by_part, strict=True) for piece in expert]

    def stacked(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).unflatten(0, (len(by_part[0]), -1))

    codes, scales = stacked([p.weight.codes for p in pieces]), [p.weight.scales for p in pieces]
    shape = torch.Size((*codes.shape[:2], pieces[0].weight.shape[1]))
    bias = None if pieces[0].bias is None else stacked([piece.bias for piece in pieces])
    return MXFP4Tensor(codes, stacked(scales), shape), bias


def _are_alike(by_part: Sequence[Sequence[Piece]]) -> bool:
    ups, downs = list(itertools.chain(*by_part[:-1])), by_part[-1]
    return len({piece.activations for piece in (*ups, *downs)}) == 1 and all(
        modules.are_equal(piece.transform, same[0].transform)
        for same in (ups, downs)
        for piece in same
    )


def _nonlinearity(loop: Experts) -> Nonlinearity | None:
    """That of ours which gives what the model's own code does, over the range of any input."""
    shell = modules.outline(loop)
    limit, alpha = (
        next(
            (x for name in names if isinstance(x := getattr(shell, name, None), int | float)), None
        )
        for names in (_LIMITS, _ALPHAS)
    )
    sizes = torch.logspace(-2, 4, 25, device="cpu", dtype=torch.float32)
    grid = torch.cartesian_prod(*[torch.cat((-sizes, sizes))] * (len(loop.parts) - 1))
    halves = grid.view(len(grid), -1).split(1, dim=1)
    candidates = [Nonlinearity.named("relu2")]
    if len(halves) == 2:
        limit = limit if limit and limit > 0 else None
        candidates = [Nonlinearity.named(name, limit) for name in ("silu", "gelu_tanh")]
        candidates.append(Nonlinearity.named("swiglu_oai", limit, alpha))
    own, both = loop.activate(halves), torch.cat(halves, dim=1)
    # Each side may lose the last places of a gate that is nearly shut, which `up` then multiplies.
    slack = 1e-5 * own.abs() + 1e-6 * halves[-1].abs()
    fits = (c for c in candidates if ((reference.activate(both, c) - own).abs() <= slack).all())
    return next(fits, None)
