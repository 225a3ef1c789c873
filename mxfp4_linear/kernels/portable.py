"""A GEMM for any GPU with bf16 matrix cores, on weights in the plain layout."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.mx import decode_e2m1, scale_value


@triton.jit
def read_plain_tile(
    codes_ptr, scales_ptr, tile_n, tile_k,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """fp32 [BN, BK], zero past K. Rows past N repeat the last one."""
    BLOCKS: tl.constexpr = (K + 31) // 32
    rows = tl.minimum(tile_n * BN + tl.arange(0, BN), N - 1)[:, None]
    pairs = tile_k * (BK // 2) + tl.arange(0, BK // 2)[None, :]
    blocks = tile_k * (BK // 32) + tl.arange(0, BK // 32)[None, :]
    packed = tl.load(codes_ptr + rows * (BLOCKS * 16) + pairs, pairs < BLOCKS * 16, 0).to(tl.int32)
    scales = tl.load(scales_ptr + rows * BLOCKS + blocks, blocks < BLOCKS, 0).to(tl.int32)
    values = tl.join(decode_e2m1(packed), decode_e2m1(packed >> 4)).reshape(BN, BK // 32, 32)
    return (values * scale_value(scales)[:, :, None]).reshape(BN, BK)


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def portable_kernel(
    x_ptr, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, TERMS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """out [SPLIT, M, N] from bf16 x [TERMS, M, WIDTH]. A program owns [BM, BN] of one split."""
    tile, part = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT
    tile_m, tile_n = tile % tl.cdiv(M, BM), tile // tl.cdiv(M, BM)
    tokens = tile_m * BM + tl.arange(0, BM)[:, None]
    STEPS: tl.constexpr = (K + SPLIT * BK - 1) // (SPLIT * BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        tile_k = part * STEPS + step
        w = read_plain_tile(codes_ptr, scales_ptr, tile_n, tile_k, N, K, BN, BK).to(tl.bfloat16)
        columns = tile_k * BK + tl.arange(0, BK)[None, :]
        for term in tl.static_range(TERMS):
            offsets = (term * M + tl.minimum(tokens, M - 1)) * WIDTH + columns
            acc = tl.dot(tl.load(x_ptr + offsets, columns < WIDTH, 0.0), w.T, acc)
    store_tile(out_ptr, acc, bias_ptr, tokens, tile_n * BN + tl.arange(0, BN)[None, :], part, M, N)
