"""Packed weights as parameters of a server's layers."""

from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.backends.packed import LayerSpec, PackedExperts, PackedWeight
from mxfp4_linear.integrations.serving.guard import NoWeight
from mxfp4_linear.ops import linear as linear_op

OF_A_STACK = ("codes", "scales", "bias")


def hold_linear(layer: nn.Module, weight: PackedWeight, guard_dtype: torch.dtype) -> None:
    for name in "codes", "scales", "transform":
        tensor = getattr(weight, name)
        parameter = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
        layer.register_parameter(name, parameter)
    layer.register_parameter("weight", NoWeight.on(weight.codes.device, guard_dtype))


def held_linear(layer: Any, bias: Tensor | None, spec: LayerSpec) -> PackedWeight:
    return PackedWeight(layer.codes, layer.scales, bias, layer.transform, spec)


def run_linear(x: Tensor, weight: PackedWeight, padding: tuple[int, int]) -> Tensor:
    """`padding` is that of the shard's `Columns`."""
    return linear_op.linear(x if padding == (0, 0) else nn.functional.pad(x, padding), weight)


def hold_experts(layer: nn.Module, new: PackedExperts, weights_on_input: bool) -> PackedExperts:
    """`new`, made of the parameters."""
    up, down = _hold_stack(layer, "up", new.up), _hold_stack(layer, "down", new.down)
    return PackedExperts(up, down, new.nonlinearity, weights_on_input)


def _hold_stack(layer: nn.Module, stack: str, weight: PackedWeight) -> PackedWeight:
    held = {}
    for name in OF_A_STACK:
        if (tensor := getattr(weight, name)) is not None:
            held[name] = nn.Parameter(tensor, requires_grad=False)
            layer.register_parameter(f"{stack}_{name}", held[name])
    return weight._replace(**held)  # type: ignore[arg-type]
