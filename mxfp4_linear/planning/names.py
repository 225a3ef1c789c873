"""The names by which paths, kernels and features are switched off."""

import functools
import itertools
import re
from collections.abc import Iterable

from mxfp4_linear import planning
from mxfp4_linear.planning.amd.chips import ASM, GENERIC, HARDWARE_CONVERSION
from mxfp4_linear.planning.devices import FAMILIES
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS
from mxfp4_linear.planning.problem import STAGING, Problem
from weight_tools.codec import ACTIVATIONS

PRODUCERS = ("rms_norm", "layer_norm", "silu_mul")
_ALIASES = {"aiter": ASM}
# What follows a path in `Plan.name` and in the names of `Projection`.
_KERNEL = re.compile(r"((up|down):)?\d+x\d+x\d+(w\d+s\d+)?(\+fused)?|triton_\w+")


def of_producer(kind: str) -> str:
    return f"fused_{kind}"


def parse(names: Iterable[str]) -> frozenset[str]:
    found = frozenset(_ALIASES.get(name.strip(), name.strip()) for name in names)
    for name in found:
        path, colon, kernel = name.partition(":")
        if path not in _known() or (colon and not _KERNEL.fullmatch(kernel)):
            raise ValueError(
                f"cannot switch off {name!r}: choose from {', '.join([*_ALIASES, *_known()])}, "
                "or name a kernel as a warning or `mxfp4 selftest` does"
            )
    return found


@functools.cache
def _known() -> list[str]:
    gpus = [family for family in FAMILIES if family.name != "cpu"]
    paths = {
        plan.path
        for family, m, activations in itertools.product(gpus, (1, 4096), ACTIVATIONS)
        for plan in planning.planner(family).candidates(Problem(m, 2**14, 2**14, activations))
    }
    features = HARDWARE_CONVERSION, STAGING, *map(of_producer, PRODUCERS)
    return [*sorted({*paths, GENERIC, PAIRS, GROUPED}), *features]
