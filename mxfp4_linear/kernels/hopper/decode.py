"""Hopper's GEMM for few tokens: out [SPLIT, M, N] from bf16 x [TERMS * M, WIDTH].

A program owns BM tokens by BN features of one split of K, and each of its warps takes BK columns of
every step. Weights go straight from memory to the registers that mma.sync reads, one step ahead;
only x passes through shared memory. The product is transposed, w @ x.T, so that the weights fill
the tensor cores' larger operand. Written in Gluon, since Triton's own choice of layouts varies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.hopper.registers import (
    code_layout,
    decode_words,
    scale_layout,
    sum_over_warps,
)
from mxfp4_linear.kernels.hopper.weights import (
    locate,
    output_factor,
    prefetch_weights,
    strips_of,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel

# Triton renamed this after 3.6.
_copy_to_shared = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def _word_places(
    base_ptr, tile_n, first_tile, N: gl.constexpr, K: gl.constexpr, BN: gl.constexpr,
    BK: gl.constexpr, TILE_WORDS: gl.constexpr, LAYOUT: gl.constexpr,
):  # fmt: skip
    """Pointers [strips * warps, words] to the first step's words, and the tile of K of each."""
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.arange(0, BN // 16 * WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    words = gl.arange(0, BK // 64 * TILE_WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    warp_tiles = first_tile + rows % WARPS * (BK // 64)
    tiles = strips_of(tile_n, rows // WARPS, N, BN) * ((K + 63) // 64) + warp_tiles
    return base_ptr + tiles * TILE_WORDS + words, warp_tiles + words // TILE_WORDS


@gluon.jit
def _load_words(places, ahead, K: gl.constexpr, TILE_WORDS: gl.constexpr, RAGGED: gl.constexpr):
    pointers, tiles = places
    if RAGGED:
        return gl.load(pointers + ahead * TILE_WORDS, tiles < (K + 63) // 64 - ahead, 0)
    else:
        return gl.load(pointers + ahead * TILE_WORDS)


@gluon.jit
def _fetch_x(buffers, places, step, M, WIDTH: gl.constexpr, RAGGED: gl.constexpr):
    pointers, is_token, columns = places
    TERMS: gl.constexpr = buffers.shape[0] // 2
    ahead = step * (columns.shape[0] * columns.shape[2])
    for term in gl.static_range(TERMS):
        _copy_to_shared(
            buffers.index(step % 2 * TERMS + term),
            pointers + (term * M * WIDTH + ahead),
            is_token & (columns < WIDTH - ahead) if RAGGED else is_token,
        )
    async_copy.commit_group()


@gluon.jit
def _multiply(codes, scales, buffers, step, acc):
    WARPS: gl.constexpr = acc.shape[0]
    BN: gl.constexpr = acc.shape[1]
    BK: gl.constexpr = buffers.shape[3]
    TERMS: gl.constexpr = buffers.shape[0] // 2
    w = decode_words(codes, scales, WARPS)
    w = w.reshape(BN // 16, WARPS, 16, BK).permute(1, 0, 2, 3).reshape(WARPS, BN, BK)
    w = gl.convert_layout(w, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    for term in gl.static_range(TERMS):
        x = buffers.index(step % 2 * TERMS + term).permute((0, 2, 1))
        acc = mma_v2(w, x.load(gl.DotOperandLayout(1, acc.type.layout, 2)), acc)
    return acc


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def decode_kernel(
    x_ptr, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: gl.constexpr, K: gl.constexpr, WIDTH: gl.constexpr, TERMS: gl.constexpr,
    BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, SPLIT: gl.constexpr,
    PREFETCH: gl.constexpr, AHEAD: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    STEP_TILES: gl.constexpr = WARPS * BK // 64
    STEPS: gl.constexpr = (K + SPLIT * WARPS * BK - 1) // (SPLIT * WARPS * BK)
    RAGGED: gl.constexpr = SPLIT * STEPS * WARPS * BK != WIDTH
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    threads = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    prefetch_weights(
        codes_ptr, scales_ptr, threads, M, N, K, BM, BN, SPLIT, STEPS * STEP_TILES, PREFETCH, AHEAD
    )
    tile_m, tile_n, part = locate(gl.program_id(0), M, N, BM, BN, SPLIT)
    first_tile = part * (STEPS * STEP_TILES)
    SCALES: gl.constexpr = scale_layout(BN // 16 * WARPS, BK // 8, WARPS)
    code_places = _word_places(codes_ptr, tile_n, first_tile, N, K, BN, BK, 128, code_layout(WARPS))
    scale_places = _word_places(scales_ptr, tile_n, first_tile, N, K, BN, BK, 8, SCALES)
    x_places = _x_places(x_ptr, tile_m * BM, first_tile * 64, M, WIDTH, BM, BK)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0])
    buffers = gl.allocate_shared_memory(gl.bfloat16, [2 * TERMS, WARPS, BM, BK], SWIZZLED)

    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    codes = _load_words(code_places, 0, K, 128, RAGGED)
    scales = _load_words(scale_places, 0, K, 8, RAGGED)
    _fetch_x(buffers, x_places, 0, M, WIDTH, RAGGED)
    factor = output_factor(scales_ptr, N, K)
    acc = gl.zeros((WARPS, BN, BM), gl.float32, PRODUCT)
    for step in range(1, STEPS):
        next_codes = _load_words(code_places, step * STEP_TILES, K, 128, RAGGED)
        next_scales = _load_words(scale_places, step * STEP_TILES, K, 8, RAGGED)
        _fetch_x(buffers, x_places, step, M, WIDTH, RAGGED)
        async_copy.wait_group(1)
        acc = _multiply(codes, scales, buffers, step - 1, acc)
        codes, scales = next_codes, next_scales
    async_copy.wait_group(0)
    acc = _multiply(codes, scales, buffers, STEPS - 1, acc)
    y = sum_over_warps(acc) * factor
    features = tile_n * BN + gl.arange(0, BN, gl.SliceLayout(1, y.type.layout))[:, None]
    tokens = tile_m * BM + gl.arange(0, BM, gl.SliceLayout(0, y.type.layout))[None, :]
    store_tile(out_ptr, y, bias_ptr, tokens, features, part, M, N)


@gluon.jit
def _x_places(
    x_ptr, first_token, first_column, M, WIDTH: gl.constexpr, BM: gl.constexpr, BK: gl.constexpr
):
    """Pointers [warps, BM, BK] to the first step's x, which rows exist, and the columns."""
    WARPS: gl.constexpr = gl.num_warps()
    COPY: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 256 // BK, BK // 8], [WARPS, 1, 1], [2, 1, 0]
    )
    warps = gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, COPY)))[:, None, None]
    rows = gl.arange(0, BM, gl.SliceLayout(0, gl.SliceLayout(2, COPY)))[None, :, None]
    columns = gl.arange(0, BK, gl.SliceLayout(0, gl.SliceLayout(1, COPY)))[None, None, :]
    columns = first_column + warps * BK + columns
    return x_ptr + (first_token + rows) * WIDTH + columns, first_token + rows < M, columns
