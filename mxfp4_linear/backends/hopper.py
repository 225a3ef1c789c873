"""NVIDIA Hopper: weights are decoded to bf16 in registers, on their way to the tensor cores."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.base import Backend, Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.hopper_decode import decode_kernel
from mxfp4_linear.kernels.hopper_gemm import wgmma_kernel
from mxfp4_linear.kernels.hopper_pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper_weights import read_hopper_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning import hopper_tiles as tiles
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import hopper as hopper_layout


class HopperBackend(Backend):
    layout = hopper_layout

    def refusal(self, q: MXFP4Tensor) -> str | None:
        if hopper_layout.decodes_exactly(q):
            return None
        return "its scales span more than 2^128, which Hopper's decoder cannot hold exactly"

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        out = codes.new_empty(n, k, dtype=torch.float32)
        steps.dequantizer(read_hopper_tile, n, k)(codes, scales, out)
        return out

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        return steps.staging_to_bf16(problem, self.feed(problem, plan).gemm, pdl=True)

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        make = _pipelined_gemm if plan.path == tiles.PIPELINE else _tiled_gemm
        gemm = steps.summing_splits(problem, plan, make(problem, plan), pdl=True)
        return steps.bf16_feed(problem, gemm, pdl=True)


def _constants(problem: Problem, plan: Plan) -> dict[str, Any]:
    ahead, prefetch = tiles.prefetch(problem, plan)
    return {
        "N": problem.n, "K": problem.k, "TERMS": bf16_terms(problem),
        "BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k,
        "STAGES": plan.stages, "PREFETCH": prefetch, "AHEAD": ahead, "launch_pdl": True,
    }  # fmt: skip


def _tiled_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, width, terms = problem.m, staged_width(problem), bf16_terms(problem)
    constants = _constants(problem, plan)
    constants |= {"WIDTH": width, "num_warps": plan.warps, "num_stages": plan.stages}
    grid = (tiles.programs(problem, plan),)
    if plan.path == tiles.DECODE:
        kernel = Kernel(decode_kernel, grid, **constants)
    else:
        kernel = Kernel(wgmma_kernel, grid, TMA=tiles.uses_tma(plan), **constants)
    if not tiles.uses_tma(plan):
        return lambda *operands: kernel(*operands, m)
    geometry = [terms * m, width], [width, 1], [plan.block_m, plan.block_k]
    return lambda x, *operands: kernel(TensorDescriptor(x, *geometry), *operands, m)


def _pipelined_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, width, groups = problem.m, staged_width(problem), plan.warps // 4
    at_launch, multiplying = tiles.pipeline_registers(plan)
    kernel = Kernel(
        pipeline_kernel,
        (min(tiles.programs(problem, plan), _multiprocessors() * tiles.resident(problem, plan)),),
        GROUPS=groups, REGISTERS=multiplying, LOADER_REGISTERS=tiles.LOADER_REGISTERS,
        EARLY=tiles.EARLY, num_warps=4, maxnreg=at_launch, **_constants(problem, plan),
    )  # fmt: skip
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    x_block = [plan.block_m, plan.block_k]
    x_geometry = (
        [bf16_terms(problem) * m, width], [width, 1], x_block,
        gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2),
    )  # fmt: skip
    code_geometry, scale_geometry = (
        (
            [strips, k_tiles * words], [k_tiles * words, 1],
            [plan.block_n // groups // 16, plan.block_k // 64 * words],
            gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2),
        )
        for words in (128, 8)
    )  # fmt: skip

    def gemm(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        kernel(
            GluonDescriptor(x, *x_geometry), GluonDescriptor(codes, *code_geometry),
            GluonDescriptor(scales, *scale_geometry), codes, scales, bias, out, m,
        )  # fmt: skip

    return gemm


def _multiprocessors() -> int:
    driver = triton.runtime.driver.active
    return _properties(driver.utils, driver.get_current_device())["multiprocessor_count"]


@functools.cache
def _properties(utils: Any, device: int) -> dict[str, int]:
    return dict(utils.get_device_properties(device))


BACKEND = HopperBackend()
