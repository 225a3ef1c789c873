"""How each chosen matrix becomes an MXFP4 layer: carried over, calibrated or rounded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.quantizing import ErrorMeter, quantize_matrix
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.checkpoint.writer import OutputLayer
from weight_tools.codec import MXFP4Tensor
from weight_tools.convert.recipe import Recipe
from weight_tools.model.entries import Entry
from weight_tools.model.map import ModelMap
from weight_tools.transforms import hadamard


@dataclass
class Calibrated:
    matrices: dict[str, Matrix] = field(default_factory=dict)  # in MXFP4
    errors: dict[str, float] = field(default_factory=dict)
    kept: dict[str, Matrix] = field(default_factory=dict)  # compensated, but not quantized
    transforms: dict[str, Tensor] = field(default_factory=dict)  # fitted with no text
    planned: Collection[str] = ()  # in a dry run, the layers that would be calibrated


class Calibrator(Protocol):
    def record(self) -> dict[str, Any]:
        """What identifies the calibration data."""

    def run(
        self, model: ModelMap, chosen: Mapping[str, Matrix], recipe: Recipe, work: Path
    ) -> Calibrated:
        """Quantize those of `chosen` that it can, keeping resumable results under `work`."""


def output_layer(
    entry: Entry, recipe: Recipe, calibrated: Calibrated, device: torch.device
) -> OutputLayer:
    matrix = entry.matrix
    if matrix.name in calibrated.matrices:
        return carried_layer(
            calibrated.matrices[matrix.name], "auto", calibrated.errors[matrix.name]
        )
    if matrix.is_mxfp4:
        return carried_layer(matrix, recipe.activations, None)
    matrices = calibrated.transforms.get(matrix.name)
    if matrices is None and recipe.transform == "hadamard" and not entry.expert:
        matrices = hadamard()  # stock servers cannot transform the inputs of experts
    if entry.expert and matrix.name in calibrated.planned:
        matrices = recipe.experts_transform()
    is_fitted = matrix.name in calibrated.transforms or matrix.name in calibrated.planned
    any_fitted = bool(calibrated.matrices or calibrated.transforms or calibrated.planned)
    activations = recipe.activations_for(is_fitted, any_fitted)
    transform = None if matrices is None else LazyTensor.of(matrices)

    def compute() -> tuple[MXFP4Tensor, float]:
        meter = ErrorMeter(matrix, activations)
        q = quantize_matrix(matrix, recipe.rule, matrices, device, meter)
        return q, meter.result()

    return OutputLayer(matrix.n, matrix.k, activations, transform, compute)


def carried_layer(matrix: Matrix, activations: str, error: float | None) -> OutputLayer:
    assert matrix.scheme is not None
    transform: StoredTensor | LazyTensor | None = matrix.transform_tensor
    is_per_block = transform is not None and len(transform.shape) == 3
    if not is_per_block and (shared := matrix.read_transform()) is not None:
        transform = LazyTensor.of(shared)
    chosen = matrix.scheme.activations if activations == "auto" else activations
    return OutputLayer(matrix.n, matrix.k, chosen, transform, lambda: (matrix.read_mxfp4(), error))
