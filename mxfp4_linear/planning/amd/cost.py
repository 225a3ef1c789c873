"""Modelled microseconds for a whole call on an AMD GPU.

The ASM's time is fitted to AMD's measurements. No measurement backs the rest: it takes the launch
and load costs of that fit, the chips' published peaks, and instruction counts of our kernels.
"""

from mxfp4_linear.planning.amd import asm, tiles
from mxfp4_linear.planning.amd.chips import ASM, DECODE, Chip, padded_k, padded_n
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms, needs_staging

LAUNCH = 3.0
_LOAD_LATENCY = 0.6
_ADD_PARTIAL = 0.03
_UNIT_LOAD_BYTES, _UNIT_STORE_BYTES = 64e3, 12e3  # what one unit moves in a microsecond
REREAD_SHARE = 0.4  # what weights cost from the last cache, against from memory
_MEMORY_SHARE = 0.75  # of the peak rate
_MATRIX_SHARE = 0.4  # likewise; AMD's ASM reaches about half
_RESIDENT_WARPS = 16  # on one unit, at about 128 registers each
_SPEED_OVER_BF16 = {"mxfp4": 4, "mxfp8": 2, "bf16": 1}
# Vector instructions for each element.
_QUANTIZING, _TRANSFORMING = 6, 4
_WIDENING = {True: 1, False: 4}  # a weight to bf16, with conversion instructions and without


def cost(problem: Problem, plan: Plan, chip: Chip) -> float:
    outputs = problem.m * problem.n
    if plan.path == ASM:
        # The fit has few rows where memory is the limit.
        total = max(asm.gemm_time(problem, plan), _memory_time(problem, chip))
        total += pass_over(4 * outputs, chip) if asm.needs_finishing(problem) else 0
    else:
        total = _gemm_time(problem, plan, chip)
        if plan.split_k > 1:
            total += pass_over(4 * plan.split_k * outputs, chip) + _ADD_PARTIAL * plan.split_k
    return total + staging_time(problem, plan, chip)


def staging_time(problem: Problem, plan: Plan, chip: Chip) -> float:
    """Of the kernel that prepares the activations, if `plan` has one."""
    if plan.fused or not needs_staging(problem):
        return 0
    written = tiles.ELEMENT_BYTES[chip.multiplies(problem)] * bf16_terms(problem)
    return pass_over((2 + written) * problem.m * problem.k, chip)


def pass_over(size: float, chip: Chip) -> float:
    """A kernel that only moves `size` bytes."""
    return LAUNCH + size / (_MEMORY_SHARE * chip.memory_bytes)


def _memory_time(problem: Problem, chip: Chip, passes: float = 1) -> float:
    weights = padded_n(problem) * padded_k(problem) * tiles.WEIGHT_BYTES
    return pass_over(passes * weights + 2 * problem.m * problem.n, chip)


def _gemm_time(problem: Problem, plan: Plan, chip: Chip) -> float:
    steps = ceil_div(padded_k(problem) // plan.block_k, plan.split_k)
    working = working_time(problem, plan, chip, tiles.workgroups(problem, plan), steps)
    # Decode streams its weights past the caches, again for each row of tiles.
    again = ceil_div(problem.m, plan.block_m) - 1 if plan.path == DECODE else 0
    return overlapped(_memory_time(problem, chip, passes=1 + REREAD_SHARE * again), working)


def overlapped(fetching: float, working: float) -> float:
    """The two overlap, but not perfectly."""
    return float((fetching**3 + working**3) ** (1 / 3))


def working_time(problem: Problem, plan: Plan, chip: Chip, workgroups: int, steps: int) -> float:
    """A GEMM's time if memory's rate were no limit."""
    per_unit = ceil_div(workgroups, chip.compute_units)
    fitting = int(chip.lds_bytes // tiles.lds_bytes(problem, plan, chip))
    rounds = ceil_div(per_unit, max(1, min(fitting, _RESIDENT_WARPS // plan.warps)))

    loading = tiles.x_tile_bytes(problem, plan, chip) + tiles.weight_tile_bytes(plan)
    loading /= _UNIT_LOAD_BYTES
    computing = _step_compute_time(problem, plan, chip)
    alone = computing * max(1, 4 / plan.warps)  # a unit has four SIMDs, and a warp uses one
    waiting = _LOAD_LATENCY + loading
    latency = max(waiting, alone) if plan.stages > 1 else waiting + alone
    loop = steps * max(rounds * latency, per_unit * (loading + computing)) + rounds * alone
    stored = plan.block_m * plan.block_n * (4 if plan.split_k > 1 else 2)
    return LAUNCH + loop + per_unit * stored / _UNIT_STORE_BYTES


def _step_compute_time(problem: Problem, plan: Plan, chip: Chip) -> float:
    operand = chip.multiplies(problem)
    products = max(plan.block_m, 16) * plan.block_n * plan.block_k * bf16_terms(problem)
    matrix = products / (_MATRIX_SHARE * chip.bf16_products * _SPEED_OVER_BF16[operand])
    instructions = 0
    if operand == "bf16":
        instructions = _WIDENING[chip.has_scaled_cores] * plan.block_n * plan.block_k
    elif plan.fused:
        per_element = _QUANTIZING + (_TRANSFORMING if problem.transform_block else 0)
        instructions = per_element * plan.block_m * plan.block_k
    return matrix + instructions / (64 * chip.clocks)
