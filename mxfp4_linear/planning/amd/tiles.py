"""The tiles of our Triton GEMM, and which of them can run a problem."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from mxfp4_linear.planning.amd.chips import DECODE, PREFILL, Chip, padded_k
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

ELEMENT_BYTES = {"mxfp4": 0.5, "mxfp8": 1, "bf16": 2}
WEIGHT_BYTES = 1 / 2 + 1 / 32
MAX_SPLIT = 32
_MAX_PARTIALS = 2**24
_MAX_DECODE_ROWS = 128
# A fused transform keeps a step's matrices in LDS, and larger ones leave room for nothing else.
_MAX_FUSED_TRANSFORM = 32


def _tiles(path: str, heights: tuple[int, ...], *shapes: tuple[int, int, int, int]) -> list[Plan]:
    return [
        Plan(path, block_m, block_n, block_k, 1, warps, stages)
        for block_m, (block_n, block_k, warps, stages) in itertools.product(heights, shapes)
    ]


# Only these run, from a user's table too: the tests compile each one and see that it does not
# spill. Shapes are (block_n, block_k, warps, stages). With one warp, Triton drops the scaled MFMA.
_SCALED_DECODE = (32, 256, 2, 2), (32, 512, 2, 2), (64, 256, 4, 2), (64, 512, 4, 2)
_WIDE_DECODE = (128, 256, 4, 2), (256, 256, 8, 2)
# A few tokens leave registers for long steps, which can spare a split and so the second launch.
_LONG_DECODE = (32, 1024, 2, 2), (64, 1024, 4, 2), (32, 512, 2, 2), (64, 512, 4, 2)
_SCALED = (
    *_tiles(DECODE, (8, 16), *_SCALED_DECODE, *_WIDE_DECODE),
    *_tiles(DECODE, (2,), *_LONG_DECODE[:2]),
    *_tiles(DECODE, (4,), *_LONG_DECODE),
    *_tiles(DECODE, (8,), (32, 512, 2, 1)),
    *_tiles(DECODE, (16,), (32, 512, 4, 1)),
    *_tiles(DECODE, (32, 64), (64, 256, 4, 2), *_WIDE_DECODE),
    *_tiles(PREFILL, (64, 128), (64, 256, 4, 2), (128, 256, 4, 2), (256, 256, 8, 2)),
    *_tiles(PREFILL, (256,), (128, 256, 8, 2)),
)
# Decode has one stage: with two, Triton 3.9 fetches these weights 4 bytes at a time on gfx950.
_BF16 = (
    *_tiles(DECODE, (16,), (32, 256, 2, 1)),
    *_tiles(DECODE, (16, 32, 64), (64, 256, 4, 1), (128, 256, 4, 1)),
    *_tiles(PREFILL, (64, 128), (64, 128, 4, 2), (128, 128, 4, 2)),
)
TILES = {"mxfp4": _SCALED, "mxfp8": _SCALED, "bf16": _BF16}


def candidates(problem: Problem, chip: Chip) -> Iterator[Plan]:
    for tile in TILES[chip.multiplies(problem)]:
        if not _suits(problem, tile):
            continue
        for split_k in _splits(problem, tile, chip):
            yield replace(tile, split_k=split_k)
            yield replace(tile, split_k=split_k, fused=True)


def allows(problem: Problem, plan: Plan, chip: Chip) -> bool:
    if replace(plan, split_k=1, fused=False) not in TILES[chip.multiplies(problem)]:
        return False
    if padded_k(problem) % plan.block_k or lds_bytes(problem, plan, chip) > chip.lds_bytes:
        return False
    if not 1 <= plan.split_k <= min(MAX_SPLIT, padded_k(problem) // plan.block_k):
        return False
    if plan.split_k > 1 and plan.split_k * problem.m * problem.n > _MAX_PARTIALS:
        return False
    if problem.batch_invariant:
        # Unsplit, every tile sums K in one order, except that bf16 terms take turns step by step.
        only_path = PREFILL if DECODE in problem.unavailable else DECODE
        keeps_order = bf16_terms(problem) == 1 or plan.path == only_path
        if plan.split_k > 1 or not keeps_order or (plan.fused and problem.transform_block):
            return False
    return not plan.fused or _can_fuse(problem, plan, chip)


def workgroups(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def x_tile_bytes(problem: Problem, plan: Plan, chip: Chip) -> float:
    """What one step reads of the activations."""
    if plan.fused:
        element: float = 4 if problem.dtype == "float32" else 2
    else:
        element = ELEMENT_BYTES[chip.multiplies(problem)] * bf16_terms(problem)
    return plan.block_m * plan.block_k * element


def weight_tile_bytes(plan: Plan) -> float:
    return plan.block_n * plan.block_k * WEIGHT_BYTES


def lds_bytes(problem: Problem, plan: Plan, chip: Chip) -> float:
    """An upper estimate. On gfx950 every stage has a buffer; gfx942 keeps one in registers."""
    buffers = plan.stages if chip.has_scaled_cores else 1
    matrices = 4 * plan.block_k * problem.transform_block if plan.fused else 0
    operands = x_tile_bytes(problem, plan, chip) + weight_tile_bytes(plan) + matrices
    return 1.1 * buffers * operands  # with padding against bank conflicts


def _can_fuse(problem: Problem, plan: Plan, chip: Chip) -> bool:
    if chip.multiplies(problem) == "bf16" or plan.path != DECODE:
        return False
    per_lane = plan.block_m * plan.block_k // (64 * plan.warps)
    if problem.transform_block:
        fits = problem.transform_block <= _MAX_FUSED_TRANSFORM and per_lane <= 16
        return fits and plan.block_m >= 8
    return per_lane <= 32


def _suits(problem: Problem, tile: Plan) -> bool:
    """Leaves out what is plainly slower, unless it is all there is."""
    if tile.path == PREFILL:
        return problem.m > 32 or DECODE in problem.unavailable
    is_needed = PREFILL in problem.unavailable or problem.batch_invariant
    is_snug = min(problem.m, 16) <= tile.block_m <= max(2 * problem.m, 16)
    return is_snug and (problem.m <= _MAX_DECODE_ROWS or is_needed)


def _splits(problem: Problem, tile: Plan, chip: Chip) -> set[int]:
    """No split, and the fewest that give a part the steps it has when they fill the chip."""
    steps = ceil_div(padded_k(problem), tile.block_k)
    # Weight-only decode has one stage and so waits for its loads: a unit needs several of those.
    room = chip.compute_units * (4 if tile in _BF16 and tile.stages == 1 else 1)
    filling = min(room // workgroups(problem, tile), MAX_SPLIT)
    splits = {filling, filling // 2, filling // 4} - {0}
    return {1, *(ceil_div(steps, ceil_div(steps, split)) for split in splits)}
