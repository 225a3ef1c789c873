"""Which pieces of work a resident program takes, and how programs finish a tile together.

Whole tiles rarely divide by the multiprocessors. So the steps of the first `deal.tiles` tiles are
laid end to end, and cut evenly among `deal.programs` programs (stream-K). The other tiles are taken
in turn. A program whose share ends inside a tile does that piece first, and publishes its sums. The
program that ends the tile adds them, always in the same order. It waits only for programs with
lower numbers, which started before it and wait for nobody.

A warp announces its sums by writing a mark that no data holds, and the reader wipes it. So the
scratch memory needs no clearing, and calls share no state.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.registers import FLAT, flat, plus_flat
from mxfp4_linear.kernels.hopper.weights import locate

_MARK = "0xFFB5C19EFFA36D27"  # two NaNs with payloads
_ANNOUNCE = gl.constexpr(f"""{{
    .reg .pred first;
    setp.eq.s32 first, $2, 0;
    bar.warp.sync 0xFFFFFFFF;
    @first st.release.gpu.global.b64 [$1], {_MARK};
    mov.b32 $0, 0;
}}""")
_AWAIT = gl.constexpr(f"""{{
    .reg .pred p;
    .reg .b64 seen;
    poll:
    ld.acquire.gpu.global.b64 seen, [$1];
    setp.ne.b64 p, seen, {_MARK};
    @p bra poll;
    setp.eq.s32 p, $2, 0;
    bar.warp.sync 0xFFFFFFFF;
    @p st.relaxed.gpu.global.b64 [$1], 0;
    mov.b32 $0, 0;
}}""")
MARK_FLOATS = gl.constexpr(32)  # before a warpgroup's sums: a 32-byte sector for each warp


class Grid(NamedTuple):
    """How a product is cut. `steps` are those of one split of K."""

    n: int
    k: int
    block_m: int
    block_n: int
    split: int
    steps: int


@gluon.jit
def _share_start(program, deal, STEPS: gl.constexpr):
    tiles, programs = deal
    return gl.minimum(program, programs) * tiles * STEPS // programs


@gluon.jit
def turns(M, deal, GRID: gl.constexpr):
    """The range of this program's turns. The negative ones are its share of the dealt tiles."""
    pieces = gl.cdiv(M, GRID.block_m) * ((GRID.n + GRID.block_n - 1) // GRID.block_n * GRID.split)
    if deal[0] is None:
        return 0, gl.cdiv(pieces - gl.program_id(0), gl.num_programs(0))
    else:
        start = _share_start(gl.program_id(0), deal, GRID.steps)
        stop = _share_start(gl.program_id(0) + 1, deal, GRID.steps)
        shared = gl.where(start < stop, gl.cdiv(stop, GRID.steps) - start // GRID.steps, 0)
        return -shared, gl.cdiv(pieces - deal[0] - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def piece(turn, M, deal, GRID: gl.constexpr):
    """(tile of M, tile of N, split of K, first step, count of steps)."""
    work = gl.program_id(0) + turn * gl.num_programs(0)
    if deal[0] is None:
        tile_m, tile_n, part = locate(work, M, GRID.n, GRID.block_m, GRID.block_n, GRID.split)
        return tile_m, tile_n, part, part * GRID.steps, GRID.steps
    else:
        start = _share_start(gl.program_id(0), deal, GRID.steps)
        stop = _share_start(gl.program_id(0) + 1, deal, GRID.steps)
        work = gl.where(turn < 0, start // GRID.steps - turn - 1, work + deal[0])
        first = gl.maximum(start - work * GRID.steps, 0)
        end = gl.where(turn < 0, gl.minimum(stop - work * GRID.steps, GRID.steps), GRID.steps)
        tile_m, tile_n, part = locate(work, M, GRID.n, GRID.block_m, GRID.block_n, 1)
        return tile_m, tile_n, part, first, end - first


@gluon.jit
def _on_mark(room_ptr, ASSEMBLY: gl.constexpr):
    threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    operands = [room_ptr + threads // 32 * (MARK_FLOATS // 4), threads % 32]
    tl.inline_asm_elementwise(ASSEMBLY, "=r,l,r,~{memory}", operands, tl.int32, False, 1)


@gluon.jit
def _offsets(sums, LAYER: gl.constexpr):
    places = gl.arange(0, sums[LAYER].numel, FLAT)
    return MARK_FLOATS + LAYER * sums[0].numel + places


@gluon.jit
def _room(scratch_ptr, program, GRID: gl.constexpr, ROWS: gl.constexpr, GROUP: gl.constexpr):
    index = program * (GRID.block_n // ROWS) + GROUP
    return scratch_ptr.to(gl.pointer_type(gl.float32)) + index * (MARK_FLOATS + ROWS * GRID.block_m)


@gluon.jit
def publish(sums, scratch_ptr, GRID: gl.constexpr, GROUP: gl.constexpr):
    room_ptr = _room(scratch_ptr, gl.program_id(0), GRID, sums[0].shape[0], GROUP)
    for layer in gl.static_range(len(sums)):
        gl.store(room_ptr + _offsets(sums, layer), flat(sums[layer]))
    _on_mark(room_ptr, _ANNOUNCE)


@gluon.jit
def add_published(sums, scratch_ptr, first_step, deal, GRID: gl.constexpr, GROUP: gl.constexpr):
    """Add the sums of the programs that took the tile's steps before `first_step`."""
    program = gl.program_id(0)
    tile_start = _share_start(program, deal, GRID.steps) - first_step
    while _share_start(program, deal, GRID.steps) > tile_start:
        program -= 1
        room_ptr = _room(scratch_ptr, program, GRID, sums[0].shape[0], GROUP)
        _on_mark(room_ptr, _AWAIT)
        sums = [_plus(sums[i], room_ptr + _offsets(sums, i)) for i in (0, 1)[: len(sums)]]
    return sums


@gluon.jit
def _plus(acc, pointers):
    return plus_flat(acc, gl.load(pointers, cache_modifier=".cg"))
