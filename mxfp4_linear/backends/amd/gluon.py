"""Launching gfx950's Gluon GEMMs, dense or for experts."""

from typing import Any

from mxfp4_linear.backends import experts
from mxfp4_linear.backends.amd.activations import row_bytes
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.decode import decode_kernel
from mxfp4_linear.kernels.amd.experts import grouped_kernel, pair_kernel, token_kernel
from mxfp4_linear.kernels.amd.intrinsics import LIBRARY
from mxfp4_linear.kernels.amd.operands import Form, Tile
from mxfp4_linear.kernels.amd.prefill import prefill_kernel
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import DECODE, MI355X
from mxfp4_linear.planning.experts.amd import slots_in_program
from mxfp4_linear.planning.experts_problem import GROUPED, Projection
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import bf16_terms
from weight_tools.layouts import aiter


def dense(problem: Problem, plan: Plan, grid: tuple[int, ...]) -> Kernel:
    function = decode_kernel if plan.path == DECODE else prefill_kernel
    return Kernel(function, grid, SPLIT=plan.split_k, **_options(problem, plan))


def for_experts(projection: Projection, path: str, tile: Plan) -> Kernel:
    problem, options = projection.dense, _options(projection.dense, tile)
    options["STRIDES"] = experts.strides(aiter.shuffle, problem.n, problem.k)
    ending = {"F": projection.features, "NONLINEARITY": projection.nonlinearity}
    tiles_n = ceil_div(problem.n, tile.block_n)
    if path == GROUPED:
        options |= {"PAIRS_PER_ROW": projection.pairs_per_row, "DECODE": tile.path == DECODE}
        grid = (projection.most_tiles(tile.block_m) * tiles_n,)
        return Kernel(grouped_kernel, grid, **ending, **options)
    options["ROUTING"] = projection.routing
    if projection.is_first:
        return Kernel(pair_kernel, (projection.pairs * tiles_n,), **ending, **options)
    slots = slots_in_program(projection, tile)
    return Kernel(token_kernel, (projection.tokens * tiles_n,), SLOTS=slots, **options)


def _options(problem: Problem, plan: Plan) -> dict[str, Any]:
    operand, terms = MI355X.multiplies(problem, plan), bf16_terms(problem)
    return {
        "N": problem.n,
        "K": problem.k,
        "TILE": Tile(plan.block_m, plan.block_n, plan.block_k, plan.stages),
        "FORM": Form(operand, row_bytes(problem, plan, MI355X), terms),
        "num_warps": plan.warps,
        # Left alone, the compiler gives these over half of a SIMD's registers.
        "waves_per_eu": 2 if operand == "bf16" or plan.path != DECODE else 0,
        "extern_libs": LIBRARY,
    }
