"""A tile of weights whose rows come in equal runs from SLOTS matrices of a stack."""

import triton
import triton.language as tl


@triton.jit
def rows_of_tile(matrices, tile, ROWS: tl.constexpr, SLOTS: tl.constexpr):
    """For each of a tile's ROWS, as [ROWS, 1]: its matrix, and which row of that matrix it is.

    `matrices` is a pointer to one matrix; or with SLOTS > 1, (the stack, SLOTS places in it, the
    elements from one place to the next).
    """
    EACH: tl.constexpr = ROWS // SLOTS
    if SLOTS == 1:
        return matrices, tile * ROWS + tl.arange(0, ROWS)[:, None]
    else:
        places = tl.broadcast_to(matrices[1][:, None], (SLOTS, EACH)).reshape(ROWS)[:, None]
        rows = tile * EACH + tl.arange(0, ROWS)[:, None] % EACH
        return matrices[0] + places.to(tl.int64) * matrices[2], rows
