"""What the cost models of all AMD kernels charge for, in microseconds.

No measurement of ours backs them. Launches and trips to memory cost what they do in AMD's
published times for aiter's ASM, and the rest comes from the chips' published peaks.
"""

from typing import NamedTuple

from mxfp4_linear.planning.amd.chips import Chip, padded_k, padded_n
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms, needs_staging

LAUNCH, TRIP = 3.0, 0.7
ELEMENT_BYTES = {"mxfp4": 0.5, "mxfp8": 1, "bf16": 2}
WEIGHT_BYTES = 1 / 2 + 1 / 32
REREAD_SHARE = 0.4  # what weights cost from the last cache, against from memory
SIMDS, SIMD_REGISTERS = 4, 512  # of a compute unit, and for each lane of a SIMD
_UNIT_MEMORY_BYTES, _UNIT_CACHE_BYTES, _UNIT_STORE_BYTES = 48e3, 120e3, 12e3  # in a microsecond
_MEMORY_SHARE = 0.75  # of the peak rate
_MATRIX_SHARE = 0.45  # likewise; AMD's ASM reaches about half
_SPEED_OVER_BF16 = {"mxfp4": 4, "mxfp8": 2, "bf16": 1}


class Program(NamedTuple):
    """The work of one program of a GEMM."""

    trips: float  # to memory, that it waits through one after another
    weight_bytes: float  # from memory
    cached_bytes: float  # from L2
    computing: float  # microseconds of a whole unit
    fitting: int  # how many such programs a unit holds at once


def working_time(problem: Problem, plan: Plan, chip: Chip, program: Program, count: int) -> float:
    """Of a GEMM with `count` such programs, if the rate of the whole memory were no limit."""
    on_a_unit = ceil_div(count, chip.units(problem))
    waiting = ceil_div(on_a_unit, program.fitting) * program.trips * TRIP
    loading = program.weight_bytes / _UNIT_MEMORY_BYTES + program.cached_bytes / _UNIT_CACHE_BYTES
    stored = min(plan.block_m, problem.m) * plan.block_n * (4 if plan.split_k > 1 else 2)
    loop = overlapped(waiting, on_a_unit * loading, on_a_unit * program.computing)
    return loop + on_a_unit * stored / _UNIT_STORE_BYTES


def matrix_time(problem: Problem, plan: Plan, chip: Chip) -> float:
    """Of one step of a tile, on a whole unit."""
    products = max(plan.block_m, 16) * plan.block_n * plan.block_k * bf16_terms(problem)
    speed = _SPEED_OVER_BF16[chip.multiplies(problem, plan)]
    return products / (_MATRIX_SHARE * chip.bf16_products * speed)


def vector_time(operations: float, chip: Chip) -> float:
    """Of so many operations on one lane's word, on a whole unit."""
    return operations / (64 * chip.clocks)


def x_bytes(problem: Problem, plan: Plan, chip: Chip) -> float:
    """What a GEMM reads for one activation."""
    stored = "bf16" if plan.fused else chip.multiplies(problem, plan)
    return ELEMENT_BYTES[stored] * bf16_terms(problem)


def staging_time(problem: Problem, plan: Plan, chip: Chip) -> float:
    """Of the kernel that prepares the activations, if `plan` has one."""
    if plan.fused or not needs_staging(problem):
        return 0
    return LAUNCH + memory_time((2 + x_bytes(problem, plan, chip)) * problem.m * problem.k, chip)


def weight_bytes(problem: Problem) -> float:
    return padded_n(problem) * padded_k(problem) * WEIGHT_BYTES


def memory_time(size: float, chip: Chip) -> float:
    return size / (_MEMORY_SHARE * chip.memory_bytes)


def overlapped(*times: float) -> float:
    """They overlap, but not perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))
