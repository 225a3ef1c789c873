"""The modelled time of a plan on an H100. `benchmarks/fit_hopper_model.py` fits the constants."""

import math
from typing import NamedTuple

from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms


class Rates(NamedTuple):
    """One kernel's constants, in microseconds: for each million of a thing, or for each time."""

    launch: float
    decode: float  # weights
    multiply: float  # multiply-adds
    least_tokens: float  # a narrower tile multiplies no faster
    overlap_loss: float  # the share of decoding that multiplying does not hide
    step: float  # a warpgroup's own work in a step, besides those two
    step_latency: float  # what it waits for in a step, while others can work
    load_latency: float
    cache_bytes: float
    memory_bytes: float
    run_bytes: float  # the shorter the runs of contiguous weights, the slower memory is
    program: float
    outputs: float
    crowded: float  # lost when the next kernel has no room to start beside this one
    split: float
    partials: float
    step_sharpness: float  # how nearly the slowest resource alone sets a step's time
    sharpness: float  # the same for memory against the multiprocessors


RATES = {
    tiles.DECODE: Rates(
        launch=0.875, decode=4.29, multiply=0.219, least_tokens=32, overlap_loss=0.0872,
        step=0.000625, step_latency=0.117, load_latency=0.143, cache_bytes=3.41, memory_bytes=0.299,
        run_bytes=100, program=0.0511, outputs=29.3, crowded=0.382, split=0.973, partials=2.93,
        step_sharpness=1, sharpness=3.79,
    ),
    tiles.STREAM: Rates(
        launch=2.13, decode=6.85, multiply=0.316, least_tokens=12.8, overlap_loss=0.837,
        step=0.000217, step_latency=0.00141, load_latency=0.369, cache_bytes=4.73,
        memory_bytes=0.299, run_bytes=1.83, program=0.000747, outputs=1.35, crowded=0.381,
        split=0.675, partials=2.22, step_sharpness=1.63, sharpness=3.87,
    ),
    tiles.PIPELINE: Rates(
        launch=1.32, decode=4.13, multiply=0.202, least_tokens=38.9, overlap_loss=2.17,
        step=0.00279, step_latency=0.145, load_latency=0.203, cache_bytes=4.2, memory_bytes=0.327,
        run_bytes=9.37, program=0.0304, outputs=44.2, crowded=0.313, split=1.13, partials=1.56,
        step_sharpness=2.17, sharpness=3.31,
    ),
}  # fmt: skip
# The stream kernel is slow to start after a short kernel, which times taken back to back do not
# show. Inside a model, smaller weights lose more by that than they gain.
_LEAST_STREAMED_BYTES = 40 << 20


def cost(problem: Problem, plan: Plan) -> float:
    is_small = problem.n * problem.k * tiles.BYTES_PER_WEIGHT < _LEAST_STREAMED_BYTES
    if plan.path == tiles.STREAM and is_small:
        return math.inf
    return modelled(problem, plan, RATES[plan.path])


def modelled(problem: Problem, plan: Plan, rates: Rates) -> float:
    programs, room = tiles.programs(problem, plan), tiles.resident(problem, plan)
    per_processor = ceil_div(programs, tiles.MULTIPROCESSORS)
    together = min(per_processor, room)
    rounds, rest = divmod(per_processor, together)
    a_step = rounds * _step(problem, plan, rates, together)
    a_step += _step(problem, plan, rates, rest) if rest else 0
    outputs = plan.block_n * min(plan.block_m, problem.m) / 1e6
    computing = tiles.steps(problem, plan) * a_step
    computing += per_processor * (rates.program + rates.outputs * outputs)

    weight_bytes = problem.n * problem.k * tiles.BYTES_PER_WEIGHT
    slowdown = 1 + rates.run_bytes / (8 * tiles.step_width(plan))
    is_crowded = 2 * programs > room * tiles.MULTIPROCESSORS
    ahead = 0 if is_crowded and plan.split_k == 1 else tiles.PREFETCH_BYTES
    reading = max(weight_bytes - ahead, 0) / 1e6 * rates.memory_bytes * slowdown
    time = rates.launch + soft_max(rates.sharpness, computing, reading)
    if is_crowded:
        time += rates.crowded
    if plan.split_k > 1:
        time += rates.split + rates.partials * plan.split_k * problem.m * problem.n / 1e6
    return time


def _step(problem: Problem, plan: Plan, rates: Rates, programs: int) -> float:
    """One step of `programs` that share a multiprocessor."""
    width, tokens = tiles.step_width(plan), plan.block_m * bf16_terms(problem)
    weights = plan.block_n * width / 1e6
    groups = plan.warps / 4
    decoding = weights * rates.decode + groups * rates.step
    multiplying = weights * max(tokens, rates.least_tokens) * rates.multiply
    traffic = width * (2 * tokens + tiles.BYTES_PER_WEIGHT * plan.block_n) / 1e6
    return soft_max(
        rates.step_sharpness,
        programs * decoding,
        programs * (multiplying + rates.overlap_loss * decoding),
        programs * traffic * rates.cache_bytes,
        (decoding + multiplying) / groups + rates.step_latency,
        rates.load_latency / max(plan.stages - 1, 1),
    )


def soft_max(sharpness: float, *times: float) -> float:
    longest = max(times)
    return longest * float(sum((time / longest) ** sharpness for time in times) ** (1 / sharpness))
