"""What a plan means on Hopper: its grid, its steps, and what it takes of a multiprocessor."""

from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

WGMMA, PIPELINE = "triton_wgmma", "triton_pipeline"

DECODE = "triton_decode"
EARLY = False
MULTIPROCESSORS = 132
SHARED_BYTES = 227 * 1024
REGISTERS = 65536
LOADER_REGISTERS = 40
BYTES_PER_WEIGHT = 17 / 32
PREFETCH_BYTES = 8 << 20


def uses_tma(plan: Plan) -> bool:
    return plan.path == WGMMA and plan.block_m >= 64


def programs(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def step_width(plan: Plan) -> int:
    """Columns of K in one turn of the loop. In the mma kernel each warp has its own block_k."""
    return plan.block_k * plan.warps if plan.path == DECODE else plan.block_k


def steps(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.k, plan.split_k * step_width(plan))


def shared_bytes(problem: Problem, plan: Plan) -> int:
    if plan.path == DECODE:
        x_buffers = 4 * bf16_terms(problem) * plan.block_m * step_width(plan)
        return max(x_buffers, 4 * plan.warps * plan.block_m * plan.block_n) + 1024
    per_column = 2 * bf16_terms(problem) * plan.block_m + BYTES_PER_WEIGHT * plan.block_n
    # The pipeline's rings stay in use while its warpgroups transpose their results.
    other = 2048 * plan.warps if plan.path == PIPELINE else 0
    return int(plan.stages * step_width(plan) * per_column) + other + 1024


def registers(plan: Plan) -> int:
    """An estimate for one thread: the accumulator, one step's decoded weights, and addresses."""
    if plan.path == DECODE:
        tokens = max(plan.block_m, 8)
        return 32 + plan.block_n * tokens // 32 + (plan.block_n + 4) * plan.block_k // 96 + tokens
    return 32 + plan.block_n * (2 * plan.block_m + plan.block_k) // (64 * plan.warps)


def pipeline_registers(plan: Plan) -> tuple[int, int]:
    """For each thread of the pipeline: at launch, and in a warpgroup that multiplies."""
    groups = plan.warps // 4
    at_launch = ceil_div(groups * (registers(plan) + 16) + LOADER_REGISTERS, 8 * (groups + 1)) * 8
    at_launch = max(at_launch, plan.block_m // 2 + 32)  # ptxas checks wgmma against this
    at_launch = min(at_launch, REGISTERS // (128 * (groups + 1)) // 8 * 8)
    return at_launch, (at_launch * (groups + 1) - LOADER_REGISTERS) // groups // 8 * 8


def resident(problem: Problem, plan: Plan) -> int:
    """Programs that fit on one multiprocessor at once."""
    if plan.path == PIPELINE:
        by_registers = REGISTERS // (32 * (plan.warps + 4) * pipeline_registers(plan)[0])
    else:
        by_registers = REGISTERS // (32 * plan.warps * registers(plan))
    return min(SHARED_BYTES // shared_bytes(problem, plan), by_registers, 64 // plan.warps)


def prefetch(problem: Problem, plan: Plan) -> tuple[int, int]:
    """How many programs start at once, and how many tiles of each strip they ask L2 for."""
    first_wave = MULTIPROCESSORS * max(resident(problem, plan), 1)
    readers = min(first_wave, ceil_div(problem.n, plan.block_n) * plan.split_k)
    return first_wave, int(PREFETCH_BYTES / (readers * plan.block_n * 64 * BYTES_PER_WEIGHT))
