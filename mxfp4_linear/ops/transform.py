"""`block_transform` as an op of its own. Inside a layer the transform is part of quantizing."""

import torch
from torch import Tensor

from mxfp4_linear.ops.registration import WithoutGradient, define_op
from weight_tools import transforms


def block_transform(
    x: Tensor, matrices: Tensor, transposed: bool = False, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Each block of G in the last dimension times T.T, or times T if `transposed`.

    `matrices` is one T of [G, G] for all blocks, or [K/G, G, G]; G is a power of two up to 128.
    Sums are in fp32 (fp64 for fp64 inputs), rounded once to `out_dtype` or the dtype of x.
    """
    out_dtype = out_dtype or x.dtype
    if x.dim() == 0 or not x.is_floating_point() or not out_dtype.is_floating_point:
        raise ValueError(
            f"block_transform takes and gives floating-point rows, "
            f"not {x.dtype} {list(x.shape)} to {out_dtype}"
        )
    transforms.block_size(matrices, x.shape[-1])
    if matrices.device != x.device:
        raise ValueError(f"x is on {x.device} but the matrices are on {matrices.device}: move one")
    y: Tensor = _transform_op(x.detach(), matrices.detach(), transposed, out_dtype)
    if x.requires_grad and torch.is_grad_enabled():
        y = WithoutGradient.apply(y, x)
    return y


def _run(x: Tensor, matrices: Tensor, transposed: bool, out_dtype: torch.dtype) -> Tensor:
    if not x.is_cuda or x.dtype == torch.float64 or x.numel() == 0:
        return transforms.apply_blocks(x, matrices.mT if transposed else matrices, out_dtype)
    from mxfp4_linear.backends import steps  # imports Triton, which a CPU install may lack

    with torch.cuda.device_of(x):
        return steps.transform(x, matrices, transposed, out_dtype)


_transform_op = define_op(
    "block_transform",
    "(Tensor x, Tensor matrices, bool transposed, ScalarType out_dtype) -> Tensor",
    _run,
    lambda x, matrices, transposed, out_dtype: x.new_empty(x.shape, dtype=out_dtype),
)
