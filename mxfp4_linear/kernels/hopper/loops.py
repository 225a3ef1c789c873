"""The main loops of `pipeline` and `grouped`: one warpgroup's weights times a tile of tokens.

`rings` are (codes, scales, filled, emptied), and `place` is their (slot, phase). A tensor's sizes
must be powers of two, so a tile of tokens is one or two layers: `xs` has a ring for each, and the
sums come back as a tuple of [features, tokens].
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxfp4_linear.kernels.hopper.e4m3 import as_operand, decode_step
from mxfp4_linear.kernels.hopper.registers import code_layout, decode_words, scale_layout
from mxfp4_linear.kernels.hopper.renamed import tma_load
from mxfp4_linear.kernels.hopper.rings import advance
from mxfp4_linear.kernels.hopper.warpgroups import await_turn, pass_turn


@gluon.jit
def load_weights(codes, scales, rings, corner, slot, GROUP: gl.constexpr):
    """Start one warpgroup's weights on their way into `slot`. `corner` is (row, row, step)."""
    code_ring, scale_ring, filled, _ = rings
    code_row, scale_row, step = corner
    at, done = slot * (code_ring.shape[0] // filled.shape[0]) + GROUP, filled.index(slot)
    tma_load(codes, [code_row, step * code_ring.shape[2]], done, code_ring.index(at))
    tma_load(scales, [scale_row, step * scale_ring.shape[2]], done, scale_ring.index(at))


@gluon.jit
def _no_sums(x, ROWS: gl.constexpr):
    TOKENS: gl.constexpr = x.shape[1]
    DEPTH: gl.constexpr = 256 // x.dtype.primitive_bitwidth
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, DEPTH])
    return gl.zeros((ROWS, TOKENS), gl.float32, PRODUCT)


@gluon.jit
def _block(x, slot, term, STAGES: gl.constexpr):
    return x.index(slot * (x.shape[0] // STAGES) + term)


@gluon.jit
def _release(rings, place):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(rings[3].index(place[0]))
    return advance(place[0], place[1], rings[3].shape[0])


@gluon.jit
def _part(slot, PART: gl.constexpr, PARTS: gl.constexpr):
    """A warpgroup's share of a step's columns."""
    WIDTH: gl.constexpr = slot.shape[1] // PARTS
    return slot if PARTS == 1 else slot.slice(PART * WIDTH, WIDTH, 1)


@gluon.jit
def multiply_bf16(
    xs, rings, place, steps, TERMS: gl.constexpr, JOB: gl.constexpr, PARTS: gl.constexpr = 1
):
    """The sums of `steps` steps, and where the rings then are.

    PARTS warpgroups have the same features, and a part of each step's columns each.
    The tensor cores round each sum toward zero, which fp32 results would show. So their three
    terms are summed from zero, the least first, and added to the total after each step.
    """
    code_ring, scale_ring, filled, _ = rings
    STAGES: gl.constexpr = filled.shape[0]
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    STRIPS: gl.constexpr = code_ring.shape[1]
    PART: gl.constexpr = JOB // GROUPS
    SCALES: gl.constexpr = scale_layout(STRIPS, scale_ring.shape[2] // PARTS, 4)
    sums = [_no_sums(x, 16 * STRIPS) for x in xs]
    for _step in range(steps):
        slot, phase = place
        mbarrier.wait(filled.index(slot), phase)
        at = slot * GROUPS + JOB % GROUPS
        codes = _part(code_ring.index(at), PART, PARTS).load(code_layout(4))
        w = decode_words(codes, _part(scale_ring.index(at), PART, PARTS).load(SCALES), 4)
        blocks = [
            [_part(_block(x, slot, term, STAGES), PART, PARTS) for term in (0, 1, 2)[:TERMS]]
            for x in xs
        ]
        await_turn(JOB, GROUPS * PARTS)
        started = [_start(w, blocks[i], sums[i]) for i in (0, 1)[: len(xs)]]
        pass_turn(JOB, GROUPS * PARTS)
        # At once: before CUDA 13.3, ptxas may reuse a running wgmma's registers.
        done = hopper.warpgroup_mma_wait(0, started)
        done = (done,) if len(xs) == 1 else done
        sums = [sums[i] + done[i] if TERMS == 3 else done[i] for i in (0, 1)[: len(xs)]]
        place = _release(rings, place)
    return sums, place


@gluon.jit
def _start(w, terms, acc):
    w = gl.convert_layout(w, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    running = gl.zeros_like(acc) if len(terms) == 3 else acc
    for term in gl.static_range(len(terms) - 1, -1, -1):
        x = terms[term].permute((1, 0))
        running = hopper.warpgroup_mma(w, x, running, use_acc=term < 2, is_async=True)
    return running


@gluon.jit
def multiply_e4m3(xs, rings, place, steps, tops, GROUP: gl.constexpr):
    """The same on the FP8 cores. Their own sums keep few bits, so each step's is added in fp32."""
    code_ring, scale_ring, filled, _ = rings
    STAGES: gl.constexpr = filled.shape[0]
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    sums = [_no_sums(x, 16 * code_ring.shape[1]) for x in xs]
    for _step in range(steps):
        slot, phase = place
        mbarrier.wait(filled.index(slot), phase)
        at = slot * GROUPS + GROUP
        codes = code_ring.index(at).load(code_layout(4))
        w = decode_step(codes, scale_ring.index(at).load(tops.type.layout), tops)
        # One turn is both layers: only another's whole turn is long enough to decode in.
        await_turn(GROUP, GROUPS)
        running = _start_e4m3(w, _block(xs[0], slot, 0, STAGES), sums[0])
        if len(xs) == 2:
            first = _plus(sums[0], hopper.warpgroup_mma_wait(0, [running]))
            running = _start_e4m3(w, _block(xs[1], slot, 0, STAGES), sums[1])
        pass_turn(GROUP, GROUPS)
        product = hopper.warpgroup_mma_wait(0, [running])
        place = _release(rings, place)
        last = _plus(sums[len(xs) - 1], product)
        sums = [first, last] if len(xs) == 2 else [last]
    return sums, place


@gluon.jit
def _start_e4m3(words, x, like):
    PRODUCT: gl.constexpr = like.type.layout
    w = as_operand(words, PRODUCT)
    zeros = gl.zeros_like(like)
    return hopper.warpgroup_mma(w, x.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _plus(acc, product):
    """Pinned, or the compiler would put off these additions until the next turn has begun."""
    return gl.inline_asm_elementwise("", "=f,0", [acc + product], gl.float32, is_pure=False, pack=1)
