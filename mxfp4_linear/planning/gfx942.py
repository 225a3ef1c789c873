"""The plans that an MI300X can run: its matrix cores take bf16, whatever the activations."""

from collections.abc import Iterator

from mxfp4_linear.planning.amd import gemms
from mxfp4_linear.planning.amd.chips import MI300X
from mxfp4_linear.planning.problem import Plan, Problem


def candidates(problem: Problem) -> Iterator[Plan]:
    return gemms.candidates(problem, MI300X)


def every_tile() -> tuple[Plan, ...]:
    return gemms.tiles(MI300X)


def allows(problem: Problem, plan: Plan) -> bool:
    return gemms.allows(problem, plan, MI300X)


def cost(problem: Problem, plan: Plan) -> float:
    return gemms.time(problem, plan, MI300X)
