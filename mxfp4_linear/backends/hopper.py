"""NVIDIA Hopper: weights are decoded to bf16 in registers, on their way to the tensor cores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.backends import experts, hopper_experts, steps
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Feed, Runner
from mxfp4_linear.backends.launch import Kernel, multiprocessors
from mxfp4_linear.backends.tma import TiledKernel, Tiling
from mxfp4_linear.kernels.hopper.decode import decode_kernel
from mxfp4_linear.kernels.hopper.pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper.stream import stream_kernel
from mxfp4_linear.kernels.hopper.weights import read_hopper_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.problem import power_of_two
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import hopper as hopper_layout


class HopperBackend(Backend):
    def refusal(self, q: MXFP4Tensor) -> str | None:
        if hopper_layout.decodes_exactly(q):
            return None
        return "its scales span more than 2^128, which Hopper's decoder cannot hold exactly"

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        out = codes.new_empty(n, k, dtype=torch.float32)
        steps.dequantizer(read_hopper_tile, n, k)(codes, scales, out)
        return out

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        gemm = self.feed(problem, plan).gemm
        return steps.staging_to_bf16(problem, gemm, pdl=True, many_tokens=plan.block_m >= 128)

    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        return experts.runner(problem, plan, hopper_experts.projector, pdl=True)

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        gemm = steps.summing_splits(problem, plan, _GEMMS[plan.path](problem, plan), pdl=True)
        return steps.bf16_feed(problem, gemm, pdl=True)


def _constants(problem: Problem, plan: Plan) -> dict[str, Any]:
    ahead, prefetch = tiles.prefetch(problem, plan)
    return {
        "N": problem.n, "K": problem.k, "TERMS": bf16_terms(problem),
        "BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k,
        "PREFETCH": prefetch, "AHEAD": ahead, "launch_pdl": True,
    }  # fmt: skip


def _decode_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    return Kernel(
        decode_kernel, (tiles.programs(problem, plan),),
        M=problem.m, WIDTH=staged_width(problem), num_warps=plan.warps, **_constants(problem, plan),
    )  # fmt: skip


def _streaming_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, share_strips, step_tiles = problem.m, plan.block_n // 16, tiles.step_width(plan) // 64
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    x_block, x_strides = (step_tiles, plan.block_m, 64), (64, staged_width(problem), 1)
    tilings = (
        Tiling(torch.bfloat16, (k_tiles, m, 64), x_block, swizzle_bytes=128, strides=x_strides),
        Tiling(torch.int32, (strips, k_tiles, 128), (1, step_tiles, 128)),
        Tiling(torch.int32, (strips, k_tiles * 8), (power_of_two(share_strips), step_tiles * 8)),
    )
    return _ring_gemm(
        problem, plan, stream_kernel, tilings,
        N=problem.n, K=problem.k, STRIPS=share_strips, SHARES=tiles.shares(problem, plan),
        SPLIT=plan.split_k, PREFETCH=tiles.stream_prefetch(problem, plan), launch_pdl=True,
    )  # fmt: skip


def _pipelined_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, groups = problem.m, plan.warps // 4
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    group_strips, step_tiles = plan.block_n // groups // 16, plan.block_k // 64
    x_shape = bf16_terms(problem) * m, staged_width(problem)
    tilings = [Tiling(torch.bfloat16, x_shape, (plan.block_m, plan.block_k), swizzle_bytes=128)]
    tilings += [
        Tiling(torch.int32, (strips, k_tiles * words), (group_strips, step_tiles * words))
        for words in (128, 8)  # a tile's codes, and its scales
    ]
    constants = _constants(problem, plan)
    return _ring_gemm(problem, plan, pipeline_kernel, tilings, GROUPS=groups, **constants)


def _ring_gemm(
    problem: Problem, plan: Plan, function: Any, tilings: Sequence[Tiling], **constants: Any
) -> steps.Gemm:
    """A kernel whose programs stay resident, and are fed x, codes and scales by a loading warp."""
    m, (at_launch, multiplying) = problem.m, tiles.ring_registers(plan)
    room = multiprocessors() * tiles.resident(problem, plan)
    kernel = TiledKernel(
        function, (min(tiles.programs(problem, plan), room),), tilings,
        STAGES=plan.stages, REGISTERS=multiplying, LOADER_REGISTERS=tiles.LOADER_REGISTERS,
        num_warps=4, maxnreg=at_launch, **constants,
    )  # fmt: skip
    return lambda x, codes, scales, bias, y: kernel(x, codes, scales, codes, scales, bias, y, m)


_GEMMS = {
    tiles.DECODE: _decode_gemm,
    tiles.STREAM: _streaming_gemm,
    tiles.PIPELINE: _pipelined_gemm,
}
BACKEND = HopperBackend()
