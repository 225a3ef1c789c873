"""gfx950's GEMM for few tokens: its tiles, and what a program of each does.

`block_k` is the step of one wave, and `stages` is how many steps' loads a wave keeps in flight.
"""

from mxfp4_linear.planning.amd import cost
from mxfp4_linear.planning.amd.chips import DECODE, HARDWARE_CONVERSION, Chip
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

# Only these run, from a user's table too: the tests compile each one and see that it does not
# spill. With four waves or more, a program keeps 34 KB of weights or more in flight.
TILES = tuple(
    Plan(DECODE, block_m, block_n, block_k, 1, warps, stages)
    for block_m, block_k, stages, shapes in (
        (4, 512, 2, [(16, 8), (32, 4), (32, 8)]),
        (8, 256, 2, [(16, 8), (32, 4), (32, 8), (64, 4)]),
        (16, 256, 2, [(16, 8), (32, 4), (32, 8), (64, 4)]),
        (32, 256, 2, [(32, 4), (64, 4)]),
        (64, 256, 2, [(32, 4)]),
        (16, 256, 3, [(32, 1)]),  # one wave sums K in order, as a batch-invariant layer needs
    )
    for block_n, warps in shapes
)
_MOST_ROWS = 128
_MOST_LIVE_REGISTERS = 170  # of the 256 that loads can land in; addresses take the rest
_SCATTERING = 2  # what x costs, since each of its loads takes a part of many cache lines
_QUANTIZING, _WIDENING = 2, 0.5  # vector operations for an element


def allows(problem: Problem, plan: Plan, chip: Chip) -> bool:
    if problem.batch_invariant and (plan.warps > 1 or bf16_terms(problem) > 1):
        return False
    if plan.fused and not _can_fuse(problem, plan, chip):
        return False
    return _live_registers(problem, plan, chip) <= _MOST_LIVE_REGISTERS


def suits(problem: Problem, tile: Plan) -> bool:
    """False for what is plainly slower."""
    is_snug = min(problem.m, 8) <= tile.block_m <= max(2 * problem.m, 8)
    return is_snug and problem.m <= _MOST_ROWS and tile.warps > 1


def most_parts(problem: Problem, tile: Plan) -> int:
    """Into how many splits K can go before waves have nothing to do."""
    return ceil_div(problem.k, tile.block_k * tile.warps)


def program(problem: Problem, plan: Plan, chip: Chip, sharers: int = 0) -> cost.Program:
    """`sharers` waves take the steps of one matrix in turn. Usually all do, in every split."""
    turns = ceil_div(problem.k, plan.block_k * (sharers or plan.warps * plan.split_k))
    steps, columns = turns * plan.warps, problem.k * plan.warps / (sharers or plan.warps)
    columns /= plan.split_k
    operations: float = _QUANTIZING * plan.block_m * plan.fused
    operations += _WIDENING * plan.block_n * (chip.multiplies(problem, plan) == "bf16")
    step = cost.matrix_time(problem, plan, chip) + cost.vector_time(operations * plan.block_k, chip)
    x_bytes = min(plan.block_m, problem.m) * columns * cost.x_bytes(problem, plan, chip)
    registers = _live_registers(problem, plan, chip) + 256 - _MOST_LIVE_REGISTERS
    return cost.Program(
        trips=ceil_div(turns, plan.stages),
        weight_bytes=plan.block_n * columns * cost.WEIGHT_BYTES,
        cached_bytes=_SCATTERING * x_bytes,
        computing=steps * step * max(cost.SIMDS / plan.warps, 1),
        fitting=int(cost.SIMD_REGISTERS // registers) * cost.SIMDS // plan.warps,
    )


def _live_registers(problem: Problem, plan: Plan, chip: Chip) -> float:
    x = plan.block_m * cost.x_bytes(problem, plan, chip)
    step = (x + plan.block_n * cost.WEIGHT_BYTES) * plan.block_k / 256
    folds = max(16 // plan.block_m, 1)
    return plan.stages * step + plan.block_m * folds * plan.block_n * folds / 64


def _can_fuse(problem: Problem, plan: Plan, chip: Chip) -> bool:
    """It reads x in aligned pieces, and has only the conversion instructions for bf16.

    A transform stays outside: each program would read more bytes of matrices than of weights.
    """
    is_plain = problem.dtype == "bfloat16" and problem.k % 8 == 0 and not problem.transform_block
    converts = HARDWARE_CONVERSION not in problem.unavailable
    return is_plain and converts and chip.multiplies(problem, plan) != "bf16"
