"""How Hopper's tensor memory accelerator (TMA) reads an operand."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


class Tiling(NamedTuple):
    """A tensor that is read `block` at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    block: tuple[int, ...]
    swizzle_bytes: int = 0
    strides: tuple[int, ...] = ()  # row-major unless given

    def describe(self, address: int) -> Any:
        base = SimpleNamespace(dtype=self.dtype, data_ptr=lambda: address)
        rank = len(self.shape)
        strides = [*self.strides] or [math.prod(self.shape[axis + 1 :]) for axis in range(rank)]
        layout = gl.NVMMASharedLayout(self.swizzle_bytes, 8 * self.dtype.itemsize, rank=rank)
        return TensorDescriptor(base, [*self.shape], strides, [*self.block], layout)
