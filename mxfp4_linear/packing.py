"""Putting a plain MXFP4 weight into its device's layout, and taking it out again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends.base import EVERY_PATH
from mxfp4_linear.notices import info_once, warn_once
from mxfp4_linear.planning import devices
from weight_tools.codec import MXFP4Tensor, require_weight_shape


@dataclass(frozen=True)
class LayerSpec:
    """All that the op must know of a packed weight besides its tensors."""

    n: int
    k: int
    family: str  # whose layout the tensors are in
    activations: str  # never "auto"
    batch_invariant: bool

    @property
    def target(self) -> devices.Family:
        return devices.family_named(self.family)


def pack(
    q: MXFP4Tensor, activations: str = "auto", batch_invariant: bool = False
) -> tuple[Tensor, Tensor, LayerSpec]:
    """New tensors (codes, scales) that hold `q` in the layout of the device it is on."""
    if len(q.shape) != 2:
        raise ValueError(f"a linear layer's weight is [N, K], not {list(q.shape)}")
    n, k = q.shape
    require_weight_shape(n, k)
    device = q.codes.device
    family = backends.detect(device)
    resolved = devices.resolve_activations(activations, family)
    if device.type != "meta":
        if activations == "auto":
            info_once(f"activations='auto' is {resolved!r} on {family.name}")
        if refusal := _refusal(backends.backend_of(family), q, resolved):
            warn_once(f"a weight of N={n}, K={k} takes the slower portable kernel: {refusal}")
            family = devices.PORTABLE
    return *family.layout.shuffle(q), LayerSpec(n, k, family.name, resolved, batch_invariant)


def unpack(codes: Tensor, scales: Tensor, spec: LayerSpec) -> MXFP4Tensor:
    """The plain MXFP4 weight, on the same device."""
    return spec.target.layout.unshuffle(codes, scales, spec.n, spec.k)


def dequantize(codes: Tensor, scales: Tensor, spec: LayerSpec) -> Tensor:
    """The fp32 [n, k] weight."""
    with torch.cuda.device_of(codes):
        return backends.backend_of(spec.target).dequantize(codes, scales, spec.n, spec.k)


def _refusal(backend: backends.Backend, q: MXFP4Tensor, activations: str) -> str | None:
    # Asked at load, so that its checks do not run inside a graph capture.
    is_broken = EVERY_PATH in backend.unavailable(q.codes.device, activations)
    return "the device's own kernels failed" if is_broken else backend.refusal(q)
