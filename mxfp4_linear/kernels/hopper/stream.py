"""Hopper's GEMM for up to BM tokens on large weights: out [SPLIT, M, N] from bf16 x [M, K].

The weight's strips of 16 rows are dealt into SHARES of at most STRIPS, so that every multiprocessor
reads as many bytes whatever N is. A program stays resident and takes every n-th piece of work: one
share of one split of K. One warp streams the tiles by TMA, which reads zeros past every edge. Two
warpgroups take half of the strips each, and their warps a quarter of each step's columns. They use
mma.sync, as `decode` does, because wgmma needs 64 rows.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.hopper.registers import (
    decode_strip,
    load_x_fragments,
    sum_over_warps,
)
from mxfp4_linear.kernels.hopper.renamed import tma_load
from mxfp4_linear.kernels.hopper.results import tokens_of
from mxfp4_linear.kernels.hopper.rings import advance, barriers, ring, ring_of_halves
from mxfp4_linear.kernels.hopper.weights import output_factor, prefetch_strips
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _locate(work, GRID: gl.constexpr, SHARES: gl.constexpr):
    """The (first strip, strip after the last, part of K) of a numbered piece of work."""
    EACH: gl.constexpr = (GRID.n + 15) // 16 // SHARES
    EXTRA: gl.constexpr = (GRID.n + 15) // 16 % SHARES
    share = work // GRID.split
    first = share * EACH + share * EXTRA // SHARES
    return first, (share + 1) * EACH + (share + 1) * EXTRA // SHARES, work % GRID.split


@gluon.jit
def _fill(sources, rings, slot, place, N: gl.constexpr):
    """Start a step on its way into a slot. `place` is (first strip, strip after the last, step)."""
    x, codes, scales = sources
    x_ring, code_ring, scale_ring, filled, _ = rings
    first, end, step = place
    STRIPS: gl.constexpr = code_ring.shape[0] // filled.shape[0]
    TILES: gl.constexpr = code_ring.shape[2]
    WEIGHT_BYTES: gl.constexpr = STRIPS * codes.block_type.nbytes + scales.block_type.nbytes

    done = filled.index(slot)
    mbarrier.expect(done, x.block_type.nbytes + WEIGHT_BYTES)
    tma_load(scales, [first, step * (TILES * 8)], done, scale_ring.index(slot))
    for i in gl.static_range(STRIPS):
        strip = gl.where(first + i < end, first + i, (N + 15) // 16)  # or past the edge
        tma_load(codes, [strip, step * TILES, 0], done, code_ring.index(slot * STRIPS + i))
    tma_load(x, [step * TILES, 0, 0, 0], done, x_ring.index(slot).reshape(x.block_type.shape))


@gluon.jit
def _load(sources, rings, GRID: gl.constexpr, SHARES: gl.constexpr):
    """Every step but the first."""
    emptied = rings[4]
    slot, phase = 1, 1  # phase 1 of a fresh barrier counts as past, so the rings start empty
    for work in range(gl.program_id(0), SHARES * GRID.split, gl.num_programs(0)):
        first, end, part = _locate(work, GRID, SHARES)
        is_begun = (work == gl.program_id(0)).to(gl.int32)
        for step in range(part * GRID.steps + is_begun, (part + 1) * GRID.steps):
            mbarrier.wait(emptied.index(slot), phase)
            _fill(sources, rings, slot, (first, end, step), GRID.n)
            slot, phase = advance(slot, phase, emptied.shape[0])


@gluon.jit
def _multiply(
    pointers,
    rings,
    M,
    GRID: gl.constexpr,
    SHARES: gl.constexpr,
    FIRST: gl.constexpr,
    END: gl.constexpr,
):
    """One warpgroup's work: strips FIRST up to END of each share."""
    scales_ptr, bias_ptr, out_ptr = pointers
    x_ring, code_ring, scale_ring, filled, emptied = rings
    STAGES: gl.constexpr = filled.shape[0]
    STRIPS: gl.constexpr = code_ring.shape[0] // STAGES
    BM: gl.constexpr = x_ring.shape[2]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8])

    factor = output_factor(scales_ptr, GRID.n, GRID.k)
    slot, phase = 0, 0
    for work in range(gl.program_id(0), SHARES * GRID.split, gl.num_programs(0)):
        # A sum for each strip, since a tensor's sizes must be powers of two.
        sums = ()
        for _ in gl.static_range(FIRST, END):
            sums += (gl.zeros((4, 16, BM), gl.float32, PRODUCT),)  # type: ignore[assignment]
        for _step in range(GRID.steps):
            mbarrier.wait(filled.index(slot), phase)
            x = load_x_fragments(x_ring.index(slot), PRODUCT)
            added = ()
            for i in gl.static_range(FIRST, END):
                scales = scale_ring.index(slot).slice(i, 1)
                w = decode_strip(code_ring.index(slot * STRIPS + i), scales, PRODUCT)
                added += (mma_v2(w, x, sums[i - FIRST]),)  # type: ignore[assignment]
            sums = added
            tl.debug_barrier()  # one thread arrives for all four warps
            mbarrier.arrive(emptied.index(slot))
            slot, phase = advance(slot, phase, STAGES)
        first, end, part = _locate(work, GRID, SHARES)
        y = sum_over_warps(_stack(sums)) * factor
        rows = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
        features = (first + FIRST) * 16 + rows
        features = gl.where(features < gl.minimum(first + END, end) * 16, features, GRID.n)
        tokens = tokens_of(0, gl.arange(0, BM, gl.SliceLayout(0, y.type.layout)), M)[None, :]
        store_tile(out_ptr, y, bias_ptr, tokens, features, part, M, GRID.n)


