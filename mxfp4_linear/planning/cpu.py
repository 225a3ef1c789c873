"""Plans for the CPU. The native kernel picks its own tile, as no choice changes its result."""

from mxfp4_linear.planning.problem import Plan, Problem

NATIVE, TORCH = "native", "torch"

# Microseconds per million weights on one AVX-512 core: to read them, and for each token.
_COSTS = {NATIVE: (15.0, 5.0), TORCH: (3000.0, 30.0)}


def candidates(problem: Problem) -> list[Plan]:
    return [Plan(path) for path in _COSTS]


def every_tile() -> list[Plan]:
    return []


def allows(problem: Problem, plan: Plan) -> bool:
    return plan.path in _COSTS and plan.path not in problem.unavailable


def cost(problem: Problem, plan: Plan) -> float:
    reading, per_token = _COSTS[plan.path]
    return problem.n * problem.k / 1e6 * (reading + per_token * problem.m)
