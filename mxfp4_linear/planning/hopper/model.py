"""The modelled time of a plan on an H100. `benchmarks/fit_hopper_model.py` fits rates.json."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxfp4_linear.planning.hopper import dealing, tiles
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms, needs_staging


class Rates(NamedTuple):
    """One kernel's constants, in microseconds: for each million of a thing, or for each time."""

    launch: float
    decode: float  # weights
    multiply: float  # multiply-adds
    least_tokens: float  # a narrower tile multiplies no faster
    contention: float  # the share of multiplying during which nothing can be decoded
    step: float  # a warpgroup's own work in a step, besides those two
    step_latency: float  # what it waits for in a step, while others can work
    load_latency: float
    cache_bytes: float
    zero_bytes: float  # of rows past M, which TMA fills in
    memory_bytes: float
    run_bytes: float  # the shorter the runs of contiguous weights, the slower memory is
    program: float
    outputs: float
    first_bytes: float  # of the first step, which nothing overlaps
    split: float
    partials: float
    hand_over: float  # where programs share tiles
    sharer: float
    gathered: float  # sums that the program that ends a tile reads
    crossing: float  # where shares cross tiles
    crossed: float  # a tile's sums, there
    joined: float  # sums that warpgroups hand to one another
    staging: float  # bytes that the kernel before this one moves
    step_sharpness: float  # how nearly the slowest resource alone sets a step's time
    sharpness: float  # the same for memory against the multiprocessors


_FITTED = json.loads(Path(__file__).with_name("rates.json").read_text())
RATES = {path: Rates(**constants) for path, constants in _FITTED["rates"].items()}
EXPANDED_RATES: list[float] = _FITTED["expanded"]  # of each term of `expanded_work`
FACTORS: dict[str, float] = _FITTED["factors"]  # by `Plan.name`: what the rates leave unexplained


class Work(NamedTuple):
    """What a plan does, in the units of `Rates`."""

    rounds: tuple[
        tuple[int, float], ...
    ]  # programs on the busiest multiprocessor, for how many steps
    pieces: float  # that it takes
    layers: tuple[int, ...]  # of tokens
    groups: float
    stages: int
    width: int  # of a step
    weights: float  # of a step
    step_bytes: float
    zero_bytes: float
    outputs: float  # of a piece
    weight_bytes: float
    partials: float
    sharers: int  # of a tile
    sums: float  # of a tile
    crosses_tiles: bool
    joined: float
    staged_bytes: float


def work_of(problem: Problem, plan: Plan) -> Work:
    width, steps = tiles.step_width(plan), tiles.steps(problem, plan)
    pieces = ceil_div(tiles.programs(problem, plan), tiles.MULTIPROCESSORS)
    together = min(pieces, tiles.resident(problem, plan))
    rounds = (together, pieces // together * steps), (pieces % together, steps)
    deal = dealing.deal(problem, plan)
    x_bytes = tiles.x_bytes(problem, plan)
    return Work(
        rounds=((1, deal.columns / width),) if deal.tiles else rounds,
        pieces=pieces,
        layers=tiles.layers(plan) * bf16_terms(problem),
        groups=plan.warps / 4,
        stages=plan.stages,
        width=width,
        weights=plan.block_n * width / 1e6,
        step_bytes=width * (x_bytes * plan.block_m + tiles.BYTES_PER_WEIGHT * plan.block_n) / 1e6,
        zero_bytes=width * x_bytes * _zero_rows(problem, plan) / 1e6,
        outputs=plan.block_n * min(plan.block_m, problem.m) / 1e6,
        weight_bytes=problem.n * problem.k * tiles.BYTES_PER_WEIGHT / 1e6,
        partials=plan.split_k * problem.m * problem.n / 1e6 if plan.split_k > 1 else 0,
        sharers=deal.sharers,
        sums=plan.block_m * plan.block_n / 1e6,
        crosses_tiles=deal.crosses_tiles,
        joined=plan.block_m * plan.block_n * (tiles.parts(plan) - 1) / 1e6,
        staged_bytes=_staged_bytes(problem, plan),
    )


def _zero_rows(problem: Problem, plan: Plan) -> int:
    """TMA meets them only where the two halves of a tile's first layer cannot overlap."""
    height = tiles.layers(plan)[0]
    is_filled = plan.path in (tiles.STREAM, tiles.PIPELINE) and 2 * problem.m <= height
    return height - problem.m if is_filled else 0


def _staged_bytes(problem: Problem, plan: Plan) -> float:
    is_staged_twice = plan.path in tiles.ON_FP8_CORES and problem.transform_block > 0
    passes = 2 + tiles.x_bytes(problem, plan) + 4 * is_staged_twice
    return problem.m * problem.k * passes / 1e6 if needs_staging(problem) else 0


def expanded_work(problem: Problem) -> tuple[float, ...]:
    """Launches. Millions of staged bytes, weights, results, and multiply-adds: needed, and made."""
    m, n, k = problem.m, problem.n, problem.k
    rounds = ceil_div(ceil_div(m, 128) * ceil_div(n, 128), tiles.MULTIPROCESSORS)
    sizes = n * k, m * n, m * n * k, rounds * tiles.MULTIPROCESSORS * 128 * 128 * k
    return 1, _staged_bytes(problem, tiles.EXPANDING), *(size / 1e6 for size in sizes)


def expanded(problem: Problem, rates: Sequence[float]) -> float:
    return sum(rate * work for rate, work in zip(rates, expanded_work(problem), strict=True))


def modelled(work: Work, rates: Rates) -> float:
    computing = sum(steps * _step(work, rates, count) for count, steps in work.rounds if count)
    computing += (work.pieces - 1) * (rates.program + rates.outputs * work.outputs)
    reading = work.weight_bytes * rates.memory_bytes * (1 + rates.run_bytes / (8 * work.width))
    time = rates.launch + rates.first_bytes * work.step_bytes + rates.outputs * work.outputs
    time += soft_max(rates.sharpness, computing, reading) + rates.staging * work.staged_bytes
    time += rates.joined * work.joined * work.pieces
    if work.partials:
        time += rates.split + rates.partials * work.partials
    if work.sharers > 1:
        time += rates.hand_over + (work.sharers - 1) * (rates.sharer + rates.gathered * work.sums)
        time += work.crosses_tiles * (rates.crossing + rates.crossed * work.sums)
    return time


def _step(work: Work, rates: Rates, programs: int) -> float:
    """One step of `programs` that share a multiprocessor."""
    decoding = work.weights * rates.decode + work.groups * rates.step
    tokens = sum(max(height, rates.least_tokens) for height in work.layers)
    multiplying = work.weights * tokens * rates.multiply
    return soft_max(
        rates.step_sharpness,
        programs * multiplying,
        programs * (decoding + rates.contention * multiplying),
        programs * (work.step_bytes * rates.cache_bytes + work.zero_bytes * rates.zero_bytes),
        (decoding + multiplying) / work.groups + rates.step_latency,
        rates.load_latency / max(work.stages - 1, 1),
    )


def soft_max(sharpness: float, *times: float) -> float:
    longest = max(times)
    return longest * float(sum((time / longest) ** sharpness for time in times) ** (1 / sharpness))
