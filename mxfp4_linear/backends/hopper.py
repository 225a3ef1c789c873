"""NVIDIA Hopper: weights are decoded to bf16 in registers, or once for cuBLAS at large M."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.base import Backend, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.hopper_gemm import mma_kernel, wgmma_kernel
from mxfp4_linear.kernels.hopper_weights import read_hopper_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning import hopper_tiles as tiles
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import hopper as hopper_layout

# The most weights that the cuBLAS path holds in bf16 at a time.
_DECODED_ELEMENTS = 2**27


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
        if plan.path == tiles.CUBLAS:
            gemm = _decode_then_cublas(problem)
        else:
            gemm = steps.summing_splits(problem, plan, _fused_gemm(problem, plan), pdl=True)
        return steps.staging_to_bf16(problem, gemm, pdl=True)


def _fused_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    m, width, terms = problem.m, staged_width(problem), bf16_terms(problem)
    ahead, prefetch = tiles.prefetch(problem, plan)
    constants: dict[str, Any] = {
        "N": problem.n, "K": problem.k, "WIDTH": width, "TERMS": terms,
        "BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k,
        "STAGES": plan.stages, "PREFETCH": prefetch, "AHEAD": ahead,
        "num_warps": plan.warps, "num_stages": plan.stages, "launch_pdl": True,
    }  # fmt: skip
    grid = (tiles.programs(problem, plan),)
    if plan.path == tiles.MMA:
        kernel = Kernel(mma_kernel, grid, **constants)
    else:
        kernel = Kernel(wgmma_kernel, grid, TMA=tiles.uses_tma(plan), **constants)
    if not tiles.uses_tma(plan):
        return lambda *operands: kernel(*operands, m)
    geometry = [terms * m, width], [width, 1], [plan.block_m, plan.block_k]
    return lambda x, *operands: kernel(TensorDescriptor(x, *geometry), *operands, m)


def _decode_then_cublas(problem: Problem) -> steps.Gemm:
    n, k = problem.n, problem.k
    rows = min(n, max(_DECODED_ELEMENTS // k // 128, 1) * 128)
    pieces = [
        (slice(first, first + rows), steps.dequantizer(read_hopper_tile, n, k, first, rows))
        for first in range(0, n, rows)
    ]

    def gemm(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        buffer = x.new_empty(rows, k)
        for features, decode in pieces:
            decode(codes, scales, buffer)
            y = out[:, features]
            w = buffer[: y.shape[1]].T
            with _fp32_sums():
                if bias is None:
                    torch.mm(x, w, out=y)
                else:
                    torch.addmm(bias[features], x, w, out=y)

    return gemm


@contextmanager
def _fp32_sums() -> Iterator[None]:
    """By default torch lets cuBLAS round the partial sums of a split K to bf16."""
    settings = torch.backends.cuda.matmul
    if not settings.allow_bf16_reduced_precision_reduction:
        yield
        return
    settings.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_bf16_reduced_precision_reduction = True


BACKEND = HopperBackend()
