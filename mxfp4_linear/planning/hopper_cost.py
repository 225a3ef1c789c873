"""The time of a plan on an H100."""

from mxfp4_linear.planning import hopper_tiles as tiles
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms


def cost(problem: Problem, plan: Plan) -> float:
    m, n, k = problem.m, problem.n, problem.k
    per_sm = ceil_div(tiles.programs(problem, plan), tiles.MULTIPROCESSORS)
    together = min(per_sm, tiles.resident(problem, plan))
    steps, width = tiles.steps(problem, plan), tiles.step_width(plan)
    tokens = plan.block_m * bf16_terms(problem)
    decode = plan.block_n * width / 75e3
    multiply = plan.block_n * width * max(tokens, 8) / (3e6 if plan.path == tiles.DECODE else 3.2e6)
    traffic = width * (2 * tokens + 0.53 * plan.block_n) / 50e3
    alone = (decode + multiply) * 1.3 + 0.06
    busy = max(
        decode,
        multiply,
        traffic,
        alone / (together * plan.warps / 4),
        0.5 / together / max(plan.stages - 1, 1),
    )
    time = max(per_sm * steps * busy, n * k * 0.53 / 2.9e6) + 0.15 * per_sm * steps * busy
    time += 1.2 + per_sm * (0.3 / together + plan.block_m * plan.block_n / 2e4)
    return time + (1 + plan.split_k * m * n * 8 / 3e6 if plan.split_k > 1 else 0)
