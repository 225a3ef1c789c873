"""A weight in its device's layout, with all that an op needs to multiply by it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mxfp4_linear.planning import devices


@dataclass(frozen=True)
class LayerSpec:
    """All that an op must know of a packed weight besides its tensors."""

    n: int
    k: int
    family: str  # whose layout the tensors are in
    activations: str  # never "auto"
    batch_invariant: bool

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
        layer = spec.n, spec.k, spec.family, spec.activations, spec.batch_invariant
        return self.codes, self.scales, self.bias, self.transform, *layer


SCHEMA = (
    "Tensor codes, Tensor scales, Tensor? bias, Tensor? transform, int n, int k, "
    "str family, str activations, bool batch_invariant"
)


def unflatten(*arguments: object) -> PackedWeight:
    """The inverse of `PackedWeight.flatten`."""
    codes, scales, bias, transform, *layer = arguments
    return PackedWeight(codes, scales, bias, transform, LayerSpec(*layer))  # type: ignore[arg-type]
