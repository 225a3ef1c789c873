"""Hopper's GEMMs: out [SPLIT, M, N] from bf16 x [TERMS, M, WIDTH] and preshuffled weights.

Both compute the transposed product, w @ x.T, because the left operand is the one that tensor cores
take from registers. A program owns BM tokens by BN features of one split of K. Before it waits for
the previous kernel, one of the first AHEAD programs asks L2 for PREFETCH tiles of each strip.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.hopper_weights import (
    load_tiles,
    locate,
    output_factor,
    prefetch_weights,
    strips_of,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def _begin(
    codes_ptr, scales_ptr, M, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    SPLIT: tl.constexpr, PART_TILES: tl.constexpr, PREFETCH: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """This program's (tile_m, tile_n, part), once its inputs are ready."""
    threads = tl.arange(0, 32 * tl.extra.cuda.num_warps())
    prefetch_weights(
        codes_ptr, scales_ptr, threads, M, N, K, BM, BN, SPLIT, PART_TILES, PREFETCH, AHEAD
    )
    place = locate(tl.program_id(0), M, BM, SPLIT)
    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    return place


@triton.jit
def _load_x(pointers, columns, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    return tl.load(pointers, columns < WIDTH, 0.0) if RAGGED else tl.load(pointers)


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def wgmma_kernel(
    x, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, TERMS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
    STAGES: tl.constexpr, PREFETCH: tl.constexpr, AHEAD: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """More tokens: wgmma. With TMA, `x` is a descriptor, which reads zeros past the edges."""
    K_TILES: tl.constexpr = (K + 63) // 64
    STEPS: tl.constexpr = (K + SPLIT * BK - 1) // (SPLIT * BK)
    RAGGED: tl.constexpr = SPLIT * STEPS * BK != WIDTH
    tile_m, tile_n, part = _begin(
        codes_ptr, scales_ptr, M, N, K, BM, BN, SPLIT, STEPS * BK // 64, PREFETCH, AHEAD
    )
    tokens = tile_m * BM + tl.arange(0, BM)
    k_tiles = tl.arange(0, BK // 64)[None, :]
    tiles = strips_of(tile_n, tl.arange(0, BN // 16), N, BN)[:, None] * K_TILES + k_tiles
    columns = tl.arange(0, BK)[None, :]
    x_offsets = tl.minimum(tokens, M - 1)[:, None] * WIDTH + columns

    factor = output_factor(scales_ptr, N, K)
    acc = tl.zeros((BN, BM), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        first = (part * STEPS + step) * (BK // 64)
        inside = k_tiles < K_TILES - first if RAGGED else None
        w = load_tiles(codes_ptr + first * 128, scales_ptr + first * 8, tiles, inside)
        for term in tl.static_range(TERMS):
            if TMA:
                block = x.load([term * M + tile_m * BM, first * 64])
            else:
                pointers = x + (term * M * WIDTH + first * 64) + x_offsets
                block = _load_x(pointers, first * 64 + columns, WIDTH, RAGGED)
            acc = tl.dot(w, block.T, acc)
        # Triton 3.6's ptxas can miscompile a pipelined wgmma with a register operand (Triton
        # issue 9433). Touching acc makes each step wait for its own wgmma.
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=False, pack=1)
    features = tile_n * BN + tl.arange(0, BN)[:, None]
    store_tile(out_ptr, acc * factor, bias_ptr, tokens[None, :], features, part, M, N)
