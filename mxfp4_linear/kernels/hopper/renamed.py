"""What Gluon renamed after Triton 3.6."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
copy_to_shared = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
REINTERPRET = gl.constexpr(
    "_reinterpret" if hasattr(gl.shared_memory_descriptor, "_reinterpret") else "reinterpret"
)
