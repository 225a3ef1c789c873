"""The device families, by the names that people and drivers give them."""

import math
from dataclasses import dataclass

from weight_tools import auto
from weight_tools.codec import ACTIVATIONS
from weight_tools.layouts import Layout, aiter, cpu, hopper, plain


@dataclass(frozen=True)
class Family:
    name: str  # also the name of its table in configs/
    products: tuple[str, ...]
    module: str  # of its planner in planning/, and of its backend in backends/
    layout: Layout
    has_scaled_cores: bool = False  # it multiplies quantized activations faster than bf16
    bf16_tokens: float = 0  # up to so many, it multiplies every `activations` as bf16


PORTABLE = Family(
    "portable", ("a100", "l4", "l40s", "b200", "mi250x"), "portable", plain, bf16_tokens=math.inf
)
FAMILIES = (
    Family("gfx950", ("mi355x", "mi350x"), "gfx950", aiter, has_scaled_cores=True),
    Family("gfx942", ("mi300x", "mi325x"), "gfx942", aiter),
    Family("sm90", ("h100", "h200"), "hopper", hopper, bf16_tokens=128),
    Family("cpu", (), "cpu", cpu),
    PORTABLE,
)
BY_NAME = {name: family for family in FAMILIES for name in (family.name, *family.products)}


def family_named(device: str) -> Family:
    """The family of a product or architecture, in any letter case."""
    family = BY_NAME.get(architecture_of(str(device)))
    if family is None:
        raise ValueError(f"unknown device {device!r}: choose from {', '.join(BY_NAME)}")
    return family


def architecture_of(name: str) -> str:
    """ROCm appends feature flags, as in "gfx950:sramecc+:xnack-"."""
    return name.partition(":")[0].strip().lower()


def sharing_plans(activations: str, m: int, family: Family) -> tuple[str, ...]:
    """Those whose GEMM takes operands of the same format, so that a plan carries over."""
    if m <= family.bf16_tokens:
        return ACTIVATIONS
    quantized = tuple(each for each in ACTIVATIONS if each != "bf16")
    return quantized if family.bf16_tokens and activations in quantized else (activations,)


def resolve_activations(activations: str, family: Family) -> str:
    """For a lone layer, to which nothing was fitted."""
    return auto.resolve(activations, family.has_scaled_cores)
