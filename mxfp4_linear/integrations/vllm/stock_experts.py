"""Routed experts that vLLM's own methods run."""

import importlib.util
from typing import Any

from torch import Tensor

from weight_tools.model.entries import Entry

_SLOTS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
_ONLINE_MXFP4 = "vllm.model_executor.layers.quantization.online.mxfp4"


def load_time_mxfp4(layer: Any, prefix: str, activations: str) -> tuple[Any, str]:
    """The method for `layer`, or None to leave it unquantized; and a note for the log."""
    if importlib.util.find_spec(_ONLINE_MXFP4) is None:
        return None, "this vLLM has no load-time MXFP4"
    from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Static

    # vLLM's default is W4A4. Unless that is what was asked for, keep the activations as they are.
    if activations == "mxfp4":
        spec = QuantSpec(weight=kMxfp4Static)
    else:
        spec = QuantSpec(weight="mxfp4", activation=None)
    if spec.weight != kMxfp4Static:  # as in vLLM 0.32, which reads that None as its default too
        return None, "this vLLM's load-time MXFP4 would round activations to 4 bits"
    config = OnlineQuantizationConfig(QuantizationConfigArgs(moe=spec))
    try:
        method = config.get_quant_method(layer, prefix)
    except NotImplementedError as error:
        return None, f"vLLM has no load-time MXFP4 here: {str(error).partition('. ')[0]}"
    if method.mxfp4_backend.name == "EMULATION":
        return None, "vLLM would only emulate MXFP4 experts on this device"
    return method, "quantized at load"


def needs_handing(entry: Entry) -> bool:
    """A model whose own checkpoints stack their experts may skip single ones in silence."""
    return not entry.matrix.stack and (entry.matrix.is_mxfp4 or not entry.stock_can_load)


def hand_over(layer: Any, entry: Entry, key: str, tensor: Tensor) -> None:
    """Give one expert's tensor straight to the parameter of vLLM's method."""
    assert entry.expert is not None
    stack, shard = _SLOTS[entry.expert.part]
    parameter = getattr(layer, f"{stack}_{key.rpartition('.')[2]}", None)
    if parameter is None:
        raise ValueError(f"vLLM's {type(layer.quant_method).__name__} cannot take {key}")
    moe = layer.moe_config
    shard = "w1" if shard == "w3" and not moe.is_act_and_mul else shard
    # Load balancing starts with spare places that repeat the first experts.
    for place in range(entry.expert.number, moe.num_experts, moe.num_logical_experts):
        parameter.weight_loader(parameter, tensor, key, shard, place)
