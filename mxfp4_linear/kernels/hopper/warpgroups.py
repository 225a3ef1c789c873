"""How the warpgroups that multiply take turns, and add up the sums that they share.

They are numbered as jobs: first every group of features, then the same for each further part of a
step's columns.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.registers import FLAT, flat, plus_flat

# Named barriers. Triton takes one for each partition, and two more.
_TURNS, _MEETINGS = gl.constexpr(8), gl.constexpr(12)


@gluon.constexpr_function
def _instruction(verb, number, warpgroups):
    return f"bar.{verb} {number}, {128 * warpgroups}; mov.b32 $0, 0;"


@gluon.jit
def _barrier(VERB: gl.constexpr, NUMBER: gl.constexpr, WARPGROUPS: gl.constexpr):
    ASSEMBLY: gl.constexpr = _instruction(VERB, NUMBER, WARPGROUPS)
    tl.inline_asm_elementwise(ASSEMBLY, "=r,~{memory}", [], tl.int32, False, 1)


@gluon.jit
def await_turn(JOB: gl.constexpr, JOBS: gl.constexpr):
    if JOBS > 1:
        _barrier("sync", _TURNS + JOB, 2)


@gluon.jit
def pass_turn(JOB: gl.constexpr, JOBS: gl.constexpr):
    if JOBS > 1:
        _barrier("arrive", _TURNS + (JOB + 1) % JOBS, 2)


@gluon.jit
def begin_turns(JOB: gl.constexpr, JOBS: gl.constexpr):
    """Warpgroups take the tensor cores in turn, or they would all decode at the same time."""
    if JOB == JOBS - 1:
        pass_turn(JOB, JOBS)


@gluon.jit
def end_turns(JOB: gl.constexpr, JOBS: gl.constexpr):
    if JOB == 0:
        await_turn(JOB, JOBS)


@gluon.jit
def sums_room(x_ring, COUNT: gl.constexpr):
    """Shared memory for so many warpgroups' sums of a layer."""
    shape: gl.constexpr = [COUNT, 64 * x_ring.shape[1]]
    return gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def join_parts(sums, rooms, JOB: gl.constexpr, GROUPS: gl.constexpr, PARTS: gl.constexpr):
    """The first part's warpgroup gets the sums of all.

    It has read them before its next turn, and so before the others can have new ones.
    """
    if JOB >= GROUPS:
        for layer in gl.static_range(len(sums)):
            rooms[layer].index(JOB - GROUPS).store(flat(sums[layer]))
        _barrier("arrive", _MEETINGS + JOB % GROUPS, PARTS)
    else:
        _barrier("sync", _MEETINGS + JOB, PARTS)
        for part in gl.static_range(PARTS - 1):
            others = [room.index(part * GROUPS + JOB).load(FLAT) for room in rooms]
            sums = [plus_flat(sums[i], others[i]) for i in (0, 1)[: len(sums)]]
    return sums
