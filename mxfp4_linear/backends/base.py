"""What a device family must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.backends import withheld
from mxfp4_linear.backends.packed import LayerSpec, PackedExperts, PackedWeight, Route
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from weight_tools.codec import MXFP4Tensor

# run(x, weight, out) fills `out`. x [..., k] and out [..., n] have m rows,
# at least 1; they are not flattened, as a view costs half a launch. They are contiguous, 16-byte
# aligned, under 2 GiB even as fp32, and on the current device. Every call of one runner has the
# same shapes and dtypes.
Runner = Callable[[Tensor, PackedWeight, Tensor], None]
# run(x, route, experts, out), on the same terms. The route's indices are int32 or int64.
ExpertsRunner = Callable[[Tensor, Route, PackedExperts, Tensor], None]

EVERY_PATH = "every path"  # in `unavailable`: weights go to the portable kernel instead


@dataclass(frozen=True)
class Feed:
    """A GEMM that takes activations ready made, so that a fused producer can write them."""

    # x -> room for them: bf16 [terms * m, width], or a pair (codes, scales)
    allocate: Callable[[Tensor], Any]
    # gemm(activations, codes, scales, bias, out)
    gemm: Callable[[Any, Tensor, Tensor, Tensor | None, Tensor], None]
    width: int  # K with its padding
    terms: int = 1
    converts_in_hardware: bool = False
    pdl: bool = False
    whole_rows: bool = False  # a row has one scale, so one program must hold it


class Backend(ABC):
    """Allocation and launch. A module in this package holds one as `BACKEND`."""

    def refusal(self, q: MXFP4Tensor) -> str | None:
        """Why these kernels would be inexact on `q`, which then takes the portable kernel."""
        return None

    def slowdown(self, q: MXFP4Tensor) -> str | None:
        """Why these kernels may be slower on `q` than on other weights of its shape."""
        return None

    def unfit_path(self, scales: Tensor, spec: LayerSpec) -> tuple[str, str] | None:
        """A path that would be inexact on a weight with these packed scales, and why."""
        return None

    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        """What planning must do without. First asked at load, so it may run checks; cache it."""
        return withheld.disabled() | withheld.wrong(device, activations)

    def compute_units(self, device: torch.device) -> int:
        """As `Problem` takes it: 0 unless planning must know that the device has an odd number."""
        return 0

    def failed_checks(self, device: torch.device, activations: str) -> frozenset[str]:
        """What is unavailable because it is broken, and not merely absent."""
        return withheld.wrong(device, activations)

    def experts_fault(self, device: torch.device, activations: str) -> str | None:
        """Why its kernels for experts cannot be trusted. Asked at load, as `unavailable` is."""
        return None

    @abstractmethod
    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        """The fp32 [n, k] weight."""

    def feed(self, problem: Problem, plan: Plan) -> Feed | None:
        """The GEMM of `plan`, for a fused producer."""
        return None

    @abstractmethod
    def runner(self, problem: Problem, plan: Plan) -> Runner:
        """Prepare `plan`. What it compiles may depend on `problem.m` only through the plan."""

    @abstractmethod
    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        """The same for routed experts."""
