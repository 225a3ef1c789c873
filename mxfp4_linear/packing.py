"""Putting a plain MXFP4 weight into its device's layout, and taking it out again."""

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends.base import EVERY_PATH
from mxfp4_linear.notices import info_once, warn_once
from mxfp4_linear.packed import LayerSpec, PackedWeight
from mxfp4_linear.planning import devices
from weight_tools.codec import MXFP4Tensor, require_weight_shape


def pack(q: MXFP4Tensor, activations: str = "auto", batch_invariant: bool = False) -> PackedWeight:
    """A copy of `q` in the layout of the device it is on, so far with no bias and no transform."""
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
    spec = LayerSpec(n, k, family.name, resolved, batch_invariant)
    return PackedWeight(*family.layout.shuffle(q), None, None, spec)


def unpack(weight: PackedWeight) -> MXFP4Tensor:
    """The plain MXFP4 weight, on the same device."""
    codes, scales, _, _, spec = weight
    return spec.target.layout.unshuffle(codes, scales, spec.n, spec.k)


def dequantize(weight: PackedWeight) -> Tensor:
    """The fp32 [n, k] weight."""
    codes, scales, _, _, spec = weight
    with torch.cuda.device_of(codes):
        return backends.backend_of(spec.target).dequantize(codes, scales, spec.n, spec.k)


def _refusal(backend: backends.Backend, q: MXFP4Tensor, activations: str) -> str | None:
    # Asked at load, so that its checks do not run inside a graph capture.
    is_broken = EVERY_PATH in backend.unavailable(q.codes.device, activations)
    return "the device's own kernels failed" if is_broken else backend.refusal(q)
