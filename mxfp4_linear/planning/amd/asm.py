"""aiter's ASM tiles: which can run a problem, and how long they take."""

from collections.abc import Sequence
from typing import Any

from mxfp4_linear.planning.amd import asm_fit, cost
from mxfp4_linear.planning.amd.chips import ASM, MI355X, padded_k, padded_n
from mxfp4_linear.planning.problem import Plan, Problem

STEP = 256  # of K
PLANS = tuple(Plan(ASM, rows, columns, STEP) for rows, columns in asm_fit.TILE_FACTORS)
# These write whole tiles, so that a partial one would overwrite the next row.
_UNMASKED_COLUMNS = {(128, 512), (192, 256), (224, 256), (256, 256)}


def allows(problem: Problem, plan: Plan) -> bool:
    # The ASM writes bf16 and nothing else, and its tiles may sum in different orders.
    if MI355X.multiplies(problem, plan) != "mxfp4" or problem.dtype != "bfloat16":
        return False
    if problem.batch_invariant or problem.withholds(plan):
        return False
    tile = plan.block_m, plan.block_n
    if tile not in asm_fit.TILE_FACTORS or plan != Plan(ASM, *tile, STEP):
        return False
    if tile == (256, 256) and padded_k(problem) == STEP:
        return False  # it fetches a second step regardless, from past the end of its operands
    return tile not in _UNMASKED_COLUMNS or padded_n(problem) % plan.block_n == 0


def needs_finishing(problem: Problem) -> bool:
    """The ASM ignores a bias, and writes the columns that pad N."""
    return problem.bias_dtype is not None or padded_n(problem) != problem.n


def time(problem: Problem, plan: Plan) -> float:
    """Modelled microseconds, with every launch."""
    outputs = problem.m * problem.n
    # The fit has few rows where memory is the limit.
    least = cost.LAUNCH + cost.memory_time(cost.weight_bytes(problem) + 2 * outputs, MI355X)
    total = cost.staging_time(problem, plan, MI355X) + max(gemm_time(problem, plan), least)
    return total + (cost.LAUNCH + cost.memory_time(4 * outputs, MI355X)) * needs_finishing(problem)


def gemm_time(problem: Problem, plan: Plan) -> float:
    tile = plan.block_m, plan.block_n
    sizes = problem.m, padded_n(problem), padded_k(problem)
    terms = asm_fit.CONSTANTS, asm_fit.TILE_FACTORS[tile]
    return float(formula(*sizes, *tile, *terms, MI355X.units(problem)))


def formula(
    m: Any,
    n: Any,
    k: Any,
    rows: Any,
    columns: Any,
    constants: Sequence[Any],
    factors: Sequence[Any],
    units: int = MI355X.compute_units,
) -> Any:
    """Microseconds. In plain arithmetic, so that the fit can pass tensors."""
    launch, multiply, load, drain, store, weights, reread = constants
    step_factor, end_factor, reread_factor = factors
    tiles_m, tiles_n = -(-m // rows), -(-n // columns)
    # A unit holds one workgroup at a time, so the last round costs as much as a full one.
    rounds = -(-tiles_m * tiles_n // units)
    area, edge = rows * columns / 256**2, (rows + columns) / 512
    loop = rounds * k / STEP * (multiply * area + load * edge) * step_factor
    end = (rounds * drain + tiles_m * tiles_n / units * store) * area * end_factor
    # Weights come from memory once. Every column of tiles fetches the activations again.
    traffic = (weights * n + reread * reread_factor * tiles_n * m) * k / 2 / MI355X.memory_bytes
    return launch + loop + end + traffic
