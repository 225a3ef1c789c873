"""What the ops share: each distinct call is checked and planned once, and remembered."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends.packed import LayerSpec, Signature
from mxfp4_linear.notices import warn_once
from mxfp4_linear.planning import devices, tables

# Longer inputs are cut into launches whose tensors stay under 2 GiB, the reach of a 32-bit offset.
LAUNCH_ELEMENTS = 2**29 - 1
LAUNCH_ROWS = 2**18  # a grid may have only 65,535 tiles along its second axis

Prepared = TypeVar("Prepared")


@functools.lru_cache(maxsize=32768)
def _remembered(prepare: Callable[..., Any], *key: Any) -> Any:
    return prepare(*key)


def once_for_each_call(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Keep what `prepare` returns for each set of arguments, until `forget`."""
    return functools.partial(_remembered, prepare)


def forget() -> None:
    """For when plans may have changed."""
    _remembered.cache_clear()


def signature(tensor: Tensor | None) -> Signature | None:
    """What a plan depends on, as a key that does not keep the tensor alive."""
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def like(signature: Signature | None) -> Tensor | None:
    if signature is None:
        return None
    return torch.empty(signature[0], dtype=signature[1], device="meta")


def autocast(x: Tensor) -> Tensor:
    """`x` as nn.Linear would take it under torch.autocast."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and _is_cast(x):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _is_cast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_device(
    spec: LayerSpec, device: torch.device, weight_device: torch.device, *others: Signature | None
) -> None:
    """Refuse a call whose tensors are not all on the device that the weight is packed for."""
    for other in weight_device, *(operand[2] for operand in others if operand):
        if other != device:
            raise ValueError(f"the input is on {device} but the layer is on {other}: move one")
    here = backends.detect(device).name
    if spec.family != here and not (spec.family == devices.PORTABLE.name and device.type == "cuda"):
        raise ValueError(
            f"the weight is packed for {spec.family} but sits on {here}: "
            "move the layer with .to(device), not its buffers one by one"
        )
    own = tables.in_force()
    if own.own and own.own.device != here:
        warn_once(f"{own.path} is tuned for {own.own.device}, so it is not used on {here}")
