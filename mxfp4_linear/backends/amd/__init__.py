"""The backend of gfx950 and gfx942: one copy of the weights in aiter's layout, for every path."""

import functools
import importlib.util

import torch
from torch import Tensor

from mxfp4_linear.backends import experts, steps, withheld
from mxfp4_linear.backends.amd import check, launches
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Feed, Runner
from mxfp4_linear.backends.launch import multiprocessors
from mxfp4_linear.kernels.amd.layout import read_tile
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM, Chip
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem

_Checked = tuple[torch.device, str, frozenset[str]]


class AmdBackend(Backend):
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        # What the checks at load found, by device, activations and what was withheld from them.
        self.failures: dict[_Checked, frozenset[str]] = {}
        self.experts_faults: dict[_Checked, str | None] = {}

    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        return super().unavailable(device, activations) | self._at_load(device, activations)

    def compute_units(self, device: torch.device) -> int:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            count = multiprocessors()
        return 0 if count == self.chip.compute_units else count

    def failed_checks(self, device: torch.device, activations: str) -> frozenset[str]:
        absent = set() if importlib.util.find_spec("aiter") else {ASM}
        at_load = self._at_load(device, activations) - absent
        return super().failed_checks(device, activations) | at_load

    def experts_fault(self, device: torch.device, activations: str) -> str | None:
        key = device, activations, self.unavailable(device, activations)
        if key not in self.experts_faults:
            self.experts_faults[key] = check.experts_fault(self.chip, *key)
        return self.experts_faults[key]

    def _at_load(self, device: torch.device, activations: str) -> frozenset[str]:
        key = device, activations, withheld.disabled()
        if key not in self.failures:
            self.failures[key] = check.failures(self.chip, *key)
        return self.failures[key]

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
