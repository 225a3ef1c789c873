"""What a plan means on Hopper: its grid, its steps, and what it takes of a multiprocessor."""

from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

DECODE, PIPELINE = "triton_decode", "triton_pipeline"

MULTIPROCESSORS = 132
SHARED_BYTES = 227 * 1024
REGISTERS = 65536
LOADER_REGISTERS = 40
BYTES_PER_WEIGHT = 17 / 32
# What a kernel asks L2 for before it may start. More delays its own first loads.
PREFETCH_BYTES = 4 << 20


def programs(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def step_width(plan: Plan) -> int:
    """Columns of K in one turn of the loop. In the decode kernel each warp has its own block_k."""
    return plan.block_k * plan.warps if plan.path == DECODE else plan.block_k


def steps(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.k, plan.split_k * step_width(plan))


def shared_bytes(problem: Problem, plan: Plan) -> int:
    x_column = 2 * bf16_terms(problem) * plan.block_m
    if plan.path == DECODE:
        sums = 4 * plan.warps * plan.block_m * plan.block_n
        return max(plan.stages * step_width(plan) * x_column, sums) + 1024
    rings = plan.stages * plan.block_k * (x_column + BYTES_PER_WEIGHT * plan.block_n)
    # The rings stay in use while each warpgroup regroups its results.
    return int(rings) + 1024 * plan.warps + 1024


def registers(plan: Plan) -> int:
    """An estimate for one thread: the accumulator, the weights in flight, and addresses."""
    if plan.path == DECODE:
        tokens = max(plan.block_m, 8)
        weights = (plan.block_n + 4) * plan.block_k // 96
        x_fragments = tokens + (plan.block_k // 8 if tokens > 8 else 0)
        return 32 + plan.block_n * tokens // 32 + weights + x_fragments
    return 32 + plan.block_n * (2 * plan.block_m + plan.block_k) // (64 * plan.warps)


def pipeline_registers(plan: Plan) -> tuple[int, int]:
    """For each thread of the pipeline: at launch, and in a warpgroup that multiplies."""
    groups = plan.warps // 4
    at_launch = ceil_div(groups * (registers(plan) + 16) + LOADER_REGISTERS, 8 * (groups + 1)) * 8
    at_launch = max(at_launch, plan.block_m // 2 + 32)  # ptxas checks wgmma against this
    at_launch = min(at_launch, REGISTERS // (128 * (groups + 1)) // 8 * 8)
    return at_launch, (at_launch * (groups + 1) - LOADER_REGISTERS) // groups // 8 * 8


def resident_by_registers(plan: Plan) -> int:
    if plan.path == PIPELINE:
        return REGISTERS // (32 * (plan.warps + 4) * pipeline_registers(plan)[0])
    return REGISTERS // (32 * plan.warps * registers(plan))


def resident(problem: Problem, plan: Plan) -> int:
    """Programs that fit on one multiprocessor at once."""
    return min(SHARED_BYTES // shared_bytes(problem, plan), resident_by_registers(plan))


def prefetch(problem: Problem, plan: Plan) -> tuple[int, int]:
    """How many programs start at once, and how many tiles of each strip they ask L2 for."""
    first_wave = MULTIPROCESSORS * resident(problem, plan)
    readers = min(first_wave, ceil_div(problem.n, plan.block_n) * plan.split_k)
    return first_wave, int(PREFETCH_BYTES / (readers * plan.block_n * 64 * BYTES_PER_WEIGHT))
