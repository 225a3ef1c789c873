"""What a plan means on Hopper: its grid, its steps, and what it takes of a multiprocessor."""

from typing import NamedTuple

from mxfp4_linear.planning.problem import Plan, Problem, ceil_div, power_of_two
from mxfp4_linear.planning.staging import bf16_terms

DECODE, STREAM, PIPELINE = "triton_decode", "triton_stream", "triton_pipeline"
FP8 = "triton_fp8"  # the pipeline kernel on the FP8 cores
EXPANDED = "cublas_fp8"  # the weight is written out as E4M3 on every call, and cuBLAS multiplies
ON_FP8_CORES = FP8, EXPANDED
EXPANDING = Plan(EXPANDED, 128, 64, 256)  # its one plan: a program expands 64 rows by 256 columns

MULTIPROCESSORS = 132
SHARED_BYTES = 227 * 1024
REGISTERS = 65536
LOADER_REGISTERS, _LEAST_REGISTERS = 40, 24
BYTES_PER_WEIGHT = 17 / 32
# What a kernel asks L2 for before it may start. More delays its own first loads.
PREFETCH_BYTES = 4 << 20


def shares(problem: Problem, plan: Plan) -> int:
    """The stream kernel's shares of N: as many as give every multiprocessor the same number."""
    turns = ceil_div(ceil_div(problem.n, plan.block_n) * plan.split_k, MULTIPROCESSORS)
    return min(turns * MULTIPROCESSORS // plan.split_k, ceil_div(problem.n, 16))


def programs(problem: Problem, plan: Plan) -> int:
    """Pieces of work. The stream and pipeline kernels' programs may take several in turn."""
    if plan.path == STREAM:
        return shares(problem, plan) * plan.split_k
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def step_width(plan: Plan) -> int:
    """Columns of K in one turn of the loop. With mma.sync each warp has its own block_k."""
    return plan.block_k * {DECODE: plan.warps, STREAM: 4}.get(plan.path, 1)


def steps(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.k, plan.split_k * step_width(plan))


def layers(plan: Plan) -> tuple[int, ...]:
    """A pipeline's tile of tokens as one or two powers of two.

    On the FP8 cores a layer needs its registers twice, so the tallest is two.
    """
    first = min(1 << plan.block_m.bit_length() - 1, 128 if plan.path == FP8 else 256)
    return (first,) if first == plan.block_m else (first, plan.block_m - first)


def parts(plan: Plan) -> int:
    """Of a pipeline's step. Warpgroups beyond one for every 64 features share their columns."""
    return max(16 * plan.warps // plan.block_n, 1) if plan.path == PIPELINE else 1


def groups(plan: Plan) -> int:
    """Into which a pipeline's warpgroups divide a tile's features."""
    return plan.warps // 4 // parts(plan)


def x_bytes(problem: Problem, plan: Plan) -> int:
    """Of one activation, as the GEMM reads it."""
    return 1 if plan.path in ON_FP8_CORES else 2 * bf16_terms(problem)


def stores_by_tma(problem: Problem, plan: Plan) -> bool:
    """It pays for tall tiles on the FP8 cores, and needs rows that are multiples of 16 bytes."""
    is_tall = plan.path == FP8 and len(layers(plan)) > 1
    return is_tall and problem.dtype != "float32" and problem.n % 8 == 0


def shared_bytes(problem: Problem, plan: Plan) -> int:
    x_column = plan.block_m * x_bytes(problem, plan)
    if plan.path == DECODE:
        sums = 4 * plan.warps * plan.block_m * plan.block_n
        return max(plan.stages * step_width(plan) * x_column, sums) + 1024
    if plan.path == STREAM:
        strips = plan.block_n // 16
        column = x_column + 8 * strips + power_of_two(strips) / 2  # x, codes and scales
        sums = 256 * plan.block_m * (power_of_two(strips // 2) + power_of_two(ceil_div(strips, 2)))
        return int(plan.stages * step_width(plan) * column) + sums + 1024
    rings = plan.stages * plan.block_k * (x_column + BYTES_PER_WEIGHT * plan.block_n)
    if stores_by_tma(problem, plan):
        return int(rings) + 2 * plan.block_m * plan.block_n + 1024
    rings += 4 * plan.block_m * plan.block_n * (parts(plan) - 1)
    # The rings stay in use while each warpgroup regroups its results.
    return int(rings) + 1024 * plan.warps + 1024


def registers(problem: Problem, plan: Plan) -> int:
    """An estimate for one thread: the accumulator, the weights in flight, and addresses."""
    sums = 2 if bf16_terms(problem) == 3 else 1  # a step's, beside the total
    if plan.path == DECODE:
        tokens = max(plan.block_m, 8)
        weights = (plan.block_n + 4) * plan.block_k // 96
        x_fragments = tokens + (plan.block_k // 8 if tokens > 8 else 0)
        return 32 + sums * plan.block_n * tokens // 32 + weights + x_fragments
    if plan.path == FP8:
        return 48 + plan.block_n * (plan.block_m + layers(plan)[0]) // (32 * plan.warps)
    for_each_row = 2 * sums * plan.block_m * parts(plan) + plan.block_k
    return 16 + 16 * sums + plan.block_n * for_each_row // (64 * plan.warps)


class RingRegisters(NamedTuple):
    """For each thread of a kernel whose warps have different jobs."""

    at_launch: int
    multiplying: int
    loading: int


def ring_registers(problem: Problem, plan: Plan, loading: int = 0) -> RingRegisters:
    if plan.path == STREAM:
        # Too many for a second program. Given room, the next kernel would put two of its own on a
        # multiprocessor that ends early.
        return RingRegisters(128, 168, LOADER_REGISTERS)
    warpgroups, needed = plan.warps // 4, registers(problem, plan)
    at_launch = warpgroups * (needed + 16) + (loading or LOADER_REGISTERS)
    at_launch = ceil_div(at_launch, 8 * (warpgroups + 1)) * 8
    at_launch = max(at_launch, layers(plan)[0] // 2 + 32)  # ptxas checks wgmma against this
    if plan.block_m * plan.block_n > 64 * 128:
        at_launch += 24  # no second program fits anyway, and Triton 3.9 spills with fewer
    most = REGISTERS // (128 * (warpgroups + 1)) // 8 * 8
    loading = loading or (_LEAST_REGISTERS if at_launch > most else LOADER_REGISTERS)
    at_launch = min(at_launch, most)
    multiplying = (at_launch * (warpgroups + 1) - loading) // warpgroups // 8 * 8
    left = at_launch * (warpgroups + 1) - warpgroups * multiplying
    return RingRegisters(at_launch, multiplying, left if loading == _LEAST_REGISTERS else loading)


def resident_by_registers(problem: Problem, plan: Plan, loading: int = 0) -> int:
    if plan.path == DECODE:
        return REGISTERS // (32 * plan.warps * registers(problem, plan))
    given = ring_registers(problem, plan, loading)
    if plan.path != STREAM and given.multiplying < registers(problem, plan):
        return 0
    return REGISTERS // (32 * (plan.warps + 4) * given.at_launch)


def resident(problem: Problem, plan: Plan, loading: int = 0) -> int:
    """Programs that fit on one multiprocessor at once."""
    by_registers = resident_by_registers(problem, plan, loading)
    return min(SHARED_BYTES // shared_bytes(problem, plan), by_registers)


def first_wave(problem: Problem, plan: Plan) -> int:
    """How many programs can start at once."""
    return MULTIPROCESSORS * resident(problem, plan)


def prefetch(problem: Problem, plan: Plan) -> int:
    """How many tiles of each strip those programs ask L2 for."""
    if plan.path == STREAM:
        rows = problem.n * min(programs(problem, plan), MULTIPROCESSORS) / shares(problem, plan)
    else:
        readers = ceil_div(problem.n, plan.block_n) * plan.split_k
        rows = plan.block_n * min(readers, first_wave(problem, plan))
    return int(PREFETCH_BYTES / (rows * 64 * BYTES_PER_WEIGHT))
