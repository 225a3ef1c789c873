"""Reductions, softmax and norms along rows of any length and stride.

They take bf16, fp16 or fp32, compute in fp32 and round once. As in torch, NaN is both the smallest
and the largest value, and of equal values the first wins.
"""

from typing import Any, overload

import torch
from torch import Tensor

from mxfp4_linear.ops.registration import WithoutGradient
from mxfp4_linear.ops.rows import map_rows, reduce_rows

__all__ = ["argmax", "argmin", "layer_norm", "max", "min", "rms_norm", "softmax", "sum"]

_DTYPES = torch.bfloat16, torch.float16, torch.float32
_MAX_ROWS = _MAX_LENGTH = 2**31 - 2**18  # the kernels count both in 32 bits, past the end too


def sum(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _reduce(x, dim, "sum", keepdim)


def min(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """The values alone, as `torch.amin` gives them."""
    return _reduce(x, dim, "min", keepdim)


def max(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """The values alone, as `torch.amax` gives them."""
    return _reduce(x, dim, "max", keepdim)


def argmin(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _reduce(x, dim, "argmin", keepdim)


def argmax(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    return _reduce(x, dim, "argmax", keepdim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    y, _ = map_rows(x.detach(), _checked_dim(x, dim), "softmax", None, None, None, 0.0)
    return _without_gradient(y, x)


@overload
def rms_norm(x: Tensor, weight: Tensor | None = ..., eps: float = ...) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = ..., eps: float = ..., *, residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Any:
    """Along the last dimension. With `residual`, returns the norm of x + residual, and that sum."""
    return _norm(x, "rms_norm", residual, weight, None, eps)


@overload
def layer_norm(
    x: Tensor, weight: Tensor | None = ..., bias: Tensor | None = ..., eps: float = ...
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """Along the last dimension. With `residual`, returns the norm of x + residual, and that sum."""
    return _norm(x, "layer_norm", residual, weight, bias, eps)


def _reduce(x: Tensor, dim: int, kind: str, keepdim: bool) -> Tensor:
    dim = _checked_dim(x, dim)
    if kind != "sum" and x.shape[dim] == 0:
        raise ValueError(f"dimension {dim} of {list(x.shape)} is empty, so it has no {kind}")
    y = _without_gradient(reduce_rows(x.detach(), dim, kind), x)
    return y.unsqueeze(dim) if keepdim else y


def _norm(
    x: Tensor,
    kind: str,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    dim = _checked_dim(x, -1)
    operands = {"residual": residual, "weight": weight, "bias": bias}
    for name, tensor in operands.items():
        shape, dtypes = (x.shape, [x.dtype]) if name == "residual" else (x.shape[-1:], _DTYPES)
        if tensor is not None and not (
            tensor.shape == shape and tensor.dtype in dtypes and tensor.device == x.device
        ):
            raise ValueError(
                f"the {name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on "
                f"{x.device}, not {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            )
    detached = [None if tensor is None else tensor.detach() for tensor in operands.values()]
    y, summed = map_rows(x.detach(), dim, kind, *detached, eps)
    y = _without_gradient(y, x)
    return y if residual is None else (y, _without_gradient(summed, x))


def _checked_dim(x: Tensor, dim: int) -> int:
    if x.dtype not in _DTYPES:
        raise ValueError(f"row kernels take bfloat16, float16 or float32, not {x.dtype}")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"a tensor of shape {list(x.shape)} has no dimension {dim}")
    if x.shape[dim] > _MAX_LENGTH or x.numel() > _MAX_ROWS * x.shape[dim]:
        raise ValueError(f"{list(x.shape)} has over {_MAX_ROWS:,} rows or columns: split it")
    return dim % x.dim()


def _without_gradient(y: Tensor, x: Tensor) -> Tensor:
    needs_one = x.requires_grad and torch.is_grad_enabled() and y.is_floating_point()
    return WithoutGradient.apply(y, x) if needs_one else y
