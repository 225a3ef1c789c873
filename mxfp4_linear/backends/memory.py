"""Room for results and scratch, and operands as kernels read them."""

from collections.abc import Callable

import torch
from torch import Tensor


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """f(x) is a new contiguous tensor on the device of x."""
    return lambda x: x.new_empty(shape, dtype=dtype)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as kernels assume."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
