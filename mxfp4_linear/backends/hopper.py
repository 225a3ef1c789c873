"""NVIDIA Hopper: weights are decoded to bf16 in registers, on their way to the tensor cores."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.base import Backend, Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.hopper.decode import decode_kernel
from mxfp4_linear.kernels.hopper.pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper.weights import read_hopper_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.hopper import tiles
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

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        make = _pipelined_gemm if plan.path == tiles.PIPELINE else _decode_gemm
        gemm = steps.summing_splits(problem, plan, make(problem, plan), pdl=True)
        return steps.bf16_feed(problem, gemm, pdl=True)


def _constants(problem: Problem, plan: Plan) -> dict[str, Any]:
    ahead, prefetch = tiles.prefetch(problem, plan)
    return {
        "N": problem.n, "K": problem.k, "TERMS": bf16_terms(problem),
        "BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k,
        "PREFETCH": prefetch, "AHEAD": ahead, "launch_pdl": True,
    }  # fmt: skip


def _decode_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m = problem.m
    kernel = Kernel(
        decode_kernel, (tiles.programs(problem, plan),),
        WIDTH=staged_width(problem), num_warps=plan.warps, **_constants(problem, plan),
    )  # fmt: skip
    return lambda *operands: kernel(*operands, m)


def _pipelined_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, width, groups = problem.m, staged_width(problem), plan.warps // 4
    at_launch, multiplying = tiles.pipeline_registers(plan)
    kernel = Kernel(
        pipeline_kernel,
        (min(tiles.programs(problem, plan), _multiprocessors() * tiles.resident(problem, plan)),),
        GROUPS=groups, REGISTERS=multiplying, LOADER_REGISTERS=tiles.LOADER_REGISTERS,
        STAGES=plan.stages, num_warps=4, maxnreg=at_launch, **_constants(problem, plan),
    )  # fmt: skip
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    group_strips, step_tiles = plan.block_n // groups // 16, plan.block_k // 64
    describe_x = _describer([bf16_terms(problem) * m, width], [plan.block_m, plan.block_k], 16, 128)
    describe_codes, describe_scales = (
        _describer([strips, k_tiles * words], [group_strips, step_tiles * words], 32, 0)
        for words in (128, 8)
    )

    def gemm(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        described = describe_x(x), describe_codes(codes), describe_scales(scales)
        kernel(*described, codes, scales, bias, out, m)

    return gemm


def _describer(
    shape: list[int], block: list[int], element_bits: int, swizzle_bytes: int
) -> Callable[[Tensor], Any]:
    """Makes TMA descriptors of row-major tensors. Only the first pays for Triton's checks."""
    layout = gl.NVMMASharedLayout(swizzle_bytes, element_bits, rank=2)
    checked: dict[str, Any] = {}

    def describe(tensor: Tensor) -> Any:
        if not checked:
            first = TensorDescriptor(tensor, shape, [shape[1], 1], block, layout)
            checked.update(vars(first), base=None)
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(checked, base=tensor)
        return descriptor

    return describe


def _multiprocessors() -> int:
    driver = triton.runtime.driver.active
    return _properties(driver.utils, driver.get_current_device())["multiprocessor_count"]


@functools.cache
def _properties(utils: Any, device: int) -> dict[str, int]:
    return dict(utils.get_device_properties(device))


BACKEND = HopperBackend()
