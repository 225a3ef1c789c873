"""How each chosen matrix becomes an MXFP4 layer: carried over, calibrated or rounded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from weight_tools.checkpoint import names
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.quantizing import ErrorMeter, quantize_matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.checkpoint.writer import OutputLayer
from weight_tools.codec import BLOCK, MXFP4Tensor
from weight_tools.convert.recipe import Recipe
from weight_tools.transforms import hadamard


@dataclass
class Calibrated:
    matrices: dict[str, Matrix] = field(default_factory=dict)  # in MXFP4
    errors: dict[str, float] = field(default_factory=dict)
    kept: dict[str, Matrix] = field(default_factory=dict)  # compensated, but not quantized


class Calibrator(Protocol):
    def record(self) -> dict[str, Any]:
        """What identifies the calibration data."""

    def run(
        self, checkpoint: Checkpoint, chosen: Mapping[str, Matrix], recipe: Recipe, work: Path
    ) -> Calibrated:
        """Quantize those of `chosen` that it can, keeping resumable results under `work`."""


def output_layer(
    matrix: Matrix, recipe: Recipe, calibrated: Calibrated, device: torch.device
) -> OutputLayer:
    if matrix.name in calibrated.matrices:
        return _carried(calibrated.matrices[matrix.name], "auto", calibrated.errors[matrix.name])
    if matrix.is_mxfp4:
        return _carried(matrix, recipe.activations, None)
    # No server can transform the inputs of experts.
    rotate = recipe.transform != "none" and not names.EXPERT.match(matrix.name)
    matrices = hadamard() if rotate else None
    if matrices is not None and recipe.transform == "wush":
        # With nothing to fit them to, as in a dry run, every block's matrix is Hadamard's.
        matrices = matrices.bfloat16().expand(matrix.k // BLOCK, BLOCK, BLOCK)
    transform = None if matrices is None else LazyTensor.of(matrices)

    def compute() -> tuple[MXFP4Tensor, float]:
        meter = ErrorMeter(matrix)
        q = quantize_matrix(matrix, recipe.rule, matrices, device, meter)
        return q, meter.result()

    return OutputLayer(matrix.n, matrix.k, recipe.fresh_activations, transform, compute)


def kept_weight(source: Matrix, compensated: Matrix) -> LazyTensor:
    """The weight of a layer that calibration kept, in its source's type and orientation."""

    def read() -> torch.Tensor:
        weight = compensated.read().to(source.dtype)
        return weight.T.contiguous() if source.transposed else weight

    return LazyTensor(source.dtype, source.stored.shape, read)


def _carried(matrix: Matrix, activations: str, error: float | None) -> OutputLayer:
    assert matrix.scheme is not None
    transform: StoredTensor | LazyTensor | None = matrix.transform_tensor
    is_per_block = transform is not None and len(transform.shape) == 3
    if not is_per_block and (shared := matrix.read_transform()) is not None:
        transform = LazyTensor.of(shared)
    chosen = matrix.scheme.activations if activations == "auto" else activations
    return OutputLayer(matrix.n, matrix.k, chosen, transform, lambda: (matrix.read_mxfp4(), error))
