"""The launches of one call: quantize or stage the activations, multiply, and sum the splits."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor

from mxfp4_linear.backends import experts, steps
from mxfp4_linear.backends.amd import activations, asm, generic
from mxfp4_linear.backends.base import Feed, Runner
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM, Chip
from mxfp4_linear.planning.amd.gemms import is_generic
from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.problem import ceil_div


def runner(problem: Problem, plan: Plan, chip: Chip) -> Runner:
    prepare, gemm = activations.preparer(problem, plan, chip), _gemm(problem, plan, chip)
    return lambda x, w, out: gemm(prepare(x, w.transform), w.codes, w.scales, w.bias, out)


def feed(problem: Problem, plan: Plan, chip: Chip) -> Feed:
    """The GEMM of `plan` on activations made beforehand, whether or not the plan is fused."""
    plan = replace(plan, fused=False)
    return activations.feed(problem, plan, chip, _gemm(problem, plan, chip))


def projector(projection: Projection, path: str, tile: Plan, chip: Chip) -> experts.Project:
    """One of the experts' two GEMMs, after whatever prepares its activations."""
    dense, prepare = projection.dense, activations.preparer(projection.dense, tile, chip)
    kernel = _kernels(tile, chip).for_experts(projection, path, tile)

    def project(x: Tensor, weight: PackedWeight, out: Tensor, *schedule: Tensor | None) -> None:
        kernel(*prepare(x, weight.transform), *experts.operands(weight, out), *schedule, dense.m)

    return project


def _gemm(problem: Problem, plan: Plan, chip: Chip) -> steps.Gemm:
    if plan.path == ASM:
        return asm.gemm(problem, plan)
    grid = ceil_div(problem.n, plan.block_n), ceil_div(problem.m, plan.block_m), plan.split_k
    kernel = _kernels(plan, chip).dense(problem, plan, grid)

    def gemm(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        kernel(*x, codes, scales, bias, out, problem.m)

    return steps.summing_splits(problem, plan, gemm)


def _kernels(plan: Plan, chip: Chip) -> ModuleType:
    if is_generic(plan, chip):
        return generic
    # Here, so that a Triton whose Gluon has changed fails a check and not the import.
    from mxfp4_linear.backends.amd import gluon

    return gluon
