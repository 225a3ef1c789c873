"""Hopper's experts for many tokens: the dense kernel's main loops over a table of tiles.

out [pairs, features] from a stack of [n, k] weights and x, which is bf16 [TERMS * M, width], or
E4M3 with a scale for each row. A piece of work is one tile of the table by BN rows of its expert.
One warp streams the weights by TMA. That cannot gather, so two more fetch each pair's row of x by
cp.async. Experts differ widely in their number of pairs, so a tile that fills only a half or a
quarter of BM takes a loop of that height.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxfp4_linear.kernels.expert_epilogue import (
    GATE_RUN,
    finish_gated,
    finish_ungated,
    is_gated,
    store_pairs,
)
from mxfp4_linear.kernels.hopper.e4m3 import load_tops, with_row_scales
from mxfp4_linear.kernels.hopper.loops import load_weights, multiply_bf16, multiply_e4m3
from mxfp4_linear.kernels.hopper.renamed import copy_to_shared
from mxfp4_linear.kernels.hopper.rings import advance, barriers, here, in_shorter_slots, ring
from mxfp4_linear.kernels.hopper.warpgroups import begin_turns, end_turns
from mxfp4_linear.kernels.hopper.weights import (
    in_bands,
    matrix_of,
    output_factor,
    prefetch_strips,
    scale_rows,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel
from mxfp4_linear.kernels.routing import pairs_of, tile_record

# Tiles that go through N together. It shares no factor with the number of programs, so that each
# program meets tall and short tiles alike.
_BAND = gl.constexpr(7)
_GATHERING_WARPS = gl.constexpr(2)


class Sizes(NamedTuple):
    n: int
    k: int
    features: int  # of the result
    width: int  # of x
    pairs_per_row: int  # of x


@gluon.jit
def _locate(table_ptr, work, tiles, N: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr):
    """A numbered piece of work: its tile's record, expert and count of pairs; its tile of N."""
    tile, tile_n = in_bands(work, tiles, _BAND, (N + BN - 1) // BN)
    record = tile_record(table_ptr, tile, BM)
    return record, gl.load(record), gl.load(record + 1), tile_n


@gluon.jit
def _halvings(count, BM: gl.constexpr, HEIGHTS: gl.constexpr):
    """How often BM can be halved and still hold `count` pairs."""
    halvings = 0
    for level in gl.static_range(1, HEIGHTS):
        halvings += (count <= BM >> level).to(gl.int32)
    return halvings


@gluon.jit
def _stream_weights(codes, scales, table_ptr, x_ring, rings, SIZES: gl.constexpr):
    code_ring, _, filled, emptied = rings
    N: gl.constexpr = SIZES.n
    STAGES: gl.constexpr = filled.shape[0]
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    STRIPS: gl.constexpr = code_ring.shape[1]
    ALL_STRIPS: gl.constexpr = (N + 15) // 16
    BN: gl.constexpr = GROUPS * STRIPS * 16
    STEPS: gl.constexpr = (SIZES.k + x_ring.shape[2] - 1) // x_ring.shape[2]
    BYTES: gl.constexpr = GROUPS * (codes.block_type.nbytes + scales.block_type.nbytes)

    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    tiles = gl.load(table_ptr)
    slot, phase = 0, 1  # phase 1 of a fresh barrier counts as past, so the rings start empty
    for work in range(gl.program_id(0), tiles * ((N + BN - 1) // BN), gl.num_programs(0)):
        _record, expert, _count, tile_n = _locate(table_ptr, work, tiles, N, x_ring.shape[1], BN)
        for step in range(STEPS):
            mbarrier.wait(emptied.index(slot), phase)
            mbarrier.expect(filled.index(slot), BYTES)
            for group in gl.static_range(GROUPS):
                strip = (tile_n * GROUPS + group) * STRIPS
                # Past N lies the next expert. Past the stack, TMA fetches nothing.
                strip = gl.where(strip < ALL_STRIPS, strip + expert * ALL_STRIPS, codes.shape[0])
                corner = strip, strip + expert * (scale_rows(N, SIZES.k) - ALL_STRIPS), step
                load_weights(codes, scales, rings, corner, slot, group)
            slot, phase = advance(slot, phase, STAGES)


@gluon.jit
def _gather(x_ptr, table_ptr, x_ring, rings, M, SIZES: gl.constexpr, HEIGHTS: gl.constexpr):
    code_ring, _, filled, _ = rings
    N: gl.constexpr = SIZES.n
    BM: gl.constexpr = x_ring.shape[1]
    BN: gl.constexpr = code_ring.shape[0] // filled.shape[0] * code_ring.shape[1] * 16

    wait_for_previous_kernel(True)
    tiles, x_ptr = gl.load(table_ptr), here(x_ptr)
    slot, phase = 0, 1
    for work in range(gl.program_id(0), tiles * ((N + BN - 1) // BN), gl.num_programs(0)):
        record, _expert, count, _tile_n = _locate(table_ptr, work, tiles, N, BM, BN)
        halvings = _halvings(count, BM, HEIGHTS)
        for level in gl.static_range(HEIGHTS):
            if halvings == level:
                tile, place = (record, count), (slot, phase)
                slot, phase = _gather_tile(x_ptr, x_ring, rings, tile, place, M, SIZES, BM >> level)


@gluon.jit
def _gather_tile(x_ptr, x_ring, rings, tile, place, M, SIZES: gl.constexpr, HEIGHT: gl.constexpr):
    _, _, filled, emptied = rings
    slot, phase = place
    WIDTH: gl.constexpr = SIZES.width
    BK: gl.constexpr = x_ring.shape[2]
    STAGES: gl.constexpr = filled.shape[0]
    TERMS: gl.constexpr = x_ring.shape[0] // STAGES
    RUN: gl.constexpr = 128 // x_ring.dtype.primitive_bitwidth  # 16 bytes
    COPY: gl.constexpr = gl.BlockedLayout([1, RUN], [4, 8], [_GATHERING_WARPS, 1], [1, 0])

    pairs = pairs_of(tile[0], gl.arange(0, HEIGHT, gl.SliceLayout(1, COPY)), tile[1])[:, None]
    columns = gl.arange(0, BK, gl.SliceLayout(0, COPY))[None, :]
    pointers = x_ptr + gl.maximum(pairs, 0) // SIZES.pairs_per_row * WIDTH + columns
    x_slots = in_shorter_slots(x_ring, HEIGHT)
    for step in range((WIDTH + BK - 1) // BK):
        mbarrier.wait(emptied.index(slot), phase)
        wanted = pairs >= 0
        if WIDTH % BK != 0:
            wanted &= columns < WIDTH - step * BK
        for term in gl.static_range(TERMS):
            block = x_slots.index(slot * (x_slots.shape[0] // STAGES) + term)
            copy_to_shared(block, pointers + term * M * WIDTH, wanted)
        async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)
        pointers += BK
        slot, phase = advance(slot, phase, STAGES)
    return slot, phase


@gluon.jit
def _multiply(
    pointers,
    table_ptr,
    x_ring,
    rings,
    SIZES: gl.constexpr,
    NONLINEARITY: gl.constexpr,
    HEIGHTS: gl.constexpr,
    GROUP: gl.constexpr,
):
    codes_ptr, scales_ptr, x_scales_ptr, bias_ptr, out_ptr = pointers
    code_ring, _, filled, _ = rings
    N: gl.constexpr = SIZES.n
    K: gl.constexpr = SIZES.k
    BM: gl.constexpr = x_ring.shape[1]
    STEPS: gl.constexpr = (K + x_ring.shape[2] - 1) // x_ring.shape[2]
    GROUPS: gl.constexpr = code_ring.shape[0] // filled.shape[0]
    STRIPS: gl.constexpr = code_ring.shape[1]
    TERMS: gl.constexpr = x_ring.shape[0] // filled.shape[0]
    BN: gl.constexpr = GROUPS * STRIPS * 16

    table_ptr, scales_ptr = here(table_ptr), here(scales_ptr)
    begin_turns(GROUP, GROUPS)
    wait_for_previous_kernel(True)
    tiles = gl.load(table_ptr)
    place = gl.to_tensor(0), gl.to_tensor(0)
    for work in range(gl.program_id(0), tiles * ((N + BN - 1) // BN), gl.num_programs(0)):
        record, expert, count, tile_n = _locate(table_ptr, work, tiles, N, BM, BN)
        piece = record, expert, count, tile_n * GROUPS + GROUP
        own_scales_ptr = matrix_of(codes_ptr, scales_ptr, expert, N, K)[1]
        if x_scales_ptr is None:
            factor = output_factor(own_scales_ptr, N, K)
        else:
            tops = load_tops(own_scales_ptr, piece[3] * STRIPS, STRIPS, N, K)
        halvings = _halvings(count, BM, HEIGHTS)
        for level in gl.static_range(HEIGHTS):
            if halvings == level:
                xs = (in_shorter_slots(x_ring, BM >> level),)
                if x_scales_ptr is None:
                    sums, place = multiply_bf16(xs, rings, place, STEPS, TERMS, GROUP)
                    acc = sums[0] * factor
                else:
                    sums, place = multiply_e4m3(xs, rings, place, STEPS, tops, GROUP)
                    acc = with_row_scales(sums[0], own_scales_ptr, piece[3] * STRIPS * 16, N, K)
                    acc = _with_x_scales(acc, x_scales_ptr, record, count, SIZES.pairs_per_row)
                _store(out_ptr, acc, bias_ptr, piece, SIZES.features, NONLINEARITY)
    end_turns(GROUP, GROUPS)


@gluon.jit
def _with_x_scales(acc, x_scales_ptr, record, count, PAIRS_PER_ROW: gl.constexpr):
    pairs = pairs_of(record, gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout)), count)
    return acc * gl.load(x_scales_ptr + gl.maximum(pairs, 0) // PAIRS_PER_ROW)[None, :]


@gluon.jit
def _store(out_ptr, acc, bias_ptr, piece, F: gl.constexpr, NONLINEARITY: gl.constexpr):
    record, expert, count, tile_n = piece
    HEIGHT: gl.constexpr = acc.shape[1]
    ROWS: gl.constexpr = acc.shape[0] // (2 if is_gated(NONLINEARITY.name) else 1)
    if is_gated(NONLINEARITY.name):
        both = acc.reshape(ROWS // GATE_RUN, 2, GATE_RUN, HEIGHT).permute(0, 2, 3, 1)
        gate, up = gl.split(both.reshape(ROWS, HEIGHT, 2))
        features = tile_n * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, gate.type.layout))[:, None]
        y = finish_gated(gate, up, bias_ptr, expert, features, F, NONLINEARITY)
    else:
        features = tile_n * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))[:, None]
        y = finish_ungated(acc, bias_ptr, expert, features, F, NONLINEARITY)
    # Regrouped as in `pipeline`, so that each thread writes 16 bytes.
    y = y.to(out_ptr.dtype.element_ty)
    if y.dtype != gl.float32:
        LANES: gl.constexpr = min(ROWS // 8, 8)
        y = gl.convert_layout(y, gl.BlockedLayout([8, 1], [LANES, 32 // LANES], [1, 4], [0, 1]))
    columns = tile_n * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))
    pairs = pairs_of(record, gl.arange(0, HEIGHT, gl.SliceLayout(0, y.type.layout)), count)
    store_pairs(out_ptr, y, pairs[None, :], columns[:, None], F)


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def grouped_kernel(
    codes,
    scales,
    x_ptr,
    x_scales_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    table_ptr,
    M,
    SIZES: gl.constexpr,
    TERMS: gl.constexpr,
    NONLINEARITY: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    BK: gl.constexpr,
    HEIGHTS: gl.constexpr,
    STAGES: gl.constexpr,
    PREFETCH: gl.constexpr,
    GROUPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
):
    """`codes` and `scales` are TMA descriptors of the whole stack, with a strip in each row.

    PREFETCH is for the second projection only: the first has waited for the table.
    """
    if PREFETCH > 0:
        _prefetch(codes_ptr, scales_ptr, table_ptr, SIZES.n, SIZES.k, BM, BN, PREFETCH)
    ELEMENT: gl.constexpr = x_ptr.dtype.element_ty
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, ELEMENT.primitive_bitwidth, rank=2)
    x_ring = gl.allocate_shared_memory(ELEMENT, [STAGES * TERMS, BM, BK], SWIZZLED)
    rings = (
        ring(codes, STAGES * GROUPS),
        ring(scales, STAGES * GROUPS),
        barriers(STAGES, 1 + 32 * _GATHERING_WARPS),
        barriers(STAGES, GROUPS),
    )
    hopper.fence_async_shared()
    pointers = codes_ptr, scales_ptr, x_scales_ptr, bias_ptr, out_ptr
    gl.warp_specialize(
        [
            (_multiply, (pointers, table_ptr, x_ring, rings, SIZES, NONLINEARITY, HEIGHTS, job))
            if job < GROUPS
            else (_gather, (x_ptr, table_ptr, x_ring, rings, M, SIZES, HEIGHTS))
            if job == GROUPS
            else (_stream_weights, (codes, scales, table_ptr, x_ring, rings, SIZES))
            for job in (0, 1, 2, 3, 4, 5)[: GROUPS + 2]
        ],
        (4, 4, 4, _GATHERING_WARPS, 1)[4 - GROUPS :],
        (REGISTERS, REGISTERS, REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS)[4 - GROUPS :],
    )


@gluon.jit
def _prefetch(
    codes_ptr,
    scales_ptr,
    table_ptr,
    N: gl.constexpr,
    K: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    COUNT: gl.constexpr,
):
    """Ask L2 for the start of the program's first piece of work."""
    # Past L1, which is not known to be fresh before the wait.
    tiles = gl.load(table_ptr, cache_modifier=".cg")
    if gl.program_id(0) < tiles * ((N + BN - 1) // BN):
        tile, tile_n = in_bands(gl.program_id(0), tiles, _BAND, (N + BN - 1) // BN)
        expert = gl.load(tile_record(table_ptr, tile, BM), cache_modifier=".cg")
        codes_ptr, scales_ptr = matrix_of(codes_ptr, scales_ptr, expert, N, K)
        threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        first = tile_n * (BN // 16)
        end = gl.minimum(first + BN // 16, (N + 15) // 16)
        prefetch_strips(codes_ptr, scales_ptr, threads, first, end, 0, COUNT, K)
