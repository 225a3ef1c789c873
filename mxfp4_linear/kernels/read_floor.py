"""The least that a GEMM must do: read its weights once."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def read_kernel(words_ptr, sums_ptr, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """A program sums BLOCK of the `count` words, so that its loads cannot be dropped."""
    wait_for_previous_kernel(PDL)
    let_next_kernel_start(PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(words_ptr + offsets, offsets < count, 0)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(words).to(tl.float32))
