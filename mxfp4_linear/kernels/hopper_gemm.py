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
    output_factor,
    prefetch_strips,
    strips_of,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@triton.jit
def _begin(
    codes_ptr, scales_ptr, M, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    SPLIT: tl.constexpr, PART_TILES: tl.constexpr, PREFETCH: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """This program's (tile_m, tile_n, part), once its inputs are ready."""
    tile, part = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT
    tile_m, tile_n = tile % tl.cdiv(M, BM), tile // tl.cdiv(M, BM)
    if PREFETCH > 0:
        is_first_reader = (tile_m == 0) & (tl.program_id(0) < AHEAD)
        tiles = tl.where(is_first_reader, tl.minimum(PREFETCH, PART_TILES), 0)
        prefetch_strips(codes_ptr, scales_ptr, tile_n, part * PART_TILES, tiles, N, K, BN)
    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    return tile_m, tile_n, part


@triton.jit
def _load_x(pointers, columns, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    return tl.load(pointers, columns < WIDTH, 0.0) if RAGGED else tl.load(pointers)


@triton.jit
def _four_wide(block):
    """Renumber K (the last axis) so that a thread's four values in 16 are adjacent.

    Triton wants that order for an mma.sync operand made by joins, and would shuffle to get it.
    Renumbering both operands alike leaves the product unchanged and moves nothing.
    """
    parts = block.reshape(block.shape[0], block.shape[1], block.shape[2] // 16, 2, 4, 2)
    return parts.permute(0, 1, 2, 4, 3, 5).reshape(block.shape)


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def mma_kernel(
    x_ptr, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, TERMS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
    STAGES: tl.constexpr, PREFETCH: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Few tokens: a batched dot (mma.sync) whose batch axis gives each warp BK of each step."""
    WARPS: tl.constexpr = tl.extra.cuda.num_warps()
    K_TILES: tl.constexpr = (K + 63) // 64
    STEP: tl.constexpr = WARPS * BK
    STEPS: tl.constexpr = (K + SPLIT * STEP - 1) // (SPLIT * STEP)
    RAGGED: tl.constexpr = SPLIT * STEPS * STEP != WIDTH
    tile_m, tile_n, part = _begin(
        codes_ptr, scales_ptr, M, N, K, BM, BN, SPLIT, STEPS * STEP // 64, PREFETCH, AHEAD
    )
    tokens = tile_m * BM + tl.arange(0, BM)
    pieces = tl.arange(0, BN // 16 * WARPS)[:, None]
    k_tiles = pieces % WARPS * (BK // 64) + tl.arange(0, BK // 64)
    tiles = strips_of(tile_n, pieces // WARPS, N, BN) * K_TILES + k_tiles
    columns = tl.arange(0, WARPS)[:, None, None] * BK + tl.arange(0, BK)
    x_ptrs = x_ptr + tl.minimum(tokens, M - 1)[None, :, None] * WIDTH + columns

    factor = output_factor(scales_ptr, N, K)
    acc = tl.zeros((WARPS, BN, BM), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        first = (part * STEPS + step) * (STEP // 64)
        inside = k_tiles < K_TILES - first if RAGGED else None
        w = load_tiles(codes_ptr + first * 128, scales_ptr + first * 8, tiles, inside)
        w = w.reshape(BN // 16, WARPS, 16, BK).permute(1, 0, 2, 3).reshape(WARPS, BN, BK)
        for term in tl.static_range(TERMS):
            x = _load_x(
                x_ptrs + (term * M * WIDTH + first * 64), first * 64 + columns, WIDTH, RAGGED
            )
            acc = tl.dot(_four_wide(w), _four_wide(x).permute(0, 2, 1), acc)
    features = tile_n * BN + tl.arange(0, BN)[:, None]
    store_tile(out_ptr, tl.sum(acc, 0) * factor, bias_ptr, tokens[None, :], features, part, M, N)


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
