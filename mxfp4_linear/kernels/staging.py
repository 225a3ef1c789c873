"""Activations made ready for a GEMM that multiplies bf16: transformed, quantized and padded."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.mx import round_activations, split_bf16
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel
from mxfp4_linear.kernels.transform import prefetch_matrices, transform_activations


@triton.jit
def store_staged(
    x, transform_ptr, staged_ptr, rows, first_column, M,
    K: tl.constexpr, WIDTH: tl.constexpr, ACTIVATIONS: tl.constexpr, TERMS: tl.constexpr,
    G: tl.constexpr, PER_BLOCK: tl.constexpr,
):  # fmt: skip
    """Write a tile of x, zero past K, to staged [TERMS, M, WIDTH]. `rows` is [tile rows, 1].

    The terms add up to the value exactly: that is how fp16 and fp32 pass through bf16.
    """
    if transform_ptr is not None:
        x = transform_activations(x, transform_ptr, first_column, K, G, PER_BLOCK)
    x = round_activations(x, ACTIVATIONS)
    columns = first_column + tl.arange(0, x.shape[1])[None, :]
    inside = (rows < M) & (columns < WIDTH)
    if TERMS == 1:
        tl.store(staged_ptr + rows * WIDTH + columns, x, inside)
    else:
        rest = x.to(tl.float32)
        for term in tl.static_range(TERMS):
            leading, rest = split_bf16(rest)
            tl.store(staged_ptr + (term * M + rows) * WIDTH + columns, leading, inside)


@triton.jit(do_not_specialize=["M"])
def stage_kernel(
    x_ptr, transform_ptr, staged_ptr, M,
    K: tl.constexpr, WIDTH: tl.constexpr, ACTIVATIONS: tl.constexpr, TERMS: tl.constexpr,
    G: tl.constexpr, PER_BLOCK: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """x [M, K] -> bf16 [TERMS, M, WIDTH]. A program owns a [BM, BK] tile."""
    # The GEMM that follows waits in its turn, and meanwhile fetches its weights.
    let_next_kernel_start(PDL)
    TILES_K: tl.constexpr = (WIDTH + BK - 1) // BK
    rows = tl.program_id(0) // TILES_K * BM + tl.arange(0, BM)[:, None]
    first_column = tl.program_id(0) % TILES_K * BK
    prefetch_matrices(transform_ptr, first_column, BK, K, G, PER_BLOCK, PDL)
    wait_for_previous_kernel(PDL)
    columns = first_column + tl.arange(0, BK)[None, :]
    x = tl.load(x_ptr + rows * K + columns, (rows < M) & (columns < K), 0.0)
    store_staged(
        x, transform_ptr, staged_ptr, rows, first_column, M,
        K, WIDTH, ACTIVATIONS, TERMS, G, PER_BLOCK,
    )  # fmt: skip
