"""The row kernels in plain torch: their twins, and the path on the CPU."""

import torch
from torch import Tensor
from torch.nn import functional

_SELECTIONS = {"min": torch.amin, "max": torch.amax, "argmin": torch.argmin, "argmax": torch.argmax}


def reduce(x: Tensor, dim: int, kind: str) -> Tensor:
    if kind == "sum":
        return x.sum(dim, dtype=torch.float32).to(x.dtype)
    return _SELECTIONS[kind](x, dim)


def map_rows(
    x: Tensor,
    dim: int,
    kind: str,
    other: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """The result, computed in fp32 and rounded once; and for a norm with a residual, the sum."""
    summed = None if other is None or kind == "silu_mul" else (x + other).contiguous()
    rows = (x if summed is None else summed).float()
    if kind == "softmax":
        y = rows.softmax(dim)
    elif kind == "rms_norm":
        y = rows * (rows.square().mean(dim, keepdim=True) + eps).rsqrt()
    elif kind == "layer_norm":
        y = functional.layer_norm(rows, rows.shape[-1:], eps=eps)
    else:
        assert other is not None
        y = functional.silu(rows) * other
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y.to(x.dtype).contiguous(), summed
