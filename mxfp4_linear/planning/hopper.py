"""The plans that Hopper can run."""

import itertools
from collections.abc import Iterator

from mxfp4_linear.planning import hopper_tiles as tiles
from mxfp4_linear.planning.hopper_cost import cost as cost
from mxfp4_linear.planning.hopper_tiles import DECODE, PIPELINE, WGMMA
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

# (path, block_m, block_n, block_k, warps). Triton 3.6 miscompiles some tiles, so only these may
# run, from a table too: the GPU tests check every one.
TILES = (
    *((DECODE, m, n, k, warps) for m in (1, 2, 4, 8, 16) for n, k, warps in (
        (16, 64, 8), (16, 128, 4), (16, 128, 8), (16, 256, 4), (16, 256, 8), (32, 64, 8), (32, 128, 4),
        (32, 128, 8), (64, 64, 4), (64, 64, 8), (64, 128, 4),
    )),
    *((DECODE, 32, n, k, warps) for n, k, warps in ((32, 64, 4), (32, 128, 4), (32, 64, 8), (64, 64, 4))),
    *((WGMMA, m, n, k, warps) for m in (16, 32, 64) for n, k, warps in (
        (64, 128, 4), (64, 256, 4), (64, 512, 4), (128, 128, 4),
    )),
    *((WGMMA, 128, n, k, warps) for n, k, warps in (
        (64, 128, 4), (64, 256, 4), (128, 64, 4),
    )),
    *((PIPELINE, m, n, k, warps) for m in (16, 32, 64) for n, k, warps in (
        (64, 128, 4), (64, 256, 4), (128, 128, 8), (128, 256, 8), (192, 128, 12), (256, 128, 8),
        (256, 128, 16),
    )),
    *((PIPELINE, 128, n, k, warps) for n, k, warps in (
        (64, 128, 4), (128, 64, 8), (128, 128, 8), (192, 64, 12), (192, 128, 12), (256, 64, 8),
    )),
    *((PIPELINE, 256, n, k, warps) for n, k, warps in ((64, 64, 4), (128, 64, 8))),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_STAGES = {DECODE: (2,), WGMMA: (3, 4, 5), PIPELINE: (3, 4, 6, 8)}
_MAX_PARTIALS = 2**24


def candidates(problem: Problem) -> Iterator[Plan]:
    for tile, split_k in itertools.product(TILES, _SPLITS):
        path, block_m, block_n, block_k, warps = tile
        shape = Plan(path, block_m, block_n, block_k, split_k, warps)
        if _suits(problem, shape):
            steps = tiles.steps(problem, shape)
            for stages in {min(depth, steps + 1) for depth in _STAGES[path]} if steps > 1 else {1}:
                yield Plan(path, block_m, block_n, block_k, split_k, warps, stages)


def allows(problem: Problem, plan: Plan) -> bool:
    if plan.path in problem.unavailable:
        return False
    if (plan.path, plan.block_m, plan.block_n, plan.block_k, plan.warps) not in TILES:
        return False
    if plan.fused or plan.split_k not in _SPLITS:
        return False
    if not 1 <= plan.stages <= max(_STAGES[plan.path]):
        return False
    if plan.split_k > 1 and plan.split_k * problem.m * problem.n > _MAX_PARTIALS:
        return False
    if problem.batch_invariant:
        # Unsplit wgmma sums K in one order whatever the tile, but terms interleave by block_k.
        keeps_order = bf16_terms(problem) == 1 or plan.block_k == 128
        if plan.path == DECODE or plan.split_k > 1 or not keeps_order:
            return False
    return tiles.resident(problem, plan) >= 1


def _suits(problem: Problem, plan: Plan) -> bool:
    """Whether the tile is near the problem's size, so that it is worth costing."""
    fit = 1 << (problem.m - 1).bit_length()
    if plan.path == DECODE:
        fits_tokens = problem.m <= 32 and plan.block_m in (fit, min(fit, 16))
    else:
        fits_tokens = min(fit // 4, 64) <= plan.block_m <= max(fit, 16)
    if plan.split_k == 1 or not fits_tokens:
        return fits_tokens
    part = tiles.steps(problem, plan) * tiles.step_width(plan)
    uses_every_split = ceil_div(problem.k, part) == plan.split_k and part >= 256
    return uses_every_split and tiles.programs(problem, plan) <= 8 * tiles.MULTIPROCESSORS
