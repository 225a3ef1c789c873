"""The least that a GEMM must do: read its weights once."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def read_kernel(words_ptr, rows_ptr, sums_ptr, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """A program sums BLOCK of the `count` words, so that its loads cannot be dropped.

    With `rows_ptr` the words are [rows, count], and the grid's second axis takes the listed rows.
    """
    wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)
    if rows_ptr is not None:
        words_ptr += tl.load(rows_ptr + tl.program_id(1)).to(tl.int64) * count
        sums_ptr += tl.program_id(1) * tl.num_programs(0)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(words_ptr + offsets, offsets < count, 0)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(words).to(tl.float32))
