"""Activations made ready for a GEMM in bf16 or E4M3: transformed, quantized and padded."""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.mx import normalize, round_activations, scale_value, split_bf16
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel
from mxfp4_linear.kernels.transform import prefetch_matrices, transform_activations


class Staging(NamedTuple):
    """What is made of rows of `k` values. With a `width` of 0 they stay as they are."""

    k: int = 0
    width: int = 0  # with its padding
    activations: str = "bf16"
    terms: int = 1
    block: int = 0  # of a transform
    per_block: bool = False
    in_hardware: bool = False  # AMD's conversion instructions


@triton.jit
def store_staged(x, transform_ptr, staged_ptr, rows, first_column, M, STAGING: tl.constexpr):
    """Write a tile of x, zero past K, to staged [TERMS, M, WIDTH]. `rows` is [tile rows, 1].

    The terms add up to the value exactly: that is how fp16 and fp32 pass through bf16.
    """
    if transform_ptr is not None:
        x = transform_activations(
            x, transform_ptr, first_column, STAGING.k, STAGING.block, STAGING.per_block
        )
    ACTIVATIONS: tl.constexpr = STAGING.activations
    x = round_activations(x, ACTIVATIONS)
    WIDTH: tl.constexpr = STAGING.width
    TERMS: tl.constexpr = STAGING.terms
    columns = first_column + tl.arange(0, x.shape[1])[None, :]
    inside = (rows < M) & (columns < WIDTH)
    if TERMS == 1:
        tl.store(staged_ptr + rows * WIDTH + columns, x, inside)
    else:
        rest = x.to(tl.float32)
        for term in tl.static_range(TERMS):
            leading, rest = split_bf16(rest)
            tl.store(staged_ptr + (term * M + rows) * WIDTH + columns, leading, inside)


@triton.jit
def store_e4m3(x, values_ptr, scales_ptr, row, WIDTH: tl.constexpr, ACTIVATIONS: tl.constexpr):
    """Write one whole row of x to E4M3 [M, WIDTH] and fp32 scales [M]. `row` is [1, 1].

    Under the row's one scale an element rounds just as under its block's in MXFP8, unless that
    makes it subnormal.
    """
    if ACTIVATIONS == "mxfp4":
        x = round_activations(x, ACTIVATIONS)
    x, scale = normalize(x.to(tl.float32), "mxfp8")
    # In the order of `hopper.e4m3`.
    low, high = tl.split(x.to(tl.float8e4nv).reshape(x.shape[1] // 16, 2, 8).permute(0, 2, 1))
    columns = tl.arange(0, x.shape[1])[None, :]
    values = tl.join(high, low).reshape(x.shape)
    tl.store(values_ptr + row * WIDTH + columns, values, columns < WIDTH)
    tl.store(scales_ptr + row, scale_value(scale))


@triton.jit(do_not_specialize=["M"])
def stage_kernel(
    x_ptr,
    transform_ptr,
    staged_ptr,
    M,
    STAGING: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
):
    """x [M, K] -> bf16 [TERMS, M, WIDTH]. A program owns a [BM, BK] tile."""
    # The GEMM that follows waits in its turn, and meanwhile fetches its weights.
    let_next_kernel_start(PDL)
    K: tl.constexpr = STAGING.k
    WIDTH: tl.constexpr = STAGING.width
    TILES_K: tl.constexpr = (WIDTH + BK - 1) // BK
    rows = tl.program_id(0) // TILES_K * BM + tl.arange(0, BM)[:, None]
    first_column = tl.program_id(0) % TILES_K * BK
    prefetch_matrices(transform_ptr, first_column, BK, K, STAGING.block, STAGING.per_block, PDL)
    wait_for_previous_kernel(PDL)
    columns = first_column + tl.arange(0, BK)[None, :]
    x = tl.load(x_ptr + rows * K + columns, (rows < M) & (columns < K), 0.0)
    store_staged(x, transform_ptr, staged_ptr, rows, first_column, M, STAGING)
