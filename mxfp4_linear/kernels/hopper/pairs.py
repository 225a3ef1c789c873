"""Hopper's experts for few tokens: two launches of `decode`'s main loop, and no sort.

Every pair is multiplied on its own, as a tile of BM rows of which one is real. Pairs that name the
same expert run side by side, so that L2 serves all but the first. x is bf16 [TERMS * M, WIDTH], and
the weights are a stack of [N, K].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.expert_epilogue import (
    GATE_RUN,
    finish_gated,
    finish_ungated,
    is_gated,
    store_pairs,
    with_bias,
)
from mxfp4_linear.kernels.hopper.decode import (
    fetch_x,
    load_words,
    multiply_steps,
    word_places,
    x_buffers,
    x_indices,
)
from mxfp4_linear.kernels.hopper.registers import (
    by_warp,
    code_layout,
    mma_layout,
    scale_layout,
    sum_over_warps,
)
from mxfp4_linear.kernels.hopper.weights import matrix_of, output_factor
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel
from mxfp4_linear.kernels.routing import experts_of


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def pair_kernel(
    x_ptr,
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
    WIDTH: gl.constexpr,
    TERMS: gl.constexpr,
    ROUTING: gl.constexpr,
    NONLINEARITY: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
):
    """The first projection: out [pairs, F]. A program owns BN rows of one pair's expert."""
    WARPS: gl.constexpr = gl.num_warps()
    STEPS: gl.constexpr = (K + WARPS * BK - 1) // (WARPS * BK)
    RAGGED: gl.constexpr = STEPS * WARPS * BK != WIDTH
    pair, tile_n = gl.program_id(0) % (M * ROUTING.top_k), gl.program_id(0) // (M * ROUTING.top_k)
    warps, rows, columns = x_indices(BM, BK)
    columns += warps * BK
    x_places = x_ptr + (pair // ROUTING.top_k + rows) * WIDTH + columns, rows == 0, columns
    buffers = x_buffers(TERMS, BM, BK)

    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    expert = experts_of(ids_ptr, map_ptr, pair, True, ROUTING)
    if expert >= 0:
        codes_ptr, scales_ptr = matrix_of(codes_ptr, scales_ptr, expert, N, K)
        SCALES: gl.constexpr = scale_layout(BN // 16 * WARPS, BK // 8, WARPS)
        CODES: gl.constexpr = code_layout(WARPS)
        code_places = word_places(codes_ptr, tile_n, 0, N, K, BN, BK, 128, CODES, WARPS)
        scale_places = word_places(scales_ptr, tile_n, 0, N, K, BN, BK, 8, SCALES, WARPS)
        words = load_words((code_places, scale_places), 0, K, RAGGED)
        fetch_x(buffers, x_places, 0, M, WIDTH, RAGGED, WARPS)
        factor = output_factor(scales_ptr, N, K)
        places = code_places, scale_places, x_places
        acc = multiply_steps(words, places, buffers, M, K, WIDTH, STEPS, WARPS, RAGGED)
        if is_gated(NONLINEARITY.name):
            gate, up = gl.split(_sum_pairs_over_warps(acc) * factor)
            features, tokens = _indices(gate, tile_n)
            y = finish_gated(gate, up, bias_ptr, expert, features, F, NONLINEARITY)
        else:
            y = sum_over_warps(acc) * factor
            features, tokens = _indices(y, tile_n)
            y = finish_ungated(y, bias_ptr, expert, features, F, NONLINEARITY)
        store_pairs(out_ptr, y, gl.where(tokens == 0, pair, -1), features, F)


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def token_kernel(
    x_ptr,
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
    WIDTH: gl.constexpr,
    TERMS: gl.constexpr,
    ROUTING: gl.constexpr,
    SLOTS: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
):
    """The second projection and the weighted sum: out [tokens, N] from a row of x for each pair.

    A program owns BN features of one token. Each of SLOTS slots has as many warps, which share K.
    """
    WARPS: gl.constexpr = gl.num_warps()
    PARTS: gl.constexpr = WARPS // SLOTS
    STEPS: gl.constexpr = (K + PARTS * BK - 1) // (PARTS * BK)
    token, tile_n = (
        gl.program_id(0) % (M // ROUTING.top_k),
        gl.program_id(0) // (M // ROUTING.top_k),
    )
    route = ids_ptr, map_ptr, token
    matrices = codes_ptr, scales_ptr

    # The first projection has waited for the ids and the weights, so only x is still to come.
    let_next_kernel_start(True)
    SCALES: gl.constexpr = scale_layout(BN // 16 * WARPS, BK // 8, WARPS)
    CODES: gl.constexpr = code_layout(WARPS)
    code_places = _slot_places(matrices, route, tile_n, N, K, BN, BK, PARTS, ROUTING, CODES, 0)
    scale_places = _slot_places(matrices, route, tile_n, N, K, BN, BK, PARTS, ROUTING, SCALES, 1)
    warps, rows, columns = x_indices(BM, BK)
    is_real = (rows == 0) & (_experts_in(route, warps // PARTS, ROUTING) >= 0)
    columns += warps % PARTS * BK
    x_rows = token * ROUTING.top_k + warps // PARTS + rows
    x_places = x_ptr + x_rows * WIDTH + columns, is_real, columns
    buffers = x_buffers(TERMS, BM, BK)
    experts = _experts_in(route, by_warp(mma_layout(WARPS)) // PARTS, ROUTING)
    # The warps' sums meet with a slot to a lane, so that a thread needs only one router weight.
    BY_SLOT: gl.constexpr = gl.BlockedLayout(
        [PARTS, 1, 1], [SLOTS, 32 // SLOTS, 1], [1, WARPS, 1], [0, 1, 2]
    )
    summed_warps = by_warp(BY_SLOT)
    is_counted = _experts_in(route, summed_warps // PARTS, ROUTING) >= 0
    is_counted &= summed_warps % PARTS == 0
    words = load_words((code_places, scale_places), 0, K, True)
    _, own_scales = matrix_of(codes_ptr, scales_ptr, gl.maximum(experts, 0), N, K)
    factor = output_factor(own_scales, N, K)
    bias = _slot_bias(bias_ptr, experts, tile_n, N, BN, PARTS)

    wait_for_previous_kernel(True)
    fetch_x(buffers, x_places, 0, M, WIDTH, True, PARTS)
    if weights_ptr is None:
        weights = is_counted.to(gl.float32)
    else:
        pairs = token * ROUTING.top_k + summed_warps // PARTS
        weights = gl.load(weights_ptr + pairs, is_counted, 0.0).to(gl.float32)
    places = code_places, scale_places, x_places
    acc = multiply_steps(words, places, buffers, M, K, WIDTH, STEPS, PARTS, True)
    acc = gl.convert_layout(acc * factor + bias, BY_SLOT)
    d = _sum_parts(acc, PARTS).to(out_ptr.dtype.element_ty).to(gl.float32)
    y = gl.sum(d * _sum_parts(gl.broadcast(weights, acc)[0], PARTS), 0)
    features, tokens = _indices(y, tile_n)
    store_pairs(out_ptr, y, gl.where(tokens == 0, token, -1), features, N)


@gluon.jit
def _experts_in(route, slots, ROUTING: gl.constexpr):
    """Read past L1, which is not known to be fresh before the wait."""
    ids_ptr, map_ptr, token = route
    pairs = token * ROUTING.top_k + slots
    return experts_of(ids_ptr, map_ptr, pairs, slots < ROUTING.top_k, ROUTING, True)


@gluon.jit
def _slot_places(
    matrices,
    route,
    tile_n,
    N: gl.constexpr,
    K: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
    PARTS: gl.constexpr,
    ROUTING: gl.constexpr,
    LAYOUT: gl.constexpr,
    SCALES: gl.constexpr,
):
    """`word_places` in the matrix of each warp's slot. An empty slot lies past K: zeros."""
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.arange(0, BN // 16 * WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    experts = _experts_in(route, rows % WARPS // PARTS, ROUTING)
    starts = matrix_of(matrices[0], matrices[1], experts, N, K)[SCALES]
    pointers, tiles = word_places(
        starts, tile_n, 0, N, K, BN, BK, 8 if SCALES else 128, LAYOUT, PARTS
    )
    return pointers, tiles + gl.where(experts < 0, K, 0)


@gluon.jit
def _slot_bias(bias_ptr, experts, tile_n, N: gl.constexpr, BN: gl.constexpr, PARTS: gl.constexpr):
    """[warps, BN, 1]: the bias in the first warp of each slot that is filled, else zeros."""
    LAYOUT: gl.constexpr = experts.type.layout
    rows = gl.arange(0, BN, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    bias = gl.zeros((experts.shape[0], BN, 1), gl.float32, LAYOUT)
    bias = with_bias(bias, bias_ptr, gl.maximum(experts, 0), tile_n * BN + rows, N)
    return gl.where((experts >= 0) & (by_warp(LAYOUT) % PARTS == 0), bias, 0.0)


@gluon.jit
def _sum_parts(acc, PARTS: gl.constexpr):
    return gl.sum(acc.reshape(acc.shape[0] // PARTS, PARTS, acc.shape[1], acc.shape[2]), 1)


@gluon.jit
def _sum_pairs_over_warps(acc):
    """[warps, rows, tokens] -> [rows / 2, tokens, gate or up]."""
    WARPS: gl.constexpr = acc.shape[0]
    ROWS: gl.constexpr = acc.shape[1] // 2
    BM: gl.constexpr = acc.shape[2]
    pairs = acc.reshape(WARPS, ROWS // GATE_RUN, 2, GATE_RUN, BM).permute(0, 1, 3, 4, 2)
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [WARPS, 1, 1, 2], [1, 16, 2, 1], [1, 1, WARPS, 1], [3, 0, 1, 2]
    )
    return gl.sum(gl.convert_layout(pairs.reshape(WARPS, ROWS, BM, 2), GATHERED), 0)


@gluon.jit
def _indices(y, tile_n):
    """The features and the tile's rows of y [features, rows]."""
    features = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    rows = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    return tile_n * y.shape[0] + features, rows
