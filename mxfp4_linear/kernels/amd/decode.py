"""gfx950's GEMM for few tokens: out [SPLIT, M, N] = x @ weight.T, plus bias where K is not split.

A program owns a [TILE.m, TILE.n] tile, and its waves take the steps of K in turn. Each loads its
operands straight into the registers that the matrix cores read, TILE.stages steps ahead. Waves
meet only at the end, to add up their sums.

With fewer than 16 tokens the cores have rows to spare. A step's chunks are then *folded*: each gets
rows of its own, so that every lane loads and quantizes a different block of x. All rows multiply
all chunks of the weights, and only the sums of a chunk with itself are kept.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from mxfp4_linear.kernels.amd.intrinsics import from_here, keep_order, wave_number
from mxfp4_linear.kernels.amd.layout import padded_k, padded_n
from mxfp4_linear.kernels.amd.operands import (
    as_words,
    load_codes,
    load_scale_words,
    locate_weights,
    piece_offsets,
    rows_at,
    scale_words,
    unpack_scales,
)
from mxfp4_linear.kernels.amd.registers import (
    by_lane,
    index,
    multiply,
    pieces_in_chunk,
    quantize,
    weight_operand,
    widen_and_multiply,
    zero_sums,
)
from mxfp4_linear.kernels.epilogue import store_tile


@gluon.constexpr_function
def _folds(tile):
    return max(16 // tile.m, 1)


@gluon.constexpr_function
def _row_tiles(tile):
    return max(tile.m // 16, 1)


@gluon.jit
def _lanes_of_x(rows, TILE: gl.constexpr, LAYOUT: gl.constexpr):
    """Each lane's number, its rows of x, and the first of its chunks in a step."""
    lanes = index(64, 0, LAYOUT)
    places = lanes % min(TILE.m, 16) + index(_row_tiles(TILE), 1, LAYOUT) * 16
    return lanes, rows_at(rows, places), lanes % 16 // TILE.m


