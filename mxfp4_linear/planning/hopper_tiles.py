"""What a plan means on Hopper: its grid, its steps, and what it takes of a multiprocessor."""

from mxfp4_linear.planning.problem import Plan, Problem, ceil_div
from mxfp4_linear.planning.staging import bf16_terms

MMA, WGMMA, CUBLAS = "triton_mma", "triton_wgmma", "cublas"

MULTIPROCESSORS = 132
SHARED_BYTES = 227 * 1024
REGISTERS = 65536
BYTES_PER_WEIGHT = 17 / 32
PREFETCH_BYTES = 12 << 20


def uses_tma(plan: Plan) -> bool:
    return plan.path == WGMMA and plan.block_m >= 64


def programs(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def step_width(plan: Plan) -> int:
    """Columns of K in one turn of the loop. In the mma kernel each warp has its own block_k."""
    return plan.block_k * plan.warps if plan.path == MMA else plan.block_k


def steps(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.k, plan.split_k * step_width(plan))


def shared_bytes(problem: Problem, plan: Plan) -> int:
    per_column = 2 * bf16_terms(problem) * plan.block_m + BYTES_PER_WEIGHT * plan.block_n
    return int(plan.stages * step_width(plan) * per_column) + 2048


def registers(plan: Plan) -> int:
    """An estimate for one thread: the accumulator, one step's decoded weights, and addresses."""
    if plan.path == MMA:
        tokens = max(plan.block_m, 8)
        return 32 + plan.block_n * tokens // 32 + (plan.block_n + tokens) * plan.block_k // 128
    return 32 + plan.block_n * (2 * plan.block_m + plan.block_k) // (64 * plan.warps)


def resident(problem: Problem, plan: Plan) -> int:
    """Programs that fit on one multiprocessor at once."""
    by_registers = REGISTERS // (32 * plan.warps * registers(plan))
    return min(SHARED_BYTES // shared_bytes(problem, plan), by_registers, 64 // plan.warps)


def prefetch(problem: Problem, plan: Plan) -> tuple[int, int]:
    """How many programs start at once, and how many tiles of each strip they ask L2 for."""
    first_wave = MULTIPROCESSORS * resident(problem, plan)
    readers = min(first_wave, ceil_div(problem.n, plan.block_n) * plan.split_k)
    return first_wave, int(PREFETCH_BYTES / (readers * plan.block_n * 64 * BYTES_PER_WEIGHT))
