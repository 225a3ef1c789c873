"""How a GEMM ends: bias and one rounding, at once or after its splits of K are summed."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def store_tile(out_ptr, acc, bias_ptr, tokens, features, part, M, N: tl.constexpr):
    """Write `acc` to slab `part` of out [parts, M, N]. The indices broadcast to its shape."""
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + features, features < N, 0.0).to(tl.float32)
    tl.store(out_ptr + (part * M + tokens) * N + features, acc, (tokens < M) & (features < N))


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def sum_splits_kernel(
    partials_ptr,
    bias_ptr,
    y_ptr,
    M,
    N: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """y [M, N] = partials [SPLIT, M, N] summed in order, plus bias. A program owns BLOCK of y."""
    # The GEMM before this one has already waited for all earlier work.
    let_next_kernel_start(PDL)
    wait_for_previous_kernel(PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < M * N
    total = tl.load(partials_ptr + offsets, inside)
    for part in tl.static_range(1, SPLIT):
        total += tl.load(partials_ptr + part * (M * N) + offsets, inside)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + offsets % N).to(tl.float32)
    tl.store(y_ptr + offsets, total, inside)
