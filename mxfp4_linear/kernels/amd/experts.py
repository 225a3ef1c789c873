"""Experts on gfx950: three schedules around the main loops of `decode` and `prefill`.

The weights are a stack of [N, K], and x has M rows in any form of `operands`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.amd import decode, prefill
from mxfp4_linear.kernels.amd.intrinsics import wave_number
from mxfp4_linear.kernels.amd.registers import by_row, index, relabel
from mxfp4_linear.kernels.expert_epilogue import (
    GATE_RUN,
    finish_gated,
    finish_ungated,
    is_gated,
    store_pairs,
    with_bias,
)
from mxfp4_linear.kernels.experts import matrices_of
from mxfp4_linear.kernels.routing import experts_of, pairs_of, tile_record

_jit = gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])


@gluon.jit
def _finish(sums, bias_ptr, expert, tile_n, F: gl.constexpr, KIND: gl.constexpr):
    """A tile's results, and their features."""
    WAVES: gl.constexpr = gl.num_warps()
    NAME: gl.constexpr = KIND.name
    ROWS: gl.constexpr = sums.shape[0]
    COLUMNS: gl.constexpr = sums.shape[1] // (2 if is_gated(NAME) else 1)
    RESULT: gl.constexpr = by_row(COLUMNS, WAVES, GATE_RUN)
    features = tile_n * COLUMNS + index(COLUMNS, 1, RESULT)
    if is_gated(NAME):
        both = gl.convert_layout(sums, by_row(2 * COLUMNS, WAVES, 2 * GATE_RUN))
        both = both.reshape(ROWS, COLUMNS // GATE_RUN, 2, GATE_RUN).permute(0, 1, 3, 2)
        gate, up = both.reshape(ROWS, COLUMNS, 2).split()
        gate, up = relabel(gate, RESULT), relabel(up, RESULT)
        y = finish_gated(gate, up, bias_ptr, expert, features, F, KIND)
    else:
        y = finish_ungated(gl.convert_layout(sums, RESULT), bias_ptr, expert, features, F, KIND)
    return y, features


@gluon.jit
def _decode(
    x,
    rows,
    weights,
    tile_n,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
):
    WAVES: gl.constexpr = gl.num_warps()
    sums = decode.multiply_steps(
        x, rows, weights, tile_n, wave_number(), M, N, K, WAVES, TILE, FORM
    )
    return gl.sum(decode.sums_of_waves(sums, TILE, decode.result_layout(TILE, WAVES)), 0)


@_jit
def pair_kernel(
    x_ptr,
    x_scales_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    ids_ptr,
    map_ptr,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    F: gl.constexpr,
    STRIDES: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
    ROUTING: gl.constexpr,
    NONLINEARITY: gl.constexpr,
):
    """The first projection, unsorted: out [pairs, F]. A program owns TILE.n rows for one pair."""
    TILES_N: gl.constexpr = (N + TILE.n - 1) // TILE.n
    pair, tile_n = gl.program_id(0) // TILES_N, gl.program_id(0) % TILES_N
    expert = experts_of(ids_ptr, map_ptr, pair, True, ROUTING)
    if expert >= 0:
        row, weights = pair // ROUTING.top_k, matrices_of(codes_ptr, scales_ptr, expert, STRIDES)
        sums = _decode(
            (x_ptr, x_scales_ptr), (None, row, row), weights, tile_n, M, N, K, TILE, FORM
        )
        y, features = _finish(sums, bias_ptr, expert, tile_n, F, NONLINEARITY)
        ROWS: gl.constexpr = y.type.layout
        store_pairs(out_ptr, y, gl.where(index(TILE.m, 0, ROWS) == 0, pair, -1), features, F)


@_jit
def token_kernel(
    x_ptr,
    x_scales_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    ids_ptr,
    map_ptr,
    weights_ptr,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    STRIDES: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
    ROUTING: gl.constexpr,
    SLOTS: gl.constexpr,
):
    """The second projection and the weighted sum: out [tokens, N] from a row for each pair.

    A program owns TILE.n features of one token. Its waves are dealt to SLOTS slots at a time.
    """
    TOP_K: gl.constexpr = ROUTING.top_k
    PARTS: gl.constexpr = gl.num_warps() // SLOTS
    TILES_N: gl.constexpr = (N + TILE.n - 1) // TILE.n
    RESULT: gl.constexpr = decode.result_layout(TILE, gl.num_warps())
    token, tile_n = gl.program_id(0) // TILES_N, gl.program_id(0) % TILES_N
    features = tile_n * TILE.n + index(TILE.n, 2, RESULT)
    SHAPE: gl.constexpr = (1, TILE.m, TILE.n)  # Triton 3.6 cannot compile it in place
    y = gl.zeros(SHAPE, gl.float32, RESULT)
    for first in range(0, TOP_K, SLOTS):
        slots = first + index(SLOTS, 0, RESULT)
        experts = experts_of(ids_ptr, map_ptr, token * TOP_K + slots, slots < TOP_K, ROUTING)
        if weights_ptr is not None:
            given = gl.load(weights_ptr + token * TOP_K + gl.minimum(slots, TOP_K - 1))
        slot, part = first + wave_number() // PARTS, wave_number() % PARTS
        pair, sums = token * TOP_K + slot, decode.no_sums(TILE)
        expert = experts_of(ids_ptr, map_ptr, pair, slot < TOP_K, ROUTING)
        if expert >= 0:  # each wave decides alone: the main loop has no barrier
            x, rows = (x_ptr, x_scales_ptr), (None, pair, pair)
            weights = matrices_of(codes_ptr, scales_ptr, expert, STRIDES)
            sums = decode.multiply_steps(x, rows, weights, tile_n, part, M, N, K, PARTS, TILE, FORM)
        d = decode.sums_of_waves(sums, TILE, RESULT)
        d = relabel(gl.sum(d.reshape(SLOTS, d.shape[0] // SLOTS, TILE.m, TILE.n), 1), RESULT)
        d = with_bias(d, bias_ptr, gl.maximum(experts, 0), features, N)
        d = d.to(out_ptr.dtype.element_ty).to(gl.float32)
        if weights_ptr is not None:
            d *= given.to(gl.float32)
        y += gl.sum(gl.where(experts >= 0, d, 0.0), 0, keep_dims=True)
    store_pairs(out_ptr, y, gl.where(index(TILE.m, 1, RESULT) == 0, token, -1), features, N)


@_jit
def grouped_kernel(
    x_ptr,
    x_scales_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    table_ptr,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    F: gl.constexpr,
    STRIDES: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
    PAIRS_PER_ROW: gl.constexpr,
    NONLINEARITY: gl.constexpr,
    DECODE: gl.constexpr,
):
    """Either projection, sorted: out [pairs, F]. A program owns TILE.n rows for one tile.

    The grid has room for as many tiles as any routing can give.
    """
    TILES_N: gl.constexpr = (N + TILE.n - 1) // TILE.n
    BM: gl.constexpr = TILE.m
    tile, tile_n = gl.program_id(0) // TILES_N, gl.program_id(0) % TILES_N
    record = tile_record(table_ptr, tile, BM)
    expert, count = gl.load(record), gl.load(record + 1)
    if tile < gl.load(table_ptr):
        x, rows = (x_ptr, x_scales_ptr), (record, count, PAIRS_PER_ROW)
        weights = matrices_of(codes_ptr, scales_ptr, expert, STRIDES)
        if DECODE:
            slabs = (_decode(x, rows, weights, tile_n, M, N, K, TILE, FORM),)
        else:
            slabs = prefill.multiply_steps(x, rows, weights, tile_n, 0, M, N, K, 1, TILE, FORM)
        ROWS: gl.constexpr = slabs[0].shape[0]
        for number in gl.static_range(len(slabs)):
            y, features = _finish(slabs[number], bias_ptr, expert, tile_n, F, NONLINEARITY)
            places = number * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))[:, None]
            store_pairs(out_ptr, y, pairs_of(record, places, count), features, F)
