"""The backend of gfx950 and gfx942: one copy of the weights in aiter's layout, for every path."""

import functools
import importlib.util

import torch
from torch import Tensor

from mxfp4_linear.backends import experts, steps
from mxfp4_linear.backends.amd import check, check_experts, launches
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Feed, Runner
from mxfp4_linear.kernels.amd.layout import read_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM, Chip
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem


class AmdBackend(Backend):
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.failures: dict[tuple[torch.device, str], frozenset[str]] = {}
        self.experts_faults: dict[tuple[torch.device, str], str | None] = {}

    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        if (device, activations) not in self.failures:
            self.failures[device, activations] = check.failures(self.chip, device, activations)
        return self.failures[device, activations]

    def failed_checks(self, device: torch.device, activations: str) -> frozenset[str]:
        absent = set() if importlib.util.find_spec("aiter") else {ASM}
        return self.unavailable(device, activations) - absent

    def experts_fault(self, device: torch.device, activations: str) -> str | None:
        if (device, activations) not in self.experts_faults:
            fault = check_experts.fault(self, self.chip, device, activations)
            self.experts_faults[device, activations] = fault
        return self.experts_faults[device, activations]

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        out = codes.new_empty(n, k, dtype=torch.float32)
        steps.dequantizer(read_tile, n, k)(codes, scales, out)
        return out

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        return launches.feed(problem, plan, self.chip)

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        return launches.runner(problem, plan, self.chip)

    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        return experts.runner(problem, plan, functools.partial(launches.projector, chip=self.chip))
