"""Hopper's GEMM for many tokens: out [split, M, N] from x and preshuffled weights.

x is bf16 [TERMS * M, K], or E4M3 in whole tiles of tokens, each with a scale. Written in Gluon,
Triton's explicit dialect, because its warps have different jobs. One warp streams x, codes and
scales into rings in shared memory by TMA, which reads zeros past every edge. Each of GROUPS
warpgroups decodes its share of a tile's features and multiplies them by the same tokens. Where a
tile has few features, PARTS such sets share each step's columns, so that one decodes while another
multiplies. A program stays resident, and takes the pieces of work that `dealing` gives it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mxfp4_linear.kernels.hopper.dealing import add_published, piece, publish, turns
from mxfp4_linear.kernels.hopper.e4m3 import load_tops
from mxfp4_linear.kernels.hopper.loops import load_weights, multiply_bf16, multiply_e4m3
from mxfp4_linear.kernels.hopper.renamed import tma_load
from mxfp4_linear.kernels.hopper.results import drawn_back, finish_bf16, finish_e4m3
from mxfp4_linear.kernels.hopper.rings import advance, barriers, here, ring, ring_of_halves
from mxfp4_linear.kernels.hopper.warpgroups import begin_turns, end_turns, join_parts, sums_room
from mxfp4_linear.kernels.hopper.weights import output_factor, prefetch_strips
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _fill(sources, xs, rings, slot, place, M, GRID: gl.constexpr):
    """Start a step on its way into a slot. `place` is (tile of M, tile of N, step)."""
    codes, scales, layers = sources
    code_ring, _, filled, _ = rings
    tile_m, tile_n, step = place
    STAGES: gl.constexpr = filled.shape[0]
    TERMS: gl.constexpr = xs[0].shape[0] // STAGES
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    X_BYTES: gl.constexpr = TERMS * layers[0].block_type.nbytes // xs[0].shape[1] * GRID.block_m
    WEIGHT_BYTES: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes

    done = filled.index(slot)
    mbarrier.expect(done, X_BYTES + GROUPS * WEIGHT_BYTES)
    for group in gl.static_range(GROUPS):
        strip = (tile_n * GROUPS + group) * code_ring.shape[1]
        load_weights(codes, scales, rings, (strip, strip, step), slot, group)
    for layer in gl.static_range(len(xs)):
        for term in gl.static_range(TERMS):
            row = tile_m * GRID.block_m + layer * xs[0].shape[1]
            if xs[0].dtype == gl.bfloat16:
                row = term * M + drawn_back(row, xs[layer].shape[1], M)
            halves = xs[layer].index(slot * TERMS + term).reshape(layers[layer].block_type.shape)
            tma_load(layers[layer], [0, row, step * xs[0].shape[2]], done, halves)


@gluon.jit
def _load(sources, xs, rings, M, deal, GRID: gl.constexpr):
    """Every step but the first."""
    _, _, _, emptied = rings
    M = here(M)
    if deal[0] is not None:
        deal = here(deal[0]), here(deal[1])
    first_turn, end_turn = turns(M, deal, GRID)
    slot, phase = 1, 1  # phase 1 of a fresh barrier counts as past, so the rings start empty
    for turn in range(first_turn, end_turn):
        tile_m, tile_n, _part, first_step, steps = piece(turn, M, deal, GRID)
        for step in range(first_step + (turn == first_turn).to(gl.int32), first_step + steps):
            mbarrier.wait(emptied.index(slot), phase)
            _fill(sources, xs, rings, slot, (tile_m, tile_n, step), M, GRID)
            slot, phase = advance(slot, phase, emptied.shape[0])


@gluon.jit
def _multiply(pointers, out, xs, rings, rooms, M, deal, GRID: gl.constexpr, JOB: gl.constexpr):
    scales_ptr, x_scales_ptr, _, _, scratch_ptr = pointers
    code_ring, _, filled, _ = rings
    STRIPS: gl.constexpr = code_ring.shape[1]
    GROUPS: gl.constexpr = code_ring.shape[0] // filled.shape[0]
    TERMS: gl.constexpr = xs[0].shape[0] // filled.shape[0]
    GROUP: gl.constexpr = JOB % GROUPS
    PARTS: gl.constexpr = rooms[0].shape[0] // GROUPS + 1 if len(rooms) > 0 else 1

    M = here(M)
    if deal[0] is not None:
        deal = here(deal[0]), here(deal[1])
    scales_ptr = here(scales_ptr)
    first_turn, end_turn = turns(M, deal, GRID)
    outlet = (None, None) if out is None else (out, [_room(out, x) for x in xs])
    begin_turns(JOB, GROUPS * PARTS)
    factor = output_factor(scales_ptr, GRID.n, GRID.k)
    place = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(first_turn, end_turn):
        tile_m, tile_n, part, first_step, steps = piece(turn, M, deal, GRID)
        strip = (tile_n * GROUPS + GROUP) * STRIPS
        if x_scales_ptr is None:
            sums, place = multiply_bf16(xs, rings, place, steps, TERMS, JOB, PARTS)
        else:
            tops = load_tops(scales_ptr, strip, STRIPS, GRID.n, GRID.k)
            sums, place = multiply_e4m3(xs, rings, place, steps, tops, GROUP)
        corner = tile_m * GRID.block_m, strip * 16, part
        if PARTS > 1:
            sums = join_parts(sums, rooms, JOB, GROUPS, PARTS)
        if JOB >= GROUPS:
            pass  # its sums have gone to the first part's warpgroup
        elif scratch_ptr is None:
            _finish(sums, factor, outlet, pointers, corner, M, GRID)
        elif first_step + steps < GRID.steps:
            publish(sums, here(scratch_ptr), GRID, GROUP)
        else:
            sums = add_published(sums, here(scratch_ptr), first_step, deal, GRID, GROUP)
            _finish(sums, factor, outlet, pointers, corner, M, GRID)
    end_turns(JOB, GROUPS * PARTS)
    if out is not None:
        tma.store_wait(0)


@gluon.jit
def _room(out, x_ring):
    """For one warpgroup's results of one layer."""
    shape: gl.constexpr = [x_ring.shape[1], out.block_type.shape[1]]
    return gl.allocate_shared_memory(out.dtype, shape, out.layout)


