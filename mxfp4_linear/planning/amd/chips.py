"""The two chips, and the names of what runs on them."""

from dataclasses import dataclass

from mxfp4_linear.planning.problem import STAGING, Plan, Problem
from weight_tools.layouts import aiter, plain

DECODE, PREFILL, ASM, GENERIC = "triton_decode", "triton_prefill", "aiter_asm", "triton_generic"
# In `Problem.unavailable`: quantize with plain arithmetic instead of the conversion instructions.
HARDWARE_CONVERSION = "hardware_conversion"


@dataclass(frozen=True)
class Chip:
    """Rates are AMD's published peaks, per microsecond."""

    family: str
    has_scaled_cores: bool  # matrix cores that take MXFP4 and MXFP8, and conversions for both
    compute_units: int  # of the whole GPU
    lds_bytes: int  # of one unit
    clocks: float
    memory_bytes: float
    bf16_products: float  # of one unit

    def multiplies(self, problem: Problem, plan: Plan) -> str:
        """The format in which activations reach the matrix cores."""
        is_scaled = self.has_scaled_cores and plan.path != GENERIC
        return problem.activations if is_scaled and STAGING not in problem.unavailable else "bf16"

    def units(self, problem: Problem) -> int:
        return problem.compute_units or self.compute_units


MI355X = Chip(
    "gfx950", True, 256, 160 * 1024, clocks=2400, memory_bytes=8e6, bf16_products=2048 * 2400
)
MI300X = Chip(
    "gfx942", False, 304, 64 * 1024, clocks=2100, memory_bytes=5.3e6, bf16_products=1024 * 2100
)


def padded_n(problem: Problem) -> int:
    return plain.round_up(problem.n, aiter.N_MULTIPLE)


def padded_k(problem: Problem) -> int:
    return plain.round_up(problem.k, aiter.K_MULTIPLE)
