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
    by_warp,
    code_layout,
    decode_words,
    mma_layout,
    scale_layout,
    sum_over_warps,
)
from mxfp4_linear.kernels.hopper.renamed import copy_to_shared
from mxfp4_linear.kernels.hopper.weights import (
    output_factor,
    prefetch_strips,
    strips_of,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def word_places(
    base_ptr,
    tile_n,
    first_tile,
    N: gl.constexpr,
    K: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
    TILE_WORDS: gl.constexpr,
    LAYOUT: gl.constexpr,
    PARTS: gl.constexpr,
):
    """Pointers [strips * warps, words] to the first step's words, and the tile of K of each.

    Runs of PARTS warps share K.
    """
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.arange(0, BN // 16 * WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    words = gl.arange(0, BK // 64 * TILE_WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    warp_tiles = first_tile + rows % PARTS * (BK // 64)
    tiles = strips_of(tile_n, rows // WARPS, N, BN) * ((K + 63) // 64) + warp_tiles
    return base_ptr + tiles * TILE_WORDS + words, warp_tiles + words // TILE_WORDS


@gluon.jit
def _load(places, ahead, K: gl.constexpr, TILE_WORDS: gl.constexpr, RAGGED: gl.constexpr):
    pointers, tiles = places
    if RAGGED:
        return gl.load(pointers + ahead * TILE_WORDS, tiles < (K + 63) // 64 - ahead, 0)
    else:
        return gl.load(pointers + ahead * TILE_WORDS)


@gluon.jit
def load_words(places, ahead, K: gl.constexpr, RAGGED: gl.constexpr):
    """The codes and the scales that lie `ahead` tiles of K after their first places."""
    return _load(places[0], ahead, K, 128, RAGGED), _load(places[1], ahead, K, 8, RAGGED)


@gluon.jit
def x_indices(BM: gl.constexpr, BK: gl.constexpr):
    """The warps, rows and columns of a step's x, which broadcast to [warps, BM, BK]."""
    WARPS: gl.constexpr = gl.num_warps()
    COPY: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 256 // BK, BK // 8], [WARPS, 1, 1], [2, 1, 0]
    )
    rows = gl.arange(0, BM, gl.SliceLayout(0, gl.SliceLayout(2, COPY)))[None, :, None]
    columns = gl.arange(0, BK, gl.SliceLayout(0, gl.SliceLayout(1, COPY)))[None, None, :]
    return by_warp(COPY), rows, columns


@gluon.jit
def x_buffers(TERMS: gl.constexpr, BM: gl.constexpr, BK: gl.constexpr):
    """Room for two steps of x."""
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0])
    return gl.allocate_shared_memory(gl.bfloat16, [2 * TERMS, gl.num_warps(), BM, BK], SWIZZLED)


@gluon.jit
def fetch_x(
    buffers, places, step, M, WIDTH: gl.constexpr, RAGGED: gl.constexpr, PARTS: gl.constexpr
):
    """`places` holds pointers to the first step's x, which rows exist, and the columns."""
    pointers, is_token, columns = places
    TERMS: gl.constexpr = buffers.shape[0] // 2
    ahead = step * (PARTS * columns.shape[2])
    for term in gl.static_range(TERMS):
        copy_to_shared(
            buffers.index(step % 2 * TERMS + term),
            pointers + (term * M * WIDTH + ahead),
            is_token & (columns < WIDTH - ahead) if RAGGED else is_token,
        )
    async_copy.commit_group()


@gluon.jit
def _multiply(words, buffers, step, acc):
    WARPS: gl.constexpr = acc.shape[0]
    BN: gl.constexpr = acc.shape[1]
    BK: gl.constexpr = buffers.shape[3]
    TERMS: gl.constexpr = buffers.shape[0] // 2
    w = decode_words(words[0], words[1], WARPS)
    w = w.reshape(BN // 16, WARPS, 16, BK).permute(1, 0, 2, 3).reshape(WARPS, BN, BK)
    w = gl.convert_layout(w, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    sums = gl.zeros_like(acc) if TERMS == 3 else acc  # as in `loops.multiply_bf16`
    for term in gl.static_range(TERMS - 1, -1, -1):
        x = buffers.index(step % 2 * TERMS + term).permute((0, 2, 1))
        sums = mma_v2(w, x.load(gl.DotOperandLayout(1, acc.type.layout, 2)), sums)
    return acc + sums if TERMS == 3 else sums


@gluon.jit
def multiply_steps(
    words,
    places,
    buffers,
    M,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    PARTS: gl.constexpr,
    RAGGED: gl.constexpr,
):
    """The main loop: each warp's sums, [warps, BN, BM].

    `places` are those of the codes, the scales and x. The caller has started the first step's
    loads, and `words` are its weights.
    """
    WARPS: gl.constexpr = buffers.shape[1]
    STEP_TILES: gl.constexpr = PARTS * buffers.shape[3] // 64
    BN: gl.constexpr = words[0].shape[0] // WARPS * 16
    BM: gl.constexpr = buffers.shape[2]
    acc = gl.zeros((WARPS, BN, BM), gl.float32, mma_layout(WARPS))
    for step in range(1, STEPS):
        next_words = load_words(places, step * STEP_TILES, K, RAGGED)
        fetch_x(buffers, places[2], step, M, WIDTH, RAGGED, PARTS)
        async_copy.wait_group(1)
        acc = _multiply(words, buffers, step - 1, acc)
        words = next_words
    async_copy.wait_group(0)
    return _multiply(words, buffers, STEPS - 1, acc)


@gluon.jit(do_not_specialize=["M", "prefetch"], do_not_specialize_on_alignment=["bias_ptr"])
def decode_kernel(
    x_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    M,
    prefetch,
    GRID: gl.constexpr,
    WIDTH: gl.constexpr,
    TERMS: gl.constexpr,
    BK: gl.constexpr,
    AHEAD: gl.constexpr,
):
    """The first AHEAD programs ask L2 for up to `prefetch` tiles of each of their strips."""
    N: gl.constexpr = GRID.n
    K: gl.constexpr = GRID.k
    BM: gl.constexpr = GRID.block_m
    BN: gl.constexpr = GRID.block_n
    WARPS: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = GRID.steps
    PART_TILES: gl.constexpr = STEPS * WARPS * BK // 64
    RAGGED: gl.constexpr = GRID.split * PART_TILES * 64 != WIDTH
    tile_m = gl.program_id(0)
    tile_n, part = gl.program_id(1) // GRID.split, gl.program_id(1) % GRID.split
    first_tile = part * PART_TILES
    if prefetch > 0:
        threads = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        is_first = (tile_m == 0) & (gl.program_id(1) * gl.num_programs(0) < AHEAD)
        count = gl.where(is_first, gl.minimum(prefetch, PART_TILES), 0)
        first = tile_n * (BN // 16)
        end = gl.minimum(first + BN // 16, (N + 15) // 16)
        prefetch_strips(codes_ptr, scales_ptr, threads, first, end, first_tile, count, K)
    SCALES: gl.constexpr = scale_layout(BN // 16 * WARPS, BK // 8, WARPS)
    CODES: gl.constexpr = code_layout(WARPS)
    code_places = word_places(codes_ptr, tile_n, first_tile, N, K, BN, BK, 128, CODES, WARPS)
    scale_places = word_places(scales_ptr, tile_n, first_tile, N, K, BN, BK, 8, SCALES, WARPS)
    x_places = _x_places(x_ptr, tile_m * BM, first_tile * 64, M, WIDTH, BM, BK)
    places, buffers = (code_places, scale_places, x_places), x_buffers(TERMS, BM, BK)

    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    words = load_words(places, 0, K, RAGGED)
    fetch_x(buffers, x_places, 0, M, WIDTH, RAGGED, WARPS)
    factor = output_factor(scales_ptr, N, K)
    acc = multiply_steps(words, places, buffers, M, K, WIDTH, STEPS, WARPS, RAGGED)
    y = sum_over_warps(acc) * factor
    features = tile_n * BN + gl.arange(0, BN, gl.SliceLayout(1, y.type.layout))[:, None]
    tokens = tile_m * BM + gl.arange(0, BM, gl.SliceLayout(0, y.type.layout))[None, :]
    store_tile(out_ptr, y, bias_ptr, tokens, features, part, M, N)


@gluon.jit
def _x_places(
    x_ptr, first_token, first_column, M, WIDTH: gl.constexpr, BM: gl.constexpr, BK: gl.constexpr
):
    warps, rows, columns = x_indices(BM, BK)
    columns = first_column + warps * BK + columns
    return x_ptr + (first_token + rows) * WIDTH + columns, first_token + rows < M, columns
