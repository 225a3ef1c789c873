"""Rings of slots in shared memory, which one warp fills by TMA while others empty them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxfp4_linear.kernels.hopper.renamed import REINTERPRET


@gluon.constexpr_function
def _ring_shape(slots, block):
    return [slots, *block]


@gluon.jit
def ring(source, SLOTS: gl.constexpr):
    """Room for SLOTS blocks of the descriptor `source`."""
    SHAPE: gl.constexpr = _ring_shape(SLOTS, source.block_type.shape)
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.constexpr_function
def _joined(block):
    *leading, halves, rows, columns = block
    return [*leading, halves * rows, columns]


@gluon.jit
def ring_of_halves(source, SLOTS: gl.constexpr):
    """The same for blocks [..., 2, rows, columns] of x, as [..., 2 rows, columns]."""
    BLOCK: gl.constexpr = _joined(source.block_type.shape)
    BITS: gl.constexpr = source.dtype.primitive_bitwidth
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, BITS, rank=len(BLOCK))
    return gl.allocate_shared_memory(source.dtype, _ring_shape(SLOTS, BLOCK), SWIZZLED)


@gluon.jit
def in_shorter_slots(blocks, ROWS: gl.constexpr):
    """The memory of a ring of [rows, columns] blocks, as more blocks of fewer rows."""
    if blocks.shape[1] == ROWS:
        return blocks
    else:
        SLOTS: gl.constexpr = blocks.shape[0] * blocks.shape[1] // ROWS
        return getattr(blocks, REINTERPRET)(
            blocks.dtype, [SLOTS, ROWS, blocks.shape[2]], blocks.layout
        )


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr):
    each = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(each.index(slot), count=ARRIVALS)
    return each


@gluon.jit
def here(value):
    """An int32 or an aligned pointer, from which nothing may be computed any earlier.

    The compiler would do what warps have in common before they part ways, and spill the results.
    """
    if value.dtype.is_ptr():
        same = gl.inline_asm_elementwise("", "=l,0", [value], value.dtype, is_pure=False, pack=1)
        return gl.multiple_of(same, 16)
    else:
        return gl.inline_asm_elementwise("", "=r,0", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def advance(slot, phase, STAGES: gl.constexpr):
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
