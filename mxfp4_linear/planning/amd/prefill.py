"""gfx950's GEMM for many tokens: its tiles, and what a program of each does."""

from mxfp4_linear.planning.amd import cost
from mxfp4_linear.planning.amd.chips import PREFILL, Chip
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div

_COLUMNS_OF_A_WAVE = 32
_SHAPES = (32, 128), (64, 128), (64, 256), (128, 128), (128, 256)
# Only these run, from a user's table too: the tests compile each one and see that it does not
# spill. A step of bf16 is half as long, and only the narrowest x leaves registers for 256 rows.
_TILES = {
    operand: tuple(
        Plan(PREFILL, block_m, block_n, block_k, 1, block_n // _COLUMNS_OF_A_WAVE, 2)
        for block_m, block_n in shapes
    )
    for operand, block_k, shapes in (
        ("mxfp4", 256, (*_SHAPES, (256, 256))),
        ("mxfp8", 256, _SHAPES),
        ("bf16", 128, _SHAPES),
    )
}
TILES = tuple(dict.fromkeys(tile for tiles in _TILES.values() for tile in tiles))
_FEWEST_ROWS = 17
# What the matrix cores wait for in a step, as vector operations: in all, and for each weight.
_BARRIER, _WIDENING = 200 * 64, 0.5
_CACHED_SHARE = 0.5  # of a trip to memory: most loads find what a neighbour has loaded


def allows(problem: Problem, plan: Plan, chip: Chip) -> bool:
    return not plan.fused and plan.tile in _TILES[chip.multiplies(problem, plan)]


def suits(problem: Problem, tile: Plan) -> bool:
    """False for what is plainly slower."""
    return problem.m >= _FEWEST_ROWS


def most_parts(problem: Problem, tile: Plan) -> int:
    return ceil_div(problem.k, tile.block_k)


def program(problem: Problem, plan: Plan, chip: Chip) -> cost.Program:
    steps = ceil_div(problem.k, plan.block_k * plan.split_k)
    weights = steps * plan.block_k * plan.block_n * cost.WEIGHT_BYTES
    x = steps * plan.block_k * plan.block_m * cost.x_bytes(problem, plan, chip)
    operations = (
        _BARRIER
        + _WIDENING * plan.block_n * (chip.multiplies(problem, plan) == "bf16") * plan.block_k
    )
    missed = 1 / ceil_div(problem.m, plan.block_m)
    return cost.Program(
        trips=1 + steps * max(missed, _CACHED_SHARE),
        weight_bytes=weights * missed,
        cached_bytes=weights * (1 - missed) + x,
        computing=steps
        * (cost.matrix_time(problem, plan, chip) + cost.vector_time(operations, chip)),
        fitting=2 * cost.SIMDS // plan.warps,
    )