@gluon.jit
def _stack(sums):
    """One, two or three strips' sums as one tensor. Three are padded with a repeat."""
    if len(sums) == 1:
        return sums[0]
    elif len(sums) == 2:
        return _one_above_another(sums[0], sums[1])
    else:
        top, bottom = _one_above_another(sums[0], sums[1]), _one_above_another(sums[2], sums[2])
        return _one_above_another(top, bottom)


@gluon.jit
def _one_above_another(a, b):
    return gl.join(a, b).permute(0, 3, 1, 2).reshape(a.shape[0], 2 * a.shape[1], a.shape[2])


@gluon.jit(do_not_specialize=["M", "prefetch"], do_not_specialize_on_alignment=["bias_ptr"])
def stream_kernel(
    x,
    codes,
    scales,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    M,
    prefetch,
    GRID: gl.constexpr,
    SHARES: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
):
    """For TMA: x [K / 64, halves of M, 64], codes [N / 16, K / 64, 128], scales [N / 16, K / 8]."""
    TILES: gl.constexpr = codes.block_type.shape[1]
    STRIPS: gl.constexpr = GRID.block_n // 16
    first, end, part = _locate(gl.program_id(0), GRID, SHARES)
    if prefetch > 0:
        threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        count = gl.minimum(prefetch, GRID.steps * TILES)
        first_tile = part * GRID.steps * TILES
        prefetch_strips(codes_ptr, scales_ptr, threads, first, end, first_tile, count, GRID.k)
    rings = (
        ring_of_halves(x, STAGES),
        ring(codes, STAGES * STRIPS),
        ring(scales, STAGES),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    hopper.fence_async_shared()
    wait_for_previous_kernel(True)
    _fill((x, codes, scales), rings, 0, (first, end, part * GRID.steps), GRID.n)  # as in `pipeline`
    let_next_kernel_start(True)
    pointers = scales_ptr, bias_ptr, out_ptr
    gl.warp_specialize(
        [
            (_multiply, (pointers, rings, M, GRID, SHARES, 0, STRIPS // 2)),
            (_multiply, (pointers, rings, M, GRID, SHARES, STRIPS // 2, STRIPS)),
            (_load, ((x, codes, scales), rings, GRID, SHARES)),
        ],
        (4, 1),
        (REGISTERS, LOADER_REGISTERS),
    )
