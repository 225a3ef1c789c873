"""Putting a plain MXFP4 weight into its device's layout, and taking it out again."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends.base import EVERY_PATH
from mxfp4_linear.backends.packed import LayerSpec, PackedExperts, PackedWeight
from mxfp4_linear.notices import info_once, warn_once
from mxfp4_linear.planning import devices
from mxfp4_linear.planning.experts_problem import require_experts_shape
from mxfp4_linear.reference.nonlinearity import Nonlinearity, gate_first, taking_turns
from weight_tools.codec import MXFP4Tensor, require_weight_shape

_PIECE_WEIGHTS = 2**25


def pack(q: MXFP4Tensor, activations: str = "auto", batch_invariant: bool = False) -> PackedWeight:
    """A copy of `q` in the layout of the device it is on, so far with no bias and no transform."""
    if len(q.shape) != 2:
        raise ValueError(f"a linear layer's weight is [N, K], not {list(q.shape)}")
    n, k = q.shape
    require_weight_shape(n, k)
    family, resolved = _destination(activations, q)
    spec = LayerSpec(n, k, family.name, resolved, batch_invariant)
    return _packed(*family.layout.shuffle(q), spec)


def unpack(weight: PackedWeight) -> MXFP4Tensor:
    """The plain MXFP4 weight, on the same device."""
    codes, scales, _, _, spec = weight
    return spec.target.layout.unshuffle(codes, scales, spec.n, spec.k)


def dequantize(weight: PackedWeight) -> Tensor:
    """The fp32 [n, k] weight."""
    codes, scales, _, _, spec = weight
    with torch.cuda.device_of(codes):
        return backends.backend_of(spec.target).dequantize(codes, scales, spec.n, spec.k)


def pack_experts(
    up: MXFP4Tensor,
    down: MXFP4Tensor,
    nonlinearity: Nonlinearity,
    activations: str = "auto",
    batch_invariant: bool = False,
) -> PackedExperts:
    """`pack` for up [E, 2I, H], gate rows first, or [E, I, H] without a gate; and down [E, H, I].

    Each tensor of the result has the experts on its first axis, so that they can be swapped there.
    """
    _, hidden, intermediate = experts_sizes(up.shape, down.shape, nonlinearity)
    if up.codes.device != down.codes.device:
        raise ValueError(f"up is on {up.codes.device} but down on {down.codes.device}: move one")
    family, resolved = _destination(activations, up, down)

    def pack_stack(q: MXFP4Tensor, n: int, k: int, is_gated: bool) -> PackedWeight:
        def shuffle(part: slice) -> tuple[Tensor, Tensor]:
            codes, scales = (
                taking_turns(t[part]) if is_gated else t[part] for t in (q.codes, q.scales)
            )
            return family.layout.shuffle(MXFP4Tensor(codes, scales, torch.Size((len(codes), n, k))))

        spec = LayerSpec(n, k, family.name, resolved, batch_invariant)
        return _packed(*in_pieces(shuffle, q.shape), spec)

    return PackedExperts(
        pack_stack(up, nonlinearity.packed_rows(intermediate), hidden, nonlinearity.is_gated),
        pack_stack(down, hidden, intermediate, False),
        nonlinearity,
    )


def unpack_experts(experts: PackedExperts) -> tuple[MXFP4Tensor, MXFP4Tensor]:
    """The plain MXFP4 (up, down), on the same device."""

    def unpack_stack(weight: PackedWeight, rows: int, is_gated: bool) -> MXFP4Tensor:
        def unshuffle(part: slice) -> tuple[Tensor, Tensor]:
            q = unpack(weight._replace(codes=weight.codes[part], scales=weight.scales[part]))
            codes, scales = (
                gate_first(t, rows // 2) if is_gated else t for t in (q.codes, q.scales)
            )
            return codes, scales

        shape = torch.Size((len(weight.codes), rows, weight.spec.k))
        return MXFP4Tensor(*in_pieces(unshuffle, shape), shape)

    up, down, nonlinearity, _ = experts
    return (
        unpack_stack(up, nonlinearity.rows(down.spec.k), nonlinearity.is_gated),
        unpack_stack(down, down.spec.n, False),
    )


def unpack_expert(experts: PackedExperts, number: int) -> tuple[MXFP4Tensor, MXFP4Tensor]:
    """The plain (up, down) of one expert."""
    up, down = (
        stack._replace(codes=stack.codes[number, None], scales=stack.scales[number, None])
        for stack in (experts.up, experts.down)
    )
    first, second = (
        MXFP4Tensor(q.codes[0], q.scales[0], q.shape[1:])
        for q in unpack_experts(experts._replace(up=up, down=down))
    )
    return first, second


def experts_sizes(
    up: torch.Size, down: torch.Size, nonlinearity: Nonlinearity
) -> tuple[int, int, int]:
    """(E, H, I) of stacks of these shapes, which must agree and be within the limits."""
    if len(down) != 3 or up != (down[0], nonlinearity.rows(down[2]), down[1]):
        raise ValueError(
            f"{nonlinearity.name} experts have up [E, {'2I' if nonlinearity.is_gated else 'I'}, H] "
            f"and down [E, H, I], not {list(up)} and {list(down)}"
        )
    count, hidden, intermediate = down
    require_experts_shape(count, hidden, intermediate, nonlinearity)
    return count, hidden, intermediate


def in_pieces(
    make: Callable[[slice], tuple[Tensor, Tensor]], shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Stacks (codes, scales) from `make` on a few matrices at a time, to keep temporaries small."""
    step = max(_PIECE_WEIGHTS // shape[1:].numel(), 1)
    first = make(slice(step))
    codes, scales = (tensor.new_empty(shape[0], *tensor.shape[1:]) for tensor in first)
    for start in range(0, shape[0], step):
        part = slice(start, start + step)
        codes[part], scales[part] = make(part) if start else first
    return codes, scales


def _packed(codes: Tensor, scales: Tensor, spec: LayerSpec) -> PackedWeight:
    if not scales.is_meta and (unfit := backends.backend_of(spec.target).unfit_path(scales, spec)):
        warn_once(f"a weight of N={spec.n}, K={spec.k} does without {unfit[0]}: {unfit[1]}")
        spec = replace(spec, unfit_for=unfit[0])
    return PackedWeight(codes, scales, None, None, spec)


def _destination(activations: str, *weights: MXFP4Tensor) -> tuple[devices.Family, str]:
    """The family whose kernels take `weights` where they are, and the resolved activations."""
    device = weights[0].codes.device
    family = backends.detect(device)
    resolved = devices.resolve_activations(activations, family)
    if device.type != "meta":
        if activations == "auto":
            info_once(f"activations='auto' is {resolved!r} on {family.name}")
        backend = backends.backend_of(family)
        for q in weights:
            n, k = q.shape[-2:]
            if refusal := _refusal(backend, q, resolved):
                warn_once(f"a weight of N={n}, K={k} takes the slower portable kernel: {refusal}")
                return devices.PORTABLE, resolved
            if slowdown := backend.slowdown(q):
                warn_once(f"a weight of N={n}, K={k} may take a slower path: {slowdown}")
    return family, resolved


def _refusal(backend: backends.Backend, q: MXFP4Tensor, activations: str) -> str | None:
    # Asked at load, so that its checks do not run inside a graph capture.
    if EVERY_PATH in backend.unavailable(q.codes.device, activations):
        return "the device's own kernels failed"
    is_stack = len(q.shape) == 3
    return (is_stack and backend.experts_fault(q.codes.device, activations)) or backend.refusal(q)
