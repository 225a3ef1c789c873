"""gfx950's GEMM for many tokens: out [SPLIT, M, N] = x @ weight.T, plus bias where K is not split.

A program owns a [TILE.m, TILE.n] tile, and each wave has columns of its own. So weights go straight
from memory to the registers that the matrix cores read, and only x, which all waves share, passes
through LDS.

A step goes down the tile in *slabs* of 32 rows. Between two slabs' multiplies it reads the next
slab from LDS, and does a share of the moving: the next step's x from registers to LDS, and the x
after that from memory to those registers. That order is fixed here, as the compiler would gather
all loads in one place and wait for them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from mxfp4_linear.kernels.amd.intrinsics import keep_order, wave_number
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
from mxfp4_linear.kernels.amd.order import cached_order
from mxfp4_linear.kernels.amd.registers import (
    by_row,
    bytes_of,
    index,
    multiply,
    pieces_in_chunk,
    weight_operand,
    zero_sums,
)
from mxfp4_linear.kernels.epilogue import store_tile

SLAB = gl.constexpr(32)


@gluon.constexpr_function
def _width(tile, form):
    """The words of one row of x in a step."""
    return tile.k // 8 * pieces_in_chunk(form.activations)


@gluon.constexpr_function
def _run(rows, width, waves):
    """The rows of x that are moved at a time: a load or more for each lane."""
    return min(max(256 * waves // width, SLAB.value), rows)


@gluon.constexpr_function
def _slab_that_moves(run, runs, slabs):
    """Weights are asked for first. The last slab is too late, as it reads the next step's x."""
    return max(slabs - 2 - (runs - 1 - run) * slabs // (2 * runs), 0)


@gluon.constexpr_function
def _slab_layout(width, waves):
    """Of a slab [32, width] that a wave reads from LDS."""
    pieces = [[0, 16 << bit] for bit in range((width // 16).bit_length() - 1)]
    lanes = [[1, 0], [2, 0], [4, 0], [8, 0], [0, 4], [0, 8]]
    same = [[0, 0]] * (waves.bit_length() - 1)
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], *pieces, [16, 0]], lanes, same, [], [32, width]
    )


@gluon.constexpr_function
def _scales_layout(waves):
    return gl.BlockedLayout([1, 1], [1, 64], [waves, 1], [1, 0])


@gluon.jit
def _new_buffer(TILE: gl.constexpr, FORM: gl.constexpr):
    """LDS for a step of x. Each run has its own, or Triton would put barriers between them."""
    WIDTH: gl.constexpr = _width(TILE, FORM)
    RUN: gl.constexpr = _run(TILE.m, WIDTH, gl.num_warps())
    # 16 rows of a piece lie in 64 different banks.
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, 64 // WIDTH, WIDTH // 4, [1, 0])
    buffer = ()
    for _ in gl.static_range(TILE.m // RUN):
        buffer += (gl.allocate_shared_memory(gl.int32, [RUN, WIDTH], SWIZZLED),)
    if FORM.activations != "bf16":
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        buffer += (gl.allocate_shared_memory(gl.int32, [TILE.m // SLAB, 64], PLAIN),)
    return buffer


@gluon.jit
def _locate_x(rows, K: gl.constexpr, TILE: gl.constexpr, FORM: gl.constexpr):
    """In words: each run's first step, that step's columns, and its scales."""
    WAVES: gl.constexpr = gl.num_warps()
    WIDTH: gl.constexpr = _width(TILE, FORM)
    RUN: gl.constexpr = _run(TILE.m, WIDTH, WAVES)
    COPY: gl.constexpr = gl.BlockedLayout([1, 4], [256 // WIDTH, WIDTH // 4], [WAVES, 1], [1, 0])
    words = index(WIDTH, 1, COPY)
    columns = piece_offsets(words // 16, words // 4 % 4, FORM.activations == "bf16")
    offsets = gl.max_contiguous(gl.multiple_of(columns + words % 4, [1, 4]), [1, 4])
    runs = ()
    for run in gl.static_range(TILE.m // RUN):
        runs += (rows_at(rows, run * RUN + index(RUN, 0, COPY)) * (FORM.row_bytes // 4) + offsets,)
    lanes = index(64, 1, _scales_layout(WAVES))
    places = index(TILE.m // SLAB, 0, _scales_layout(WAVES)) * SLAB + lanes % 16
    scales = (scale_words(rows_at(rows, places), lanes, K),)
    if rows[0] is not None:  # gathered rows do not share words as a slab's halves do
        scales += (scale_words(rows_at(rows, places + 16), lanes, K),)
    return runs, columns, scales


@gluon.jit
def _load_run(x, places, chunk, end, RUN: gl.constexpr, FORM: gl.constexpr):
    CHUNK_WORDS: gl.constexpr = 16 * pieces_in_chunk(FORM.activations)
    inside = places[1] < gl.minimum(end * CHUNK_WORDS, FORM.row_bytes // 4) - chunk * CHUNK_WORDS
    return cdna4.buffer_load(as_words(x[0]) + chunk * CHUNK_WORDS, places[0][RUN], inside)


@gluon.jit
def _load_scales(x, places, chunk, end):
    words = ()
    if x[1] is not None:
        for half in gl.static_range(len(places[2])):
            offsets = places[2][half][0]
            inside = gl.full_like(offsets, 0) < end - chunk
            words += (cdna4.buffer_load(as_words(x[1]) + chunk * 32, offsets, inside),)
    return words


@gluon.jit
def _store_scales(buffer, words, places):
    """A lane's word holds both chunks of its upper row and then of its lower, as Triton wants."""
    if len(words) > 0:
        if len(words) == 1:
            upper, lower = words[0], words[0] >> 8
        else:
            upper, lower = words[0] >> places[2][0][1], words[1] >> places[2][1][1]
        both = upper & 0xFF | upper >> 8 & 0xFF00 | (lower & 0xFF) << 16 | lower >> 16 << 24
        buffer[len(buffer) - 1].store(both)


@gluon.jit
def _read_slab(buffer, NUMBER: gl.constexpr, FORM: gl.constexpr):
    WAVES: gl.constexpr = gl.num_warps()
    RUN: gl.constexpr = buffer[0].shape[0]
    WIDTH: gl.constexpr = buffer[0].shape[1]
    words = buffer[NUMBER * SLAB // RUN].slice(NUMBER * SLAB % RUN, SLAB)
    words = words.load(_slab_layout(WIDTH, WAVES)).reshape(2, 16, WIDTH // 16, 4, 4)
    slab = (words.permute(3, 1, 0, 2, 4).reshape(64, 2, WIDTH // 16, 4),)
    if FORM.activations != "bf16":
        scales = buffer[len(buffer) - 1].slice(NUMBER, 1).load(_scales_layout(WAVES))
        slab += (scales.reshape(64, 1, 1),)
    return slab


@gluon.jit
def _load_chunk(source, chunk, N: gl.constexpr, K: gl.constexpr, TILE: gl.constexpr):
    STRIPS: gl.constexpr = TILE.n // 16 // gl.num_warps()
    return load_codes(source[2], chunk, source[3], K, STRIPS, 1, padded_n(N) % TILE.n != 0, "")


@gluon.jit
def _load_weight_scales(source, chunk, K: gl.constexpr, TILE: gl.constexpr):
    STRIPS: gl.constexpr = TILE.n // 16 // gl.num_warps()
    return load_scale_words(source[2], chunk, source[3], K, STRIPS, TILE.k // 128, "")


@gluon.jit
def _weight_operand(chunks, words, chunk, sums, ACTIVATIONS: gl.constexpr):
    codes = chunks[0]
    if len(chunks) == 2:
        codes = gl.join(codes, chunks[1]).permute(0, 1, 2, 4, 3)
        codes = codes.reshape(codes.shape[0], codes.shape[1], 2, 4)
    scales = unpack_scales(words, 0, chunk, codes.shape[1], len(chunks))
    return weight_operand(codes, scales, sums, ACTIVATIONS)


@gluon.jit
def _step(
    state,
    source,
    buffer,
    next_buffer,
    chunk,
    N: gl.constexpr,
    K: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    """`state` is the sums, this step's first slab and weights, and the next step's x and scales."""
    CHUNKS: gl.constexpr = TILE.k // 128
    ACTIVATIONS: gl.constexpr = FORM.activations
    sums, slab, codes, scales, runs, x_scales = state
    x, places, end = source[0], source[1], source[3]
    SLABS: gl.constexpr = len(sums)
    next_scales = _load_weight_scales(source, chunk + CHUNKS, K, TILE)
    next_codes = (_load_chunk(source, chunk + CHUNKS, N, K, TILE),)
    keep_order()
    w = _weight_operand(codes, scales, chunk, sums[0], ACTIVATIONS)
    new_sums, new_runs = (), ()
    for number in gl.static_range(SLABS):
        if CHUNKS == 2 and number == SLABS // 4:
            next_codes += (_load_chunk(source, chunk + 3, N, K, TILE),)
        for run in gl.static_range(len(runs)):
            if _slab_that_moves(run, len(runs), SLABS) == number:
                if run == 0:
                    _store_scales(next_buffer, x_scales, places)
                    x_scales = _load_scales(x, places, chunk + 2 * CHUNKS, end)
                next_buffer[run].store(runs[run])
                new_runs += (_load_run(x, places, chunk + 2 * CHUNKS, end, run, FORM),)
        if number + 1 < SLABS:
            next_slab = _read_slab(buffer, number + 1, FORM)
        else:
            next_slab = _read_slab(next_buffer, 0, FORM)
        keep_order()
        slab_scales = None if ACTIVATIONS == "bf16" else bytes_of(slab[1]).reshape(64, 2, 2)
        new_sums += (multiply(slab[0], slab_scales, w, sums[number], ACTIVATIONS),)
        keep_order()
        slab = next_slab
    return new_sums, slab, next_codes, next_scales, new_runs, x_scales


@gluon.jit
def _start(
    sums,
    source,
    buffer,
    chunk,
    N: gl.constexpr,
    K: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    """The `state` of the first step."""
    x, places, end = source[0], source[1], source[3]
    x_scales, first, second = _load_scales(x, places, chunk, end), (), ()
    for run in gl.static_range(len(places[0])):
        first += (_load_run(x, places, chunk, end, run, FORM),)
    scales, codes = _load_weight_scales(source, chunk, K, TILE), ()
    for ahead in gl.static_range(TILE.k // 128):
        codes += (_load_chunk(source, chunk + ahead, N, K, TILE),)
    keep_order()
    _store_scales(buffer, x_scales, places)
    x_scales = _load_scales(x, places, chunk + TILE.k // 128, end)
    for run in gl.static_range(len(first)):
        buffer[run].store(first[run])
        second += (_load_run(x, places, chunk + TILE.k // 128, end, run, FORM),)
        keep_order()
    return sums, _read_slab(buffer, 0, FORM), codes, scales, second, x_scales


@gluon.jit
def multiply_steps(
    x,
    rows,
    matrix,
    tile_n,
    split,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    SPLIT: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    """The main loop: the sums of each slab over one split of K."""
    CHUNKS: gl.constexpr = TILE.k // 128
    STEPS: gl.constexpr = (K + TILE.k * SPLIT - 1) // (TILE.k * SPLIT)
    STRIPS: gl.constexpr = TILE.n // 16 // gl.num_warps()
    TERMS: gl.constexpr = FORM.terms
    first = split * (STEPS * CHUNKS)
    end = gl.minimum(first + STEPS * CHUNKS, padded_k(K) // 128)
    weights = locate_weights(matrix, tile_n * (TILE.n // 16) + wave_number() * STRIPS, N, K)
    places = _locate_x(rows, K, TILE, FORM)
    even, odd, sums = _new_buffer(TILE, FORM), _new_buffer(TILE, FORM), ()
    for _ in gl.static_range(TILE.m // SLAB):
        sums += (zero_sums(SLAB // 16, STRIPS),)
    # The loop takes steps in pairs. An odd one goes first, except in the tallest tile, which has no
    # registers to spare: there the last pair ends with a step that is masked out.
    LONE: gl.constexpr = STEPS % 2 if TILE.m < 256 or STEPS == 1 else 0
    # M is positive. The compiler cannot know, so it does not unroll a short loop and spill.
    last = STEPS - gl.minimum(M, 0) * (STEPS > 1)
    for term in range(TERMS):
        source = (x[0] + term * M * (FORM.row_bytes // 2), x[1]), places, weights, end
        state = _start(sums, source, odd if LONE else even, first, N, K, TILE, FORM)
        if LONE:
            state = _step(state, source, odd, even, first, N, K, TILE, FORM)
        for step in range(LONE, last, 2):
            chunk = first + step * CHUNKS
            state = _step(state, source, even, odd, chunk, N, K, TILE, FORM)
            state = _step(state, source, odd, even, chunk + CHUNKS, N, K, TILE, FORM)
        sums = state[0]
    return sums


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def prefill_kernel(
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
    RESULT: gl.constexpr = by_row(TILE.n, gl.num_warps(), 8)
    tile_m, tile_n = cached_order(M, N, TILE.m, TILE.n)
    first_row, split = tile_m * TILE.m, gl.program_id(2) if SPLIT > 1 else 0
    x, rows, weights = (x_ptr, x_scales_ptr), (None, first_row, M - 1), (codes_ptr, scales_ptr)
    sums = multiply_steps(x, rows, weights, tile_n, split, M, N, K, SPLIT, TILE, FORM)
    features = tile_n * TILE.n + index(TILE.n, 1, RESULT)
    if bias_ptr is not None:  # once, for all slabs
        bias = gl.load(bias_ptr + gl.minimum(features, N - 1)).to(gl.float32)
    for number in gl.static_range(len(sums)):
        y = gl.convert_layout(sums[number], RESULT)
        if bias_ptr is not None:
            y += bias
        tokens = first_row + number * SLAB + index(SLAB, 0, RESULT)
        store_tile(out_ptr, y, None, tokens, features, split, M, N)
