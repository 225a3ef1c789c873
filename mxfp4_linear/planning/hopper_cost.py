"""The modelled time of a plan on an H100. `benchmarks/fit_hopper_model.py` fits the constants."""

from typing import NamedTuple

from mxfp4_linear.planning import hopper_tiles as tiles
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
        launch=0.83, decode=5.54, multiply=0.242, least_tokens=20.6, overlap_loss=0.132,
        step=0.00168, step_latency=0.108, load_latency=0.13, cache_bytes=3.93, memory_bytes=0.299,
        run_bytes=46.7, program=0.0787, outputs=39.4, crowded=0.47, split=0.98, partials=2.17,
        step_sharpness=1, sharpness=2.95,
    ),
    tiles.PIPELINE: Rates(
        launch=1.36, decode=4.16, multiply=0.189, least_tokens=35.6, overlap_loss=2.02,
        step=0.00153, step_latency=0.124, load_latency=0.131, cache_bytes=1.59, memory_bytes=0.299,
        run_bytes=18.6, program=0.0867, outputs=37.1, crowded=0.462, split=1.02, partials=1.52,
        step_sharpness=1.69, sharpness=2.5,
    ),
}  # fmt: skip


def cost(problem: Problem, plan: Plan) -> float:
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
    reading = max(weight_bytes - tiles.PREFETCH_BYTES, 0) / 1e6 * rates.memory_bytes * slowdown
    time = rates.launch + _soft_max(rates.sharpness, computing, reading)
    if 2 * programs > room * tiles.MULTIPROCESSORS:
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
    return _soft_max(
        rates.step_sharpness,
        programs * decoding,
        programs * (multiplying + rates.overlap_loss * decoding),
        programs * traffic * rates.cache_bytes,
        (decoding + multiplying) / groups + rates.step_latency,
        rates.load_latency / max(plan.stages - 1, 1),
    )


def _soft_max(sharpness: float, *times: float) -> float:
    longest = max(times)
    return longest * float(sum((time / longest) ** sharpness for time in times) ** (1 / sharpness))
