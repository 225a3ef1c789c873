"""A GEMM for any GPU with bf16 matrix cores, on weights in the plain layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.experts import kernels_around
from mxfp4_linear.kernels.mx import decode_e2m1, scale_value
from mxfp4_linear.kernels.slots import rows_of_tile


class Form(NamedTuple):
    """Of x, which is bf16 [terms, M, width]."""

    width: int
    terms: int


@triton.jit
def read_plain_tile(
    codes_ptr,
    scales_ptr,
    tile_n,
    tile_k,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLOTS: tl.constexpr = 1,
):
    """fp32 [BN, BK], zero past K. Rows past N repeat the last one."""
    BLOCKS: tl.constexpr = (K + 31) // 32
    codes_ptr, rows = rows_of_tile(codes_ptr, tile_n, BN, SLOTS)
    scales_ptr, _ = rows_of_tile(scales_ptr, tile_n, BN, SLOTS)
    rows = tl.minimum(rows, N - 1)
    pairs = tile_k * (BK // 2) + tl.arange(0, BK // 2)[None, :]
    blocks = tile_k * (BK // 32) + tl.arange(0, BK // 32)[None, :]
    packed = tl.load(codes_ptr + rows * (BLOCKS * 16) + pairs, pairs < BLOCKS * 16, 0).to(tl.int32)
    scales = tl.load(scales_ptr + rows * BLOCKS + blocks, blocks < BLOCKS, 0).to(tl.int32)
    values = tl.join(decode_e2m1(packed), decode_e2m1(packed >> 4)).reshape(BN, BK // 32, 32)
    return (values * scale_value(scales)[:, :, None]).reshape(BN, BK)


@triton.jit
def _multiply_steps(
    acc,
    x_ptr,
    rows,
    weights,
    tile_n,
    first_step,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BK: tl.constexpr,
    STEPS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """The main loop: adds the product of `rows` of x and a tile of the weights to `acc`."""
    BN: tl.constexpr = acc.shape[1]
    for step in range(STEPS):
        tile_k = first_step + step
        w = read_plain_tile(weights[0], weights[1], tile_n, tile_k, N, K, BN, BK, SLOTS)
        columns = tile_k * BK + tl.arange(0, BK)[None, :]
        # Matrix cores may round sums toward zero, which fp32 results would show. So those are
        # summed from zero, the least term first, and added after each step.
        sums = tl.zeros_like(acc) if TERMS == 3 else acc
        for term in tl.static_range(TERMS - 1, -1, -1):
            x = tl.load(x_ptr + ((term * M + rows) * WIDTH + columns), columns < WIDTH, 0.0)
            sums = tl.dot(x, w.to(tl.bfloat16).T, sums)
        acc = acc + sums if TERMS == 3 else sums
    return acc


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def portable_kernel(
    x_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """out [SPLIT, M, N] from bf16 x [TERMS, M, WIDTH]. A program owns [BM, BN] of one split."""
    tile, part = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT
    tile_m, tile_n = tile % tl.cdiv(M, BM), tile // tl.cdiv(M, BM)
    tokens = tile_m * BM + tl.arange(0, BM)[:, None]
    STEPS: tl.constexpr = (K + SPLIT * BK - 1) // (SPLIT * BK)
    acc, rows = tl.zeros((BM, BN), tl.float32), tl.minimum(tokens, M - 1)
    weights = codes_ptr, scales_ptr
    acc = _multiply_steps(
        acc, x_ptr, rows, weights, tile_n, part * STEPS, M, N, K, WIDTH, TERMS, BK, STEPS, 1
    )
    store_tile(out_ptr, acc, bias_ptr, tokens, tile_n * BN + tl.arange(0, BN)[None, :], part, M, N)


@triton.jit
def _multiply_whole(
    x_ptr,
    rows,
    weights,
    tile_n,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLOTS: tl.constexpr,
    FORM: tl.constexpr,
):
    """As `kernels.experts` calls it."""
    STEPS: tl.constexpr = (K + BK - 1) // BK
    acc = tl.zeros((BM, BN), tl.float32)
    return _multiply_steps(
        acc, x_ptr, rows, weights, tile_n, 0, M, N, K, FORM.width, FORM.terms, BK, STEPS, SLOTS
    )


EXPERT_KERNELS = kernels_around(_multiply_whole)
