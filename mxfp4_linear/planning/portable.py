"""Plans for GPUs that have no backend of their own. Nothing here was tuned."""

import itertools

from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

PATH = "triton_portable"
_TYPICAL_PROCESSORS = 108
_SHARED_BYTES = 64 * 1024  # the least among the GPUs that this serves
_PLANS = tuple(
    Plan(PATH, block_m, 64, block_k, split_k, warps=4, stages=2)
    for (block_m, block_k), split_k in itertools.product(
        ((16, 128), (32, 128), (64, 64), (128, 64)), (1, 2, 4, 8)
    )
)


def candidates(problem: Problem) -> tuple[Plan, ...]:
    return _PLANS


def every_tile() -> list[Plan]:
    return [plan for plan in _PLANS if plan.split_k == 1]


def allows(problem: Problem, plan: Plan) -> bool:
    if plan not in _PLANS:
        return False
    if problem.batch_invariant:
        return plan == _PLANS[0]
    shared = 2 * plan.block_k * (bf16_terms(problem) * plan.block_m + plan.block_n)
    is_worth_splitting = problem.m * problem.n <= 2**22 and problem.k >= 256 * plan.split_k
    return shared < _SHARED_BYTES and (plan.split_k == 1 or is_worth_splitting)


def cost(problem: Problem, plan: Plan) -> float:
    tiles = ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n)
    waves = ceil_div(tiles * plan.split_k, 2 * _TYPICAL_PROCESSORS)
    per_column = 0.01 + 0.0001 * plan.block_m * bf16_terms(problem)
    return waves * problem.k / plan.split_k * per_column + (3 if plan.split_k > 1 else 0)
