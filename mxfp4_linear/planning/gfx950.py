"""The plans that an MI355X can run."""

from collections.abc import Iterator

from mxfp4_linear.planning.amd import asm, tiles
from mxfp4_linear.planning.amd import cost as model
from mxfp4_linear.planning.amd.chips import ASM, DECODE, MI355X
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
    return model.cost(problem, plan, MI355X)


def refine(problem: Problem, plan: Plan) -> Plan:
    """ASM tiles are compiled already, so they follow M itself instead of its bucket."""
    if plan.path != ASM:
        return plan
    allowed = (tile for tile in asm.PLANS if asm.allows(problem, tile))
    return min(allowed, key=lambda tile: asm.gemm_time(problem, tile))
