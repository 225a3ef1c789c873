"""The plans that Hopper can run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mxfp4_linear.planning import BUCKETS
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.planning.hopper import model, tiles
from mxfp4_linear.planning.hopper.tiles import DECODE, EXPANDED, EXPANDING, FP8, PIPELINE, STREAM
from mxfp4_linear.planning.problem import STAGING, Plan, Problem, ceil_div, power_of_two
from mxfp4_linear.planning.staging import bf16_terms, staged_width

# block_m -> (block_n, block_k, warps). Compilers have got such kernels wrong for some tiles, so
# only these may run, from a user's table too: the GPU tests check every one.
_NARROW = (16, 128, 4), (16, 128, 8), (16, 256, 4), (16, 256, 8), (32, 64, 8), (32, 128, 4)
_DECODE_TILES = {
    **dict.fromkeys((4, 8), (*_NARROW, (64, 64, 8))),
    16: (*_NARROW, (64, 64, 4)),
    32: ((32, 64, 4),),
}
_FEW_STRIPS = (32, 128, 8), (48, 128, 8), (64, 128, 8), (80, 128, 8)
_STREAM_TILES = {**dict.fromkeys((8, 16), (*_FEW_STRIPS, (96, 128, 8))), 32: _FEW_STRIPS}
_ONE_OR_TWO_GROUPS = (64, 128, 4), (64, 256, 4), (64, 256, 8), (128, 128, 8), (128, 256, 8)
_PIPELINE_TILES = {
    16: (*_ONE_OR_TWO_GROUPS, (192, 128, 12)),
    32: (*_ONE_OR_TWO_GROUPS, (256, 128, 16)),
    64: (*_ONE_OR_TWO_GROUPS, (64, 256, 16), (128, 256, 16), (192, 128, 12), (256, 128, 16)),
    96: ((64, 128, 4), (64, 128, 8), (128, 128, 8), (192, 128, 12)),
    128: ((64, 128, 4), (64, 128, 8), (128, 128, 8), (192, 128, 12), (256, 64, 8)),
    160: ((128, 128, 8), (192, 64, 12)),
    192: ((128, 128, 8),),
    256: ((128, 64, 8),),
}
_FP8_TILES = dict.fromkeys((128, 192, 256), ((128, 128, 8),))
_TILES_BY_PATH: dict[str, Mapping[int, Sequence[tuple[int, int, int]]]] = {
    DECODE: _DECODE_TILES,
    STREAM: _STREAM_TILES,
    PIPELINE: _PIPELINE_TILES,
    FP8: _FP8_TILES,
}
TILES = tuple(
    Plan(path, block_m, block_n, block_k, warps=warps)
    for path, by_tokens in _TILES_BY_PATH.items()
    for block_m, shapes in by_tokens.items()
    for block_n, block_k, warps in shapes
)
STAGES = {DECODE: (2,), STREAM: (3, 4, 6), PIPELINE: (3, 4, 6), FP8: (4,)}
# Tokens at which the best tile may change, besides the tops of `planning.BUCKETS`.
MORE_BUCKETS = (160, 288, 320, 480, 576, 640, 1152, 1280, 1344, 1536, 1792, 2560, 3072)
# Up to so many tokens, neighbouring buckets' times differ by as little as the model errs, which is
# about this ratio.
CLOSE_BUCKETS = 128, 1.03
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MAX_PARTIALS, _MAX_GRID_Y = 2**24, 2**16 - 1
# With more weights than this on their way to each multiprocessor, memory serves them unevenly.
_MOST_IN_FLIGHT_BYTES = 80 << 10
_MOST_BF16_TOKENS, _LONGEST_FP8_ROW = family_named("sm90").bf16_tokens, 32768
_MOST_EXPANDED_BYTES = 1 << 30
_TILE_SET = frozenset(TILES)


def candidates(problem: Problem) -> Iterator[Plan]:
    yield EXPANDING
    for tile, split_k in itertools.product(TILES, _SPLITS):
        if _fits_tokens(problem, tile) and _is_worth_splitting(problem, tile, split_k):
            for stages in STAGES[tile.path]:
                plan = replace(tile, split_k=split_k, stages=stages)
                if plan.path != STREAM or _streams_well(problem, plan):
                    yield plan


def every_tile() -> list[Plan]:
    return [*(replace(tile, stages=STAGES[tile.path][0]) for tile in TILES), EXPANDING]


def allows(problem: Problem, plan: Plan) -> bool:
    if plan == EXPANDING:
        return _can_expand(problem)
    if replace(plan, split_k=1, stages=0) not in _TILE_SET or plan.path in problem.unavailable:
        return False
    if plan.split_k not in _SPLITS or plan.stages not in STAGES[plan.path]:
        return False
    if plan.split_k > 1 and plan.split_k * problem.m * problem.n > _MAX_PARTIALS:
        return False
    if plan.split_k > 1 and _spills_when_split(problem, plan):
        return False
    if plan.path == DECODE and ceil_div(problem.n, plan.block_n) * plan.split_k > _MAX_GRID_Y:
        return False
    if plan.path == STREAM and not _can_stream(problem, plan):
        return False
    if plan.path == FP8 and not (plan.split_k == 1 and suits_fp8(problem)):
        return False
    if problem.batch_invariant:
        # Unsplit, the pipeline sums K in one order whatever the tile; but terms alternate by step.
        keeps_order = bf16_terms(problem) == 1 or plan.block_k == 128
        if plan.path != PIPELINE or plan.split_k * tiles.parts(plan) > 1 or not keeps_order:
            return False
    return tiles.resident(problem, plan) >= 1


def cost(problem: Problem, plan: Plan) -> float:
    """A plan serves its whole bucket, and is slowest either at its top or at its bottom."""
    if plan.path == EXPANDED:
        return model.expanded(problem, model.EXPANDED_RATES)
    least = 1 + max((top for top in (*BUCKETS, *MORE_BUCKETS) if top < problem.m), default=0)
    is_padded = plan.path != DECODE and least < tiles.layers(plan)[0]
    ends = (problem, replace(problem, m=least)) if is_padded else (problem,)
    times = (model.modelled(model.work_of(end, plan), model.RATES[plan.path]) for end in ends)
    return max(times) * model.FACTORS.get(plan.name, 1)


def suits_fp8(problem: Problem) -> bool:
    """Whether the FP8 cores may multiply: a row of x must fit in one program of our kernel."""
    is_quantized = problem.activations != "bf16" and STAGING not in problem.unavailable
    fits = problem.m > _MOST_BF16_TOKENS and problem.k <= _LONGEST_FP8_ROW
    return is_quantized and fits and not problem.batch_invariant


def _can_expand(problem: Problem) -> bool:
    """What cuBLAS takes. Whatever must do without our own FP8 kernel does without this too."""
    is_bf16 = problem.dtype == "bfloat16" and problem.bias_dtype in (None, "bfloat16")
    fits = problem.n % 16 == 0 and problem.n * problem.k <= _MOST_EXPANDED_BYTES
    is_available = problem.unavailable.isdisjoint(tiles.ON_FP8_CORES)
    return suits_fp8(problem) and is_bf16 and fits and is_available


def _can_stream(problem: Problem, plan: Plan) -> bool:
    has_whole_tiles = staged_width(problem) % 64 == 0  # one TMA request reads several of x's
    return problem.m <= plan.block_m and bf16_terms(problem) == 1 and has_whole_tiles


def _streams_well(problem: Problem, plan: Plan) -> bool:
    fills_tile = ceil_div(problem.n, 16 * tiles.shares(problem, plan)) * 16 == plan.block_n
    in_flight = plan.stages * tiles.step_width(plan) * plan.block_n * tiles.BYTES_PER_WEIGHT
    # From three strips a multiprocessor on, they alone spread the work and share each load of x.
    most_splits = 4 if problem.n < 3 * 16 * tiles.MULTIPROCESSORS else 1
    return fills_tile and in_flight <= _MOST_IN_FLIGHT_BYTES and plan.split_k <= most_splits


def _spills_when_split(problem: Problem, plan: Plan) -> bool:
    if plan.path == STREAM:
        return False
    # To fit a second program on the multiprocessor, ptxas would rather spill a few.
    if plan.path == DECODE and tiles.resident_by_registers(problem, plan) < 2:
        return True
    return tiles.registers(problem, plan) >= 192  # fp32 results leave no room for addresses


def _fits_tokens(problem: Problem, tile: Plan) -> bool:
    fit = power_of_two(problem.m)
    if tile.path == STREAM:
        return tile.block_m == max(fit, 8)
    if tile.path == DECODE:
        return problem.m <= 32 and tile.block_m in (fit, min(max(fit, 4), 16))
    return min(fit // 4, 64) <= tile.block_m <= max(fit, 16)


def _is_worth_splitting(problem: Problem, tile: Plan, split_k: int) -> bool:
    plan = replace(tile, split_k=split_k)
    part = tiles.steps(problem, plan) * tiles.step_width(plan)
    uses_every_split = ceil_div(problem.k, part) == split_k and part >= 256
    is_few = tiles.programs(problem, plan) <= 8 * tiles.MULTIPROCESSORS
    return split_k == 1 or (uses_every_split and is_few)