@gluon.jit
def _locate_x(x, rows, K: gl.constexpr, TILE: gl.constexpr, FORM: gl.constexpr):
    """In words: the rows of x, and the first step's columns. The same for its scales, if any."""
    STORED: gl.constexpr = "bf16" if x[1] is None else FORM.activations
    CHUNKS: gl.constexpr = TILE.k // 128 // _folds(TILE)
    WORDS: gl.constexpr = by_lane(gl.num_warps(), 4, 4)
    lanes, x_rows, chunks = _lanes_of_x(rows, TILE, WORDS)
    pieces = chunks * pieces_in_chunk(STORED) + index(CHUNKS * pieces_in_chunk(STORED), 2, WORDS)
    columns = piece_offsets(pieces, lanes // 16, STORED == "bf16")
    places = x_rows * (FORM.row_bytes // 4) + columns + index(4, 3, WORDS), columns
    if x[1] is not None:
        lanes, x_rows, chunks = _lanes_of_x(rows, TILE, by_lane(gl.num_warps(), 3))
        words, bits = scale_words(x_rows, lanes, K)
        places += (words + chunks // 2 * 64, chunks, bits + chunks % 2 * 16)
    return places


@gluon.jit
def _load_step(
    x,
    places,
    weights,
    step,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
    RAGGED: gl.constexpr,
):
    """(the terms of x, or its codes and scales; codes; scales). A RAGGED step may reach past K."""
    STORED: gl.constexpr = "bf16" if x[1] is None else FORM.activations
    ROW_WORDS: gl.constexpr = FORM.row_bytes // 4
    TERMS: gl.constexpr = FORM.terms
    END: gl.constexpr = padded_k(K) // 128 if RAGGED else None
    STRIPS: gl.constexpr = TILE.n // 16
    CHUNKS: gl.constexpr = TILE.k // 128
    chunk = step * CHUNKS
    column = chunk * (16 * pieces_in_chunk(STORED))
    inside = places[1] < ROW_WORDS - column if RAGGED else None
    # What is read only once would push x out of the cache.
    scales, loaded = load_scale_words(weights, chunk, END, K, STRIPS, CHUNKS, ".cg"), ()
    for term in gl.static_range(TERMS):
        start = as_words(x[0]) + (term * M * ROW_WORDS + column)
        loaded += (cdna4.buffer_load(start, places[0], inside),)
    if x[1] is not None:
        inside = places[3] < END - chunk if RAGGED else None
        loaded += (cdna4.buffer_load(as_words(x[1]) + chunk * 32, places[2], inside),)
    codes = load_codes(weights, chunk, END, K, STRIPS, CHUNKS, padded_n(N) % TILE.n != 0, ".cg")
    keep_order()
    return loaded, codes, scales


@gluon.jit
def _multiply_step(loaded, places, first_strip, sums, TILE: gl.constexpr, FORM: gl.constexpr):
    ACTIVATIONS: gl.constexpr = FORM.activations
    x, codes, scales = loaded
    scales = unpack_scales(from_here(scales), first_strip, 0, TILE.n // 16, TILE.k // 128)
    if _folds(TILE) > 1:  # each chunk becomes a strip
        COLUMNS: gl.constexpr = TILE.n // 16 * _folds(TILE)
        codes = codes.permute(0, 2, 1, 3).reshape(codes.shape[0], COLUMNS, 1, 4)
        scales = scales.permute(0, 2, 1).reshape(codes.shape[0], COLUMNS, 1)
    if ACTIVATIONS == "bf16":
        sums = widen_and_multiply(x, codes, scales, sums)
    elif len(x) == 1:
        w = weight_operand(codes, scales, sums, ACTIVATIONS)
        words, x_scales = quantize(from_here(x[0]), ACTIVATIONS)
        sums = multiply(words, x_scales, w, sums, ACTIVATIONS)
    else:
        w = weight_operand(codes, scales, sums, ACTIVATIONS)
        x_scales = from_here(x[1]) >> places[4]
        if _folds(TILE) == 1:
            x_scales = gl.join(x_scales, x_scales >> 16).reshape(64, _row_tiles(TILE), 2)
        sums = multiply(x[0], x_scales.to(gl.uint8), w, sums, ACTIVATIONS)
    keep_order()
    return sums


@gluon.jit
def no_sums(TILE: gl.constexpr):
    return zero_sums(_row_tiles(TILE), TILE.n // 16 * _folds(TILE))


@gluon.jit
def multiply_steps(
    x,
    rows,
    matrix,
    tile_n,
    part,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    PARTS: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    """The main loop: this wave's sums over steps `part`, `part` + PARTS and so on.

    Every argument may differ between waves.
    """
    STAGES: gl.constexpr = TILE.stages
    TURNS: gl.constexpr = (K + TILE.k * PARTS - 1) // (TILE.k * PARTS)
    WHOLE: gl.constexpr = K // (TILE.k * PARTS)  # turns that need no masks
    # Each round takes every stage once, so that no register is moved while its load is in flight.
    LOOPED: gl.constexpr = max(WHOLE // STAGES - 1, 0) * STAGES
    places, strip = _locate_x(x, rows, K, TILE, FORM), tile_n * (TILE.n // 16)
    weights, sums, ring = locate_weights(matrix, strip, N, K), no_sums(TILE), ()
    for turn in gl.static_range(min(STAGES, TURNS)):
        step = part + turn * PARTS
        ring += (_load_step(x, places, weights, step, M, N, K, TILE, FORM, turn >= WHOLE),)
    if LOOPED > 0:
        for first in range(STAGES, STAGES + LOOPED, STAGES):
            for stage in gl.static_range(STAGES):
                sums = _multiply_step(ring[0], places, strip, sums, TILE, FORM)
                step = part + (first + stage) * PARTS
                ring = ring[1:]
                ring += (_load_step(x, places, weights, step, M, N, K, TILE, FORM, False),)
    for turn in gl.static_range(LOOPED + STAGES, TURNS + STAGES):
        sums = _multiply_step(ring[0], places, strip, sums, TILE, FORM)
        ring = ring[1:]
        if turn < TURNS:
            step = part + turn * PARTS
            ring += (_load_step(x, places, weights, step, M, N, K, TILE, FORM, turn >= WHOLE),)
    return sums


@gluon.constexpr_function
def result_layout(tile, waves):
    """For [any, TILE.m, TILE.n], with the first axis in one lane."""
    across = min(tile.n, 64)
    return gl.BlockedLayout([1, 1, 1], [1, 64 // across, across], [1, waves, 1], [2, 1, 0])


@gluon.jit
def sums_of_waves(sums, TILE: gl.constexpr, LAYOUT: gl.constexpr):
    """The one exchange between waves: [waves * folds, TILE.m, TILE.n], to be added up."""
    WAVES: gl.constexpr = gl.num_warps()
    FOLDS: gl.constexpr = _folds(TILE)
    if FOLDS > 1:
        rows = gl.arange(0, 16, gl.SliceLayout(1, sums.type.layout))[:, None]
        columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
        sums = gl.where(rows // TILE.m == columns // TILE.n % FOLDS, sums, 0.0)
        sums = gl.sum(sums.reshape(16, WAVES, FOLDS, TILE.n), 2)
    sums = sums.reshape(FOLDS, TILE.m, WAVES, TILE.n).permute(2, 0, 1, 3)
    return gl.convert_layout(sums.reshape(WAVES * FOLDS, TILE.m, TILE.n), LAYOUT)


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def decode_kernel(
    x_ptr,
    x_scales_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    SPLIT: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    WAVES: gl.constexpr = gl.num_warps()
    RESULT: gl.constexpr = result_layout(TILE, WAVES)
    tile_n, first_row, split = gl.program_id(0), gl.program_id(1) * TILE.m, gl.program_id(2)
    tokens = first_row + gl.arange(0, TILE.m, gl.SliceLayout(1, gl.SliceLayout(0, RESULT)))[:, None]
    features = gl.arange(0, TILE.n, gl.SliceLayout(0, gl.SliceLayout(0, RESULT)))[None, :]
    features += tile_n * TILE.n
    if bias_ptr is not None:  # now, so that it is not a trip of its own
        bias = gl.load(bias_ptr + gl.minimum(features, N - 1))
    x, rows, weights = (x_ptr, x_scales_ptr), (None, first_row, M - 1), (codes_ptr, scales_ptr)
    part = split * WAVES + wave_number()
    sums = multiply_steps(x, rows, weights, tile_n, part, M, N, K, SPLIT * WAVES, TILE, FORM)
    y = gl.sum(sums_of_waves(sums, TILE, RESULT), 0)
    if bias_ptr is not None:
        y += bias.to(gl.float32)
    store_tile(out_ptr, y, None, tokens, features, split, M, N)