@gluon.jit
def _finish(sums, factor, outlet, pointers, corner, M, GRID: gl.constexpr):
    if pointers[1] is None:
        finish_bf16(sums, factor, pointers, corner, M, GRID.n)
    else:
        finish_e4m3(sums, outlet, pointers, corner, M, GRID)


@gluon.jit
def _prefetch(codes_ptr, scales_ptr, M, deal, GRID: gl.constexpr, BK: gl.constexpr, most):
    """Ask L2 for up to `most` tiles of each strip of the program's first piece."""
    first_turn, _ = turns(M, deal, GRID)
    tile_m, tile_n, _, first_step, steps = piece(first_turn, M, deal, GRID)
    count = gl.where(tile_m == 0, gl.minimum(most, steps * (BK // 64)), 0)
    first = tile_n * (GRID.block_n // 16)
    end = gl.minimum(first + GRID.block_n // 16, (GRID.n + 15) // 16)
    threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    first_tile = first_step * (BK // 64)
    prefetch_strips(codes_ptr, scales_ptr, threads, first, end, first_tile, count, GRID.k)


@gluon.jit(
    do_not_specialize=["M", "dealt", "dealers", "prefetch"],
    do_not_specialize_on_alignment=["bias_ptr"],
)
def pipeline_kernel(
    codes,
    scales,
    x,
    more_x,
    out,
    codes_ptr,
    scales_ptr,
    x_scales_ptr,
    bias_ptr,
    out_ptr,
    scratch_ptr,
    M,
    dealt,
    dealers,
    prefetch,
    GRID: gl.constexpr,
    TERMS: gl.constexpr,
    STAGES: gl.constexpr,
    GROUPS: gl.constexpr,
    PARTS: gl.constexpr,
    REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
):
    """The first five are TMA descriptors. `codes` and `scales` have a strip in each row.

    `more_x` is for a tile's second layer of tokens, if it has one. Without `out`, results go
    through `out_ptr`. With `scratch_ptr`, the steps of the first `dealt` tiles are shared by
    `dealers` programs.
    """
    deal = (None, None) if scratch_ptr is None else (dealt, dealers)
    if prefetch > 0:
        _prefetch(codes_ptr, scales_ptr, M, deal, GRID, x.block_type.shape[2], prefetch)
    layers = (x,) if more_x is None else (x, more_x)
    xs = [ring_of_halves(layer, STAGES * TERMS) for layer in layers]
    rings = (
        ring(codes, STAGES * GROUPS),
        ring(scales, STAGES * GROUPS),
        barriers(STAGES, 1),
        barriers(STAGES, GROUPS * PARTS),
    )
    JOBS: gl.constexpr = GROUPS * PARTS
    rooms = () if PARTS == 1 else [sums_room(x_ring, JOBS - GROUPS) for x_ring in xs]
    hopper.fence_async_shared()
    # Giving the warps their jobs takes most of a trip to memory, so the first step starts before.
    tile_m, tile_n, _, first_step, _ = piece(turns(M, deal, GRID)[0], M, deal, GRID)
    wait_for_previous_kernel(True)
    _fill((codes, scales, layers), xs, rings, 0, (tile_m, tile_n, first_step), M, GRID)
    let_next_kernel_start(True)
    pointers = scales_ptr, x_scales_ptr, bias_ptr, out_ptr, scratch_ptr
    gl.warp_specialize(
        [
            (_multiply, (pointers, out, xs, rings, rooms, M, deal, GRID, job))
            if job < JOBS
            else (_load, ((codes, scales, layers), xs, rings, M, deal, GRID))
            for job in (0, 1, 2, 3, 4)[: JOBS + 1]
        ],
        (4, 4, 4, 1)[4 - JOBS :],
        (REGISTERS, REGISTERS, REGISTERS, LOADER_REGISTERS)[4 - JOBS :],
    )
