"""A checkpoint's tensors on their way into a server's model.

The model's own loader knows nothing of our formats. So it is handed packed tensors only for layers
that were built to take them, and any other quantized matrix as plain values.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from weight_tools.checkpoint import cache_scales
from weight_tools.checkpoint.matrices import Matrix, dequantize_fp8, dequantize_mxfp4
from weight_tools.codec import MXFP4Tensor, dequantize
from weight_tools.model.entries import Entry
from weight_tools.model.map import ModelMap

Weights = Iterable[tuple[str, Tensor]]


class Stream:
    def __init__(self, model: ModelMap, device: torch.device) -> None:
        self._model, self._device = model, device
        self._taken: set[str] = set()  # the entries whose layers take them as they are stored
        self._with_bookkeeping: set[str] = set()
        self._exact: set[str] = set()
        # For the rest of their layer, in this call or a later one.
        self._waiting: dict[str, Tensor] = {}

    def pass_on(self, parts: Sequence[Entry], with_bookkeeping: bool = False) -> None:
        """These reach the model as stored; `with_bookkeeping`, beside all else in their layer."""
        self._taken.update(part.name for part in parts)
        if with_bookkeeping:
            self._with_bookkeeping.update(part.name for part in parts)
            self._with_bookkeeping.update(part.expert.stack for part in parts if part.expert)

    def pass_exact_values(self, parts: Sequence[Entry]) -> None:
        """These packed matrices reach the model in bf16, with their transforms still to apply."""
        self._exact.update(part.name for part in parts)

    def __call__(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        return self._expanded(self._wanted(self._latest(weights)))

    def _latest(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Of several copies of a tensor, the one that the index names. A layer loads only once."""
        files = self._model.checkpoint.files
        copies: dict[str, list[Tensor]] = {}
        for key, tensor in weights:
            if key in files.superseded:
                copies.setdefault(key, []).append(tensor)
            else:
                yield key, tensor
        for key, found in copies.items():
            by_file = dict(zip(files.superseded[key], found, strict=False))
            yield key, found[0] if len(found) == 1 else by_file[files.tensors[key].file]

    def _wanted(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        ledger = self._model.ledger
        scales = set(ledger.cache_scales)
        for key, tensor in weights:
            if key in scales:
                yield from ((name, tensor) for name in cache_scales.standard_names(key))
            elif key not in ledger.dropped or key.rpartition(".")[0] in self._with_bookkeeping:
                yield key, tensor

    def _expanded(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        matrices = {
            part.name: entry.matrix
            for entry in self._model.entries.values()
            if entry.matrix.scheme and not entry.expert and entry.name not in self._taken
            for part in entry.matrix.parts
        }
        waiting = self._waiting
        for key, tensor in weights:
            matrix = matrices.get(key)
            # An update may bring plain values for a layer that was stored quantized.
            if matrix is None or (key == matrix.stored.name and tensor.dtype.itemsize > 1):
                yield key, tensor
                continue
            waiting[key] = tensor
            if all(part.name in waiting for part in matrix.parts):
                parts = [waiting.pop(part.name).to(self._device) for part in matrix.parts]
                values = _exact_values if matrix.name in self._exact else _values
                yield f"{matrix.name}.weight", values(matrix, *parts)


def _exact_values(
    matrix: Matrix, stored: Tensor, scale: Tensor, transform: Tensor | None = None
) -> Tensor:
    values = dequantize(_packed(matrix, stored, scale), torch.bfloat16)
    return values.T if matrix.transposed else values


def _packed(matrix: Matrix, codes: Tensor, scales: Tensor) -> MXFP4Tensor:
    return MXFP4Tensor(codes, scales.view(torch.uint8), torch.Size((matrix.n, matrix.k)))


def _values(
    matrix: Matrix, stored: Tensor, scale: Tensor, transform: Tensor | None = None
) -> Tensor:
    scheme = matrix.scheme
    assert scheme is not None
    if not matrix.is_mxfp4:
        return dequantize_fp8(stored, scale, scheme.tile, matrix.dtype)
    matrices = scheme.transform.matrices(transform) if scheme.transform else None
    values = dequantize_mxfp4(_packed(matrix, stored, scale), matrices, matrix.dtype)
    return values.T if matrix.transposed else values
