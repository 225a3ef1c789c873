"""Rings of slots in shared memory, which one warp fills by TMA while others empty them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton renamed these after 3.6.
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_REINTERPRET = gl.constexpr(
    "_" * hasattr(gl.shared_memory_descriptor, "_reinterpret") + "reinterpret"
)


@gluon.constexpr_function
def _ring_shape(slots, block):
    return [slots, *block]


@gluon.jit
def ring(source, SLOTS: gl.constexpr):
    """Room for SLOTS blocks of the descriptor `source`."""
    SHAPE: gl.constexpr = _ring_shape(SLOTS, source.block_type.shape)
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def in_shorter_slots(blocks, ROWS: gl.constexpr):
    """The memory of a ring of [rows, columns] blocks, as more blocks of fewer rows."""
    if blocks.shape[1] == ROWS:
        return blocks
    else:
        SLOTS: gl.constexpr = blocks.shape[0] * blocks.shape[1] // ROWS
        return getattr(blocks, _REINTERPRET)(
            blocks.dtype, [SLOTS, ROWS, blocks.shape[2]], blocks.layout
        )


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    each = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(each.index(slot), count=ARRIVALS)
    return each


@gluon.jit
def advance(slot, phase, STAGES: gl.constexpr):
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
