"""What a planner is asked, and what it answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from weight_tools.codec import require_weight_shape

DTYPES = ("bfloat16", "float16", "float32")

# In `Problem.unavailable`: transform and quantize the activations in plain torch.
STAGING = "staging"

Evidence = Literal["timed", "published", "modelled"]


class NoPath(ValueError):
    """Every plan that could solve a problem is unavailable."""


@dataclass(frozen=True)
class Problem:
    """x [m, k] times the transpose of a weight [n, k]. Sizes are in elements, before padding."""

    m: int
    n: int
    k: int
    activations: str = "bf16"
    dtype: str = "bfloat16"  # of x and of the result
    bias_dtype: str | None = None
    transform_block: int = 0  # 0 without a transform
    batch_invariant: bool = False
    unavailable: frozenset[str] = frozenset()  # paths, kernels or features to do without
    compute_units: int = 0  # of a device that has fewer or more than its family's usual

    def __post_init__(self) -> None:
        if self.m < 0:
            raise ValueError(f"M cannot be negative, got {self.m}")
        require_weight_shape(self.n, self.k)
        if self.dtype not in DTYPES:
            raise ValueError(f"the input must be one of {', '.join(DTYPES)}, not {self.dtype}")

    def withholds(self, plan: "Plan") -> bool:
        """A fused plan needs its tile's other form too, after a producer."""
        names = (plan.path, plan.name, plan.tile.name) if self.unavailable else ()
        return not self.unavailable.isdisjoint(names)


@dataclass(frozen=True)
class Plan:
    """A path and its tile. Plans that run the same kernels are equal, whatever their source."""

    path: str
    block_m: int = 0
    block_n: int = 0
    block_k: int = 0
    split_k: int = 1  # programs that share K; a second kernel sums their fp32 partials
    warps: int = 0
    stages: int = 0
    fused: bool = False  # activations are quantized inside the GEMM, not by a kernel before it
    source: Literal["table", "model"] = field(default="model", compare=False)
    evidence: Evidence = field(default="modelled", compare=False)

    @property
    def tile(self) -> "Plan":
        """Neither split nor fused."""
        return replace(self, split_k=1, fused=False)

    @property
    def name(self) -> str:
        """Of its GEMM kernel, as in "triton_decode:16x32x256w4s2"."""
        launch = f"w{self.warps}s{self.stages}" if self.warps else ""
        sizes = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{self.path}:{sizes}{launch}{'+fused' if self.fused else ''}"


class Planner(Protocol):
    """One device family's knowledge. None of it needs the device."""

    def candidates(self, problem: Problem, /) -> Iterable[Plan]:
        """Plans worth considering. Those that `allows` rejects are dropped by the caller."""

    def every_tile(self) -> Iterable[Plan]:
        """One plan for each tile that `allows` takes for some problem. `selftest` runs them."""

    def allows(self, problem: Problem, plan: Plan, /) -> bool:
        """Whether `plan`, which may come from a user's table, solves `problem` correctly."""

    def cost(self, problem: Problem, plan: Plan, /) -> float:
        """Modelled microseconds; infinite for a plan that the tuner should not pick either."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << (size - 1).bit_length()
