"""The two ops behind `mxfp4_linear.rows`: one reduces each row, and one maps it to another."""

from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.ops.registration import define_op
from mxfp4_linear.reference import rows as row_reference


def _implementation(x: Tensor) -> Any:
    if not x.is_cuda or x.numel() == 0:
        return row_reference
    from mxfp4_linear.backends import rows  # imports Triton, which a CPU install may lack

    return rows


def _run_reduce(x: Tensor, dim: int, kind: str) -> Tensor:
    with torch.cuda.device_of(x):
        y: Tensor = _implementation(x).reduce(x, dim, kind)
    return y.reshape(x.shape[:dim] + x.shape[dim + 1 :]).contiguous()


def run_map(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """`map_rows` on the device of x. An op cannot return None, so a missing sum is empty."""
    with torch.cuda.device_of(x):
        y, summed = _implementation(x).map_rows(x, *arguments)
    return y, x.new_empty(0) if summed is None else summed


reduce_rows = define_op(
    "reduce_rows",
    "(Tensor x, int dim, str kind) -> Tensor",
    _run_reduce,
    lambda x, dim, kind: x.new_empty(
        x.shape[:dim] + x.shape[dim + 1 :], dtype=torch.int64 if "arg" in kind else x.dtype
    ),
)
map_rows = define_op(
    "map_rows",
    "(Tensor x, int dim, str kind, Tensor? residual, Tensor? weight, Tensor? bias, float eps) "
    "-> (Tensor, Tensor)",
    run_map,
    lambda x, dim, kind, residual, *_: (
        x.new_empty(x.shape),
        x.new_empty(0 if residual is None else x.shape),
    ),
)
