"""Experts in plain Triton: three schedules around the main loop of a dense GEMM.

The weights are a stack of [N, K]. x has M rows of bf16, and FORM describes it to the main loop:

    multiply(x_ptr, rows, weights, tile_n, M, N, K, BM, BN, BK, SLOTS, FORM) -> fp32 [BM, BN]

`rows` [BM, 1] are the rows of x. `weights` is (codes, scales), each as `slots.rows_of_tile` takes
it: SLOTS matrices give BN / SLOTS rows each to the tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.expert_epilogue import (
    GATE_RUN,
    finish_gated,
    finish_ungated,
    is_gated,
    store_pairs,
    with_bias,
)
from mxfp4_linear.kernels.routing import experts_of, pairs_of, tile_record

_jit = triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])


class Strides(NamedTuple):
    """Bytes from one matrix of a stack to the next."""

    codes: int
    scales: int


class Kernels(NamedTuple):
    pair: Any
    token: Any
    grouped: Any


@triton.jit
def matrices_of(codes_ptr, scales_ptr, experts, STRIDES: tl.constexpr):
    experts = experts.to(tl.int64)  # a stack can be over 2 GiB
    return codes_ptr + experts * STRIDES.codes, scales_ptr + experts * STRIDES.scales


@triton.jit
def _store(out_ptr, acc, bias_ptr, expert, pairs, tile_n, F: tl.constexpr, KIND: tl.constexpr):
    BM: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1] // (2 if is_gated(KIND.name) else 1)
    features = tile_n * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if is_gated(KIND.name):
        both = acc.reshape(BM, COLUMNS // GATE_RUN, 2, GATE_RUN).permute(0, 1, 3, 2)
        gate, up = both.reshape(BM, COLUMNS, 2).split()
        y = finish_gated(gate, up, bias_ptr, expert, features, F, KIND)
    else:
        y = finish_ungated(acc, bias_ptr, expert, features, F, KIND)
    store_pairs(out_ptr, y, pairs, features, F)


def kernels_around(multiply):
    """`multiply` is captured, not passed, for the reason that `dequantize_kernel_for` gives."""

    @_jit
    def pair_kernel(
        x_ptr,
        codes_ptr,
        scales_ptr,
        bias_ptr,
        out_ptr,
        ids_ptr,
        map_ptr,
        M,
        N: tl.constexpr,
        K: tl.constexpr,
        F: tl.constexpr,
        STRIDES: tl.constexpr,
        FORM: tl.constexpr,
        ROUTING: tl.constexpr,
        NONLINEARITY: tl.constexpr,
        BM: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        """The first projection, unsorted: out [pairs, F]. A program owns BN rows for one pair."""
        TILES_N: tl.constexpr = (N + BN - 1) // BN
        pair, tile_n = tl.program_id(0) // TILES_N, tl.program_id(0) % TILES_N
        expert = experts_of(ids_ptr, map_ptr, pair, True, ROUTING)
        if expert >= 0:
            rows = tl.full((BM, 1), pair // ROUTING.top_k, tl.int32)
            weights = matrices_of(codes_ptr, scales_ptr, expert, STRIDES)
            acc = multiply(x_ptr, rows, weights, tile_n, M, N, K, BM, BN, BK, 1, FORM)
            pairs = tl.where(tl.arange(0, BM)[:, None] == 0, pair, -1)
            _store(out_ptr, acc, bias_ptr, expert, pairs, tile_n, F, NONLINEARITY)

    @_jit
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
        N: tl.constexpr,
        K: tl.constexpr,
        STRIDES: tl.constexpr,
        FORM: tl.constexpr,
        ROUTING: tl.constexpr,
        SLOTS: tl.constexpr,
        BM: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        """The second projection and the weighted sum: out [tokens, N] from a row for each pair.

        A program owns BN / SLOTS features of one token. It multiplies the rows of SLOTS slots by
        all of their matrices at once, and keeps the blocks on the diagonal: the matrix cores have
        rows to spare, and the slots' loads are in flight together.
        """
        TOP_K: tl.constexpr = ROUTING.top_k
        COLUMNS: tl.constexpr = BN // SLOTS
        TILES_N: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
        token, tile_n = tl.program_id(0) // TILES_N, tl.program_id(0) % TILES_N
        features = tile_n * COLUMNS + tl.arange(0, COLUMNS)
        is_diagonal = tl.arange(0, BM)[:, None] == tl.arange(0, BN)[None, :] // COLUMNS
        y = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, TOP_K, SLOTS):
            slots = first + tl.arange(0, SLOTS)
            experts = experts_of(ids_ptr, map_ptr, token * TOP_K + slots, slots < TOP_K, ROUTING)
            read = tl.maximum(experts, 0)  # an empty slot reads any matrix, and is dropped below
            rows = token * TOP_K + tl.minimum(first + tl.arange(0, BM), TOP_K - 1)[:, None]
            if SLOTS > 1:
                weights = (codes_ptr, read, STRIDES.codes), (scales_ptr, read, STRIDES.scales)
            else:
                weights = matrices_of(codes_ptr, scales_ptr, tl.sum(read), STRIDES)
            acc = multiply(x_ptr, rows, weights, tile_n, M, N, K, BM, BN, BK, SLOTS, FORM)
            d = tl.sum(tl.where(is_diagonal, acc, 0.0), 0).reshape(SLOTS, COLUMNS)
            d = with_bias(d, bias_ptr, read[:, None], features[None, :], N)
            d = d.to(out_ptr.dtype.element_ty).to(tl.float32)
            if weights_ptr is not None:
                given = tl.load(weights_ptr + token * TOP_K + slots, slots < TOP_K)
                d *= given.to(tl.float32)[:, None]
            y += tl.sum(tl.where(experts[:, None] >= 0, d, 0.0), 0)
        store_pairs(out_ptr, y, token, features, N)

    @_jit
    def grouped_kernel(
        x_ptr,
        codes_ptr,
        scales_ptr,
        bias_ptr,
        out_ptr,
        table_ptr,
        M,
        N: tl.constexpr,
        K: tl.constexpr,
        F: tl.constexpr,
        STRIDES: tl.constexpr,
        FORM: tl.constexpr,
        PAIRS_PER_ROW: tl.constexpr,
        NONLINEARITY: tl.constexpr,
        BM: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        """Either projection, sorted: out [pairs, F]. A program owns BN rows for one tile.

        The grid has room for as many tiles as any routing can give.
        """
        TILES_N: tl.constexpr = (N + BN - 1) // BN
        tile, tile_n = tl.program_id(0) // TILES_N, tl.program_id(0) % TILES_N
        record = tile_record(table_ptr, tile, BM)
        expert = tl.load(record)
        pairs = pairs_of(record, tl.arange(0, BM)[:, None], tl.load(record + 1))
        if tile < tl.load(table_ptr):
            rows = tl.maximum(pairs, 0) // PAIRS_PER_ROW
            weights = matrices_of(codes_ptr, scales_ptr, expert, STRIDES)
            acc = multiply(x_ptr, rows, weights, tile_n, M, N, K, BM, BN, BK, 1, FORM)
            _store(out_ptr, acc, bias_ptr, expert, pairs, tile_n, F, NONLINEARITY)

    return Kernels(pair_kernel, token_kernel, grouped_kernel)
