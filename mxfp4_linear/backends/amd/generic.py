"""Launching the GEMM in plain Triton, dense or for experts."""

from collections.abc import Callable
from typing import Any

from mxfp4_linear.backends import experts
from mxfp4_linear.backends.amd.compiler import triton_options
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.generic import EXPERT_KERNELS, Form, generic_kernel
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.generic import streams
from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.layouts import aiter


def dense(problem: Problem, plan: Plan, grid: tuple[int, ...]) -> Callable[..., None]:
    sizes = {"BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k}
    options = {"num_warps": plan.warps, "num_stages": plan.stages, **_options(problem, plan)}
    kernel = Kernel(generic_kernel, grid, N=problem.n, K=problem.k, **sizes, **options)
    return lambda x, no_scales, *operands: kernel(x, *operands)


def for_experts(projection: Projection, path: str, tile: Plan) -> Callable[..., None]:
    options = _options(projection.dense, tile)
    kernel = experts.gemm_kernel(EXPERT_KERNELS, aiter, projection, path, tile, **options)
    return lambda x, no_scales, *operands: kernel(x, *operands)


def _options(problem: Problem, plan: Plan) -> dict[str, Any]:
    form = Form(staged_width(problem), bf16_terms(problem), streams(plan))
    return {"FORM": form, **triton_options()}
