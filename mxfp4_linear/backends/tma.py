"""Launching a kernel that reads operands through Hopper's tensor memory accelerator (TMA).

Triton encodes each descriptor anew on every launch, which takes longer than the launch itself.
An encoding depends only on an address and a tiling, so here it is made once.
"""

import functools
import inspect
import json
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mxfp4_linear.backends.launch import Encoder, Kernel, Launch

_KEPT_ENCODINGS = 16384  # a layer has two for each tile that it uses, and each x has one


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

    def argument_types(self) -> list[str]:
        """Of what stands for a descriptor in a launch: its encoding, shape and strides."""
        return ["nvTmaDesc", *["i32"] * len(self.shape), *["i64"] * len(self.shape)]


class TiledKernel(Kernel):
    """A kernel whose first parameters are descriptors. It is called with their tensors."""

    def __init__(
        self, function: Any, grid: tuple[int, ...], tilings: Sequence[Tiling], **keywords: Any
    ) -> None:
        super().__init__(function, grid, **keywords)
        self.tilings = tilings

    def _jit_arguments(self, arguments: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(self.tilings, arguments, strict=False)
        described = [tiling.describe(tensor.data_ptr()) for tiling, tensor in pairs]
        return [*described, *arguments[len(described) :]]

    def _launcher(self, compiled: Any, example: Sequence[Any]) -> Launch:
        pairs = zip(self.tilings, compiled.metadata.tensordesc_meta, strict=True)
        encoders = [_encoder(tiling, json.dumps(settings)) for tiling, settings in pairs]
        encoded_types = tuple(name for tiling in self.tilings for name in tiling.argument_types())
        return self._bind(compiled, _encoded_launcher(compiled, encoded_types), example, encoders)


@functools.cache
def _encoded_launcher(compiled: Any, encoded_types: tuple[str, ...]) -> Any:
    """Triton's launcher for descriptors that are encoded already. Every M of a kernel shares it."""
    others = list(compiled.src.signature.values())[len(compiled.metadata.tensordesc_meta) :]
    return triton.runtime.driver.active.launcher_cls(
        SimpleNamespace(signature=dict(enumerate([*encoded_types, *others]))),
        compiled.metadata._replace(tensordesc_meta=None),
    )


@functools.lru_cache(maxsize=_KEPT_ENCODINGS)
def _encoder(tiling: Tiling, settings_json: str) -> Encoder:
    """One for all kernels that read such a tensor, so that they share its encodings."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    settings = json.loads(settings_json)
    # After 3.6, Triton added a parameter that NVIDIA's encoding does not use.
    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
    return functools.partial(
        _encoded, lambda address: make_tensordesc_arg(tiling.describe(address), settings, *unused)
    )


@functools.lru_cache(maxsize=_KEPT_ENCODINGS)
def _encoded(encoder: Encoder, address: int) -> list[Any]:
    return encoder(address)
