"""Room for results and scratch."""

from collections.abc import Callable

import torch
from torch import Tensor


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """f(x) is a new contiguous tensor on the device of x."""
    return lambda x: x.new_empty(shape, dtype=dtype)
