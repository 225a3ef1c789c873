"""The GEMM in plain Triton, which multiplies bf16: its tiles, and what a program of each does.

It is both of gfx942's paths. On gfx950 it stands in where our Gluon kernels fail.
"""

from dataclasses import replace

from mxfp4_linear.planning.amd import cost
from mxfp4_linear.planning.amd.chips import DECODE, GENERIC, PREFILL, Chip, padded_k
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

# Only these run, from a user's table too: the tests compile each one and see that it does not
# spill. Decode has one stage: with two, Triton 3.9 fetches weights 4 bytes at a time on gfx950.
TILES = (
    Plan(DECODE, 16, 32, 256, 1, 2, 1),
    *(Plan(DECODE, m, n, 256, 1, 4, 1) for m in (16, 32, 64) for n in (64, 128)),
    *(Plan(PREFILL, m, n, 128, 1, 4, 2) for m in (64, 128) for n in (64, 128)),
)
STAND_INS = tuple(replace(tile, path=GENERIC) for tile in TILES)
_MOST_DECODE_ROWS = 128
_RESIDENT_WARPS = 16  # on one unit, at about 128 registers each
_SERIAL_LOADS = 3  # with one stage, a step waits for its codes, its scales and its x in turn
_WIDENING = {True: 1, False: 4}  # operations for a weight, with conversion instructions and without


def streams(plan: Plan) -> bool:
    """Whether it is a tile for few tokens, whose weights are read past the caches."""
    return plan.stages == 1


def allows(problem: Problem, plan: Plan, chip: Chip) -> bool:
    if plan.fused or _lds_bytes(problem, plan, chip) > chip.lds_bytes:
        return False
    # Unsplit, every tile sums K in one order, except that bf16 terms take turns step by step.
    if problem.batch_invariant and bf16_terms(problem) > 1:
        return streams(plan) != (plan.path != GENERIC and DECODE in problem.unavailable)
    return True


def suits(problem: Problem, tile: Plan) -> bool:
    """False for what is plainly slower."""
    if not streams(tile):
        return problem.m > 32
    return tile.block_m <= max(2 * problem.m, 16) and problem.m <= _MOST_DECODE_ROWS


def most_parts(problem: Problem, tile: Plan) -> int:
    return padded_k(problem) // tile.block_k


def program(problem: Problem, plan: Plan, chip: Chip) -> cost.Program:
    steps = ceil_div(most_parts(problem, plan), plan.split_k)
    weights = plan.block_n * plan.block_k
    x = steps * plan.block_m * plan.block_k * cost.x_bytes(problem, plan, chip)
    missed = 1 if streams(plan) else 1 / ceil_div(problem.m, plan.block_m)
    widening = cost.vector_time(_WIDENING[chip.has_scaled_cores] * weights, chip)
    step = (cost.matrix_time(problem, plan, chip) + widening) * max(cost.SIMDS / plan.warps, 1)
    fitting = chip.lds_bytes // _lds_bytes(problem, plan, chip)
    return cost.Program(
        trips=steps * (_SERIAL_LOADS if streams(plan) else 1),
        weight_bytes=steps * weights * cost.WEIGHT_BYTES * missed,
        cached_bytes=steps * weights * cost.WEIGHT_BYTES * (1 - missed) + x,
        computing=steps * step,
        fitting=int(min(fitting, _RESIDENT_WARPS // plan.warps)),
    )


def _lds_bytes(problem: Problem, plan: Plan, chip: Chip) -> float:
    """An upper estimate. On gfx950 every stage has a buffer; gfx942 keeps one in registers."""
    buffers = plan.stages if chip.has_scaled_cores else 1
    column = plan.block_m * cost.x_bytes(problem, plan, chip) + plan.block_n * cost.WEIGHT_BYTES
    return 1.1 * buffers * column * plan.block_k  # with padding against bank conflicts
