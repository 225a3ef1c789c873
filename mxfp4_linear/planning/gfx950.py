"""The plans that an MI355X can run."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from mxfp4_linear.planning.amd import asm, gemms
from mxfp4_linear.planning.amd.chips import ASM, DECODE, MI355X
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div

REFINED_ROWS = 32  # every ASM tile has a multiple of so many rows
_ASM_FROM_ROWS = 17  # it cannot split K exactly


def candidates(problem: Problem) -> Iterator[Plan]:
    yield from gemms.candidates(problem, MI355X)
    if problem.m >= _ASM_FROM_ROWS or DECODE in problem.unavailable:
        yield from asm.PLANS


def every_tile() -> tuple[Plan, ...]:
    return *gemms.tiles(MI355X), *asm.PLANS


def allows(problem: Problem, plan: Plan) -> bool:
    return asm.allows(problem, plan) if plan.path == ASM else gemms.allows(problem, plan, MI355X)


def cost(problem: Problem, plan: Plan) -> float:
    if plan.path == ASM:
        return asm.time(problem, plan)
    modelled = gemms.time(problem, plan, MI355X)
    is_like_asm = plan.path != DECODE and plan.split_k == 1 and problem.m >= _ASM_FROM_ROWS
    if is_like_asm and (rival := _best_asm(problem)):
        # Only the ASM's time rests on measurements, so ours may come second at best.
        return max(modelled, 1.01 * asm.time(problem, rival))
    return modelled


def refine(problem: Problem, plan: Plan) -> Plan:
    """ASM tiles are compiled already, so they follow M more closely than its bucket does."""
    rows = ceil_div(problem.m, REFINED_ROWS) * REFINED_ROWS
    return (plan.path == ASM and _best_asm(replace(problem, m=rows))) or plan


@functools.lru_cache(maxsize=64)
def _best_asm(problem: Problem) -> Plan | None:
    allowed = (tile for tile in asm.PLANS if asm.allows(problem, tile))
    return min(allowed, key=lambda tile: asm.gemm_time(problem, tile), default=None)
