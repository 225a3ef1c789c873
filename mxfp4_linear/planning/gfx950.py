"""The plans that an MI355X can run."""

import functools
from collections.abc import Iterator

from mxfp4_linear.planning.amd import asm, tiles
from mxfp4_linear.planning.amd import cost as model
from mxfp4_linear.planning.amd.chips import ASM, DECODE, MI355X, PREFILL
from mxfp4_linear.planning.problem import Plan, Problem

_ASM_FROM_ROWS = 17  # its lowest tile has 32 rows, and it cannot split K exactly


def candidates(problem: Problem) -> Iterator[Plan]:
    yield from tiles.candidates(problem, MI355X)
    if problem.m >= _ASM_FROM_ROWS or DECODE in problem.unavailable:
        yield from asm.PLANS


def allows(problem: Problem, plan: Plan) -> bool:
    if plan.path in problem.unavailable:
        return False
    return asm.allows(problem, plan) if plan.path == ASM else tiles.allows(problem, plan, MI355X)


def cost(problem: Problem, plan: Plan) -> float:
    modelled = model.cost(problem, plan, MI355X)
    if plan.path == PREFILL and (rival := _best_asm(problem)):
        # Only the ASM's time rests on measurements, so ours may come second at best.
        return max(modelled, 1.01 * model.cost(problem, rival, MI355X))
    return modelled


def refine(problem: Problem, plan: Plan) -> Plan:
    """ASM tiles are compiled already, so they follow M itself instead of its bucket."""
    return (plan.path == ASM and _best_asm(problem)) or plan


@functools.lru_cache(maxsize=64)
def _best_asm(problem: Problem) -> Plan | None:
    allowed = (tile for tile in asm.PLANS if allows(problem, tile))
    return min(allowed, key=lambda tile: asm.gemm_time(problem, tile), default=None)
