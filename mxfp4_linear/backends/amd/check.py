"""The check at load: each kernel family runs once on the user's GPU, and must be exactly right.

Warm-up checks far more. This comes first, while a weight can still go to the portable kernel, and
it also guards a layer that is never warmed up.
"""

import importlib.util
from dataclasses import replace

import torch

from mxfp4_linear.backends import withheld
from mxfp4_linear.backends.base import EVERY_PATH
from mxfp4_linear.backends.probes.common import versions
from mxfp4_linear.backends.probes.experts import ExpertsProbe
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.notices import warn_once
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd import asm, gemms
from mxfp4_linear.planning.amd.chips import ASM, DECODE, GENERIC, HARDWARE_CONVERSION, PREFILL, Chip
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.planning.experts import best_of_each_path
from mxfp4_linear.planning.experts_problem import ExpertsProblem, Routing
from mxfp4_linear.planning.problem import NoPath

# Partial tiles in every direction, and three steps of K to split unevenly.
_M, _N, _K = 35, 160, 736
_EXPERTS_SIZES = 5, Routing(top_k=2, experts=3, named=3), 288, 40


def failures(
    chip: Chip, device: torch.device, activations: str, disabled: frozenset[str]
) -> frozenset[str]:
    """The paths and features to do without, besides those `disabled`. Each gets one warning."""
    problem = Problem(_M, _N, _K, activations, bias_dtype="bfloat16", unavailable=disabled)
    probe = LinearProbe(problem, family_named(chip.family), device)

    def fault(path: str, without: set[str]) -> str | None:
        reduced = replace(problem, unavailable=disabled | without)
        plan = _plan(reduced, path, chip)
        return probe.fault(reduced, plan) if plan else None

    missing: set[str] = set()
    if _plan(problem, ASM, chip) and not importlib.util.find_spec("aiter"):
        warn_once(f"AMD's aiter is not installed, so {PREFILL} runs in place of {ASM}")
        missing.add(ASM)
    for path in DECODE, PREFILL, ASM, GENERIC:
        if path == GENERIC and not {DECODE, PREFILL} <= missing | disabled:
            break
        if found := fault(path, missing):
            # Twice, so that a passing fault of some other cause is not laid to the conversions.
            in_software = missing | {HARDWARE_CONVERSION}
            if not fault(path, in_software) and fault(path, missing):
                withheld.report(HARDWARE_CONVERSION, activations, found, "a software quantizer")
                missing = in_software
            else:
                withheld.report(path, activations, found, "the next best path")
                missing.add(path)
    left = replace(problem, unavailable=disabled | missing)
    if not any(_plan(left, path, chip) for path in (DECODE, PREFILL, GENERIC)):
        missing.add(EVERY_PATH)
    return frozenset(missing)


def experts_fault(
    chip: Chip, device: torch.device, activations: str, unavailable: frozenset[str]
) -> str | None:
    """What went wrong on either path, if anything."""
    problem = ExpertsProblem(*_EXPERTS_SIZES, activations, unavailable=unavailable)
    family = family_named(chip.family)
    probe = ExpertsProbe(problem, family, device)
    try:
        plans = best_of_each_path(problem, family)
    except NoPath:
        return "the device's own kernels for experts are switched off"
    for plan in plans:
        if fault := probe.fault(problem, plan):
            failed = f"the kernels for experts failed their check ({plan.path}: {fault})"
            return f"{failed}. Please report this: {versions()}"
    return None


def _plan(problem: Problem, path: str, chip: Chip) -> Plan | None:
    """One that takes as much of the path's code as it can."""
    if path == ASM:
        return next(
            (plan for plan in asm.PLANS if chip.has_scaled_cores and asm.allows(problem, plan)),
            None,
        )
    usable = gemms.usable_tiles(
        problem, chip, lambda tile: tile.path == path and tile.block_m >= 16
    )
    plan = max(usable, key=lambda tile: tile.fused, default=None)
    return plan and replace(plan, split_k=2 if path == DECODE else 1)
