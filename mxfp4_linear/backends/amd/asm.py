"""Calling aiter's ASM GEMM. aiter is imported only here, and only once a layer needs it."""

import importlib
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.finish import finish_kernel
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.asm import needs_finishing
from mxfp4_linear.planning.amd.chips import padded_n
from mxfp4_linear.planning.problem import ceil_div

_FINISH_ROWS, _FINISH_COLUMNS = 8, 512


def kernel_name(plan: Plan) -> str:
    """The C++ symbol by which aiter lists a tile."""
    name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{plan.block_m}x{plan.block_n}"
    return f"_ZN5aiter{len(name)}{name}E"


def gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    """Its activations are (codes, scales)."""
    gemm_a4w4_asm, name = importlib.import_module("aiter").gemm_a4w4_asm, kernel_name(plan)
    m, n, width = problem.m, problem.n, padded_n(problem)
    grid = ceil_div(n, _FINISH_COLUMNS), ceil_div(m, _FINISH_ROWS)
    finish = Kernel(finish_kernel, grid, N=n, BM=_FINISH_ROWS, BN=_FINISH_COLUMNS)
    is_unfinished = needs_finishing(problem)
    fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu  # older releases refuse uint8

    def run(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        product = out.view(m, n) if width == n else out.new_empty(m, width)
        # Its split-K would sum with bf16 atomics, in an order that changes from run to run.
        gemm_a4w4_asm(
            x[0].view(fp4),
            codes.view(fp4),
            x[1].view(e8m0),
            scales.view(e8m0),
            product,
            name,
            bpreshuffle=True,
            log2_k_split=0,
        )
        if is_unfinished:
            finish(product, bias, out, m)

    return run
