"""A weight in its device's layout, with all that an op needs to multiply by it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_linear.planning import devices
from mxfp4_linear.reference.nonlinearity import Nonlinearity

Signature = tuple[torch.Size, torch.dtype, torch.device]  # what a plan knows of a tensor


@dataclass(frozen=True)
class LayerSpec:
    """All that an op must know of a packed weight besides its tensors."""

    n: int
    k: int
    family: str  # whose layout the tensors are in
    activations: str  # never "auto"
    batch_invariant: bool
    unfit_for: str = ""  # a path that would be inexact on these values

    @property
    def unavailable(self) -> frozenset[str]:
        return frozenset([self.unfit_for] if self.unfit_for else [])

    @property
    def target(self) -> devices.Family:
        return devices.family_named(self.family)


class PackedWeight(NamedTuple):
    """An [n, k] matrix, or a stack of them, whose codes, scales and bias have a leading axis."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    transform: Tensor | None
    spec: LayerSpec

    def flatten(self) -> tuple[object, ...]:
        """The arguments that stand for it in a torch op, as `SCHEMA` names them."""
        spec = self.spec
        layer = spec.n, spec.k, spec.family, spec.activations, spec.batch_invariant, spec.unfit_for
        return self.codes, self.scales, self.bias, self.transform, *layer


SCHEMA = (
    "Tensor codes, Tensor scales, Tensor? bias, Tensor? transform, int n, int k, "
    "str family, str activations, bool batch_invariant, str unfit_for"
)


def unflatten(*arguments: Any) -> PackedWeight:
    """The inverse of `PackedWeight.flatten`."""
    codes, scales, bias, transform, *layer = arguments
    return PackedWeight(codes, scales, bias, transform, LayerSpec(*layer))


class PackedExperts(NamedTuple):
    """Two stacks. In `up`, gate and up rows take turns; its bias has the gate's half first."""

    up: PackedWeight
    down: PackedWeight
    nonlinearity: Nonlinearity
    weights_on_input: bool = False

    def flatten(self) -> tuple[object, ...]:
        """The arguments that stand for it in a torch op, as `EXPERTS_SCHEMA` names them."""
        return *self.up.flatten(), *self.down.flatten(), *self.nonlinearity, self.weights_on_input


_PARAMETERS = [parameter.split() for parameter in SCHEMA.split(", ")]
EXPERTS_SCHEMA = (
    "".join(f"{kind} {stack}_{name}, " for stack in ("up", "down") for kind, name in _PARAMETERS)
    + "str nonlinearity, float alpha, float beta, float limit, bool weights_on_input"
)


def unflatten_experts(*arguments: Any) -> PackedExperts:
    """The inverse of `PackedExperts.flatten`."""
    count = len(_PARAMETERS)
    up, down = unflatten(*arguments[:count]), unflatten(*arguments[count : 2 * count])
    return PackedExperts(up, down, Nonlinearity(*arguments[2 * count : -1]), arguments[-1])


class Route(NamedTuple):
    """Where each token goes: what the router gave, and where its experts are."""

    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None
