"""Allocating with little host work."""

from collections.abc import Callable

import torch
from torch import Tensor

# What Inductor's own code calls: the same allocator, in under half the time of `new_empty`.
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """f(x) is a new contiguous tensor on the device of x, which must be the current one."""
    strides = torch.empty(shape, device="meta").stride()

    def allocate(x: Tensor) -> Tensor:
        if x.is_cuda:
            fresh: Tensor = _empty_on_current_gpu(shape, strides, dtype)
            return fresh
        return x.new_empty(shape, dtype=dtype)

    return allocate
