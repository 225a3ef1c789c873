"""Hopper's prefill GEMM: out [SPLIT, M, N] from bf16 x [TERMS * M, K] and preshuffled weights.

Written in Gluon, Triton's explicit dialect, because its warps have different jobs. One warp streams
x, codes and scales into rings in shared memory by TMA, which reads zeros past every edge. Each of
GROUPS warpgroups decodes its BN / GROUPS features and multiplies them by the same BM tokens. They
never wait for one another, so one decodes while another has the tensor cores. A program stays
resident and takes every n-th piece of work: BM by BN of one split of K.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.hopper.registers import code_layout, decode_words, scale_layout
from mxfp4_linear.kernels.hopper.rings import advance, barriers, in_shorter_slots, ring, tma_load
from mxfp4_linear.kernels.hopper.weights import (
    locate,
    output_factor,
    prefetch_weights,
)
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _decode(codes_buffer, scales_buffer, PRODUCT: gl.constexpr):
    """The weights in one slot of the rings, as wgmma's register operand."""
    codes = codes_buffer.load(code_layout(4))
    scales = scales_buffer.load(scale_layout(scales_buffer.shape[0], scales_buffer.shape[1], 4))
    w = decode_words(codes, scales, 4)
    return gl.convert_layout(w, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def load_weights(codes, scales, rings, code_row, scale_row, step, slot, GROUP: gl.constexpr):
    """Start one warpgroup's share of a step's weights on its way into `slot`."""
    x_ring, code_ring, scale_ring, filled, _ = rings
    BK: gl.constexpr = x_ring.shape[2]
    at, done = slot * (code_ring.shape[0] // filled.shape[0]) + GROUP, filled.index(slot)
    tma_load(codes, [code_row, step * (BK * 2)], done, code_ring.index(at))
    tma_load(scales, [scale_row, step * (BK // 8)], done, scale_ring.index(at))


@gluon.jit
def multiply_steps(
    rings, slot, phase, STEPS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr
):
    """The main loop: one warpgroup's sums [its features, TOKENS], and where the rings then are."""
    x_ring, code_ring, scale_ring, filled, emptied = rings
    STAGES: gl.constexpr = filled.shape[0]
    TERMS: gl.constexpr = x_ring.shape[0] // STAGES
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    x_slots = in_shorter_slots(x_ring, TOKENS)
    ROWS: gl.constexpr = code_ring.shape[1] * 16
    acc = gl.zeros((ROWS, TOKENS), gl.float32, PRODUCT)
    for _ in range(STEPS):
        mbarrier.wait(filled.index(slot), phase)
        at = slot * GROUPS + GROUP
        w = _decode(code_ring.index(at), scale_ring.index(at), PRODUCT)
        # Each wgmma is waited for: before CUDA 13.3, ptxas may reuse its registers too early.
        for term in gl.static_range(TERMS):
            block = x_slots.index(slot * (x_slots.shape[0] // STAGES) + term).permute((1, 0))
            acc = hopper.warpgroup_mma(w, block, acc)
        tl.debug_barrier()  # one thread arrives for all four warps
        mbarrier.arrive(emptied.index(slot))
        slot, phase = advance(slot, phase, STAGES)
    return acc, slot, phase


@gluon.jit
def _load(sources, rings, M, pieces, SPLIT: gl.constexpr, STEPS: gl.constexpr, N: gl.constexpr):
    x, codes, scales = sources
    x_ring, code_ring, _, filled, emptied = rings
    BM: gl.constexpr = x.block_type.shape[0]
    BK: gl.constexpr = x.block_type.shape[1]
    STRIPS: gl.constexpr = codes.block_type.shape[0]
    STAGES: gl.constexpr = filled.shape[0]
    TERMS: gl.constexpr = x_ring.shape[0] // STAGES
    GROUPS: gl.constexpr = code_ring.shape[0] // STAGES
    WEIGHT_BYTES: gl.constexpr = codes.block_type.nbytes + scales.block_type.nbytes

    wait_for_previous_kernel(True)
    let_next_kernel_start(True)
    slot, phase = 0, 1  # phase 1 of a fresh barrier counts as past, so the rings start empty
    for work in range(gl.program_id(0), pieces, gl.num_programs(0)):
        tile_m, tile_n, part = locate(work, M, N, BM, GROUPS * STRIPS * 16, SPLIT)
        for step in range(part * STEPS, (part + 1) * STEPS):
            mbarrier.wait(emptied.index(slot), phase)
            done = filled.index(slot)
            mbarrier.expect(done, TERMS * x.block_type.nbytes + GROUPS * WEIGHT_BYTES)
            for group in gl.static_range(GROUPS):
                strip = (tile_n * GROUPS + group) * STRIPS
                load_weights(codes, scales, rings, strip, strip, step, slot, group)
            for term in gl.static_range(TERMS):
                corner = [term * M + tile_m * BM, step * BK]
                tma_load(x, corner, done, x_ring.index(slot * TERMS + term))
            slot, phase = advance(slot, phase, STAGES)


@gluon.jit
def _multiply(
    pointers, rings, M, pieces, SPLIT: gl.constexpr, STEPS: gl.constexpr,
    N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    scales_ptr, bias_ptr, out_ptr = pointers
    x_ring, code_ring, _, filled, _ = rings
    BM: gl.constexpr = x_ring.shape[1]
    ROWS: gl.constexpr = code_ring.shape[1] * 16
    GROUPS: gl.constexpr = code_ring.shape[0] // filled.shape[0]

    wait_for_previous_kernel(True)
    factor = output_factor(scales_ptr, N, K)
    slot, phase = 0, 0
    for work in range(gl.program_id(0), pieces, gl.num_programs(0)):
        acc, slot, phase = multiply_steps(rings, slot, phase, STEPS, GROUP, BM)
        tile_m, tile_n, part = locate(work, M, N, BM, GROUPS * ROWS, SPLIT)
        first_feature = (tile_n * GROUPS + GROUP) * ROWS
        _store(out_ptr, acc * factor, bias_ptr, tile_m * BM, first_feature, part, M, N)


@gluon.jit
def _store(out_ptr, acc, bias_ptr, first_token, first_feature, part, M, N: gl.constexpr):
    ROWS: gl.constexpr = acc.shape[0]
    if bias_ptr is not None:
        features = first_feature + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
        acc += gl.load(bias_ptr + gl.minimum(features, N - 1)).to(gl.float32)[:, None]
    y = acc.to(out_ptr.dtype.element_ty)
    # A warp holds 8 adjacent features of a token. In fp32 they fill a 32-byte sector; 16-bit
    # results are regrouped, so that each thread writes 16 bytes.
    if y.dtype != gl.float32:
        y = gl.convert_layout(y, gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
    features = first_feature + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))[:, None]
    tokens = first_token + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    store_tile(out_ptr, y, None, tokens, features, part, M, N)


@gluon.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def pipeline_kernel(
    x, codes, scales, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: gl.constexpr, K: gl.constexpr, TERMS: gl.constexpr,
    BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, SPLIT: gl.constexpr,
    STAGES: gl.constexpr, PREFETCH: gl.constexpr, AHEAD: gl.constexpr,
    GROUPS: gl.constexpr, REGISTERS: gl.constexpr, LOADER_REGISTERS: gl.constexpr,
):  # fmt: skip
    """`x`, `codes` and `scales` are TMA descriptors; the last two have a strip in each row."""
    STEPS: gl.constexpr = (K + SPLIT * BK - 1) // (SPLIT * BK)
    threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch_weights(
        codes_ptr, scales_ptr, threads, M, N, K, BM, BN, SPLIT, STEPS * BK // 64,
        PREFETCH, AHEAD,
    )  # fmt: skip
    rings = (
        ring(x, STAGES * TERMS), ring(codes, STAGES * GROUPS), ring(scales, STAGES * GROUPS),
        barriers(STAGES, 1), barriers(STAGES, GROUPS),
    )  # fmt: skip
    hopper.fence_async_shared()
    sources, pointers = (x, codes, scales), (scales_ptr, bias_ptr, out_ptr)
    pieces = gl.cdiv(M, BM) * ((N + BN - 1) // BN * SPLIT)
    gl.warp_specialize(
        [
            (_multiply, (pointers, rings, M, pieces, SPLIT, STEPS, N, K, job))
            if job < GROUPS
            else (_load, (sources, rings, M, pieces, SPLIT, STEPS, N))
            for job in (0, 1, 2, 3, 4)[: GROUPS + 1]
        ],
        (4, 4, 4, 1)[4 - GROUPS :],
        (REGISTERS, REGISTERS, REGISTERS, LOADER_REGISTERS)[4 - GROUPS :],
    )
