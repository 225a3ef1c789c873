"""vLLM's load-time MXFP4 for the routed experts of an unquantized checkpoint."""

import importlib.util
from typing import Any

from vllm.platforms import current_platform

_ONLINE_MXFP4 = "vllm.model_executor.layers.quantization.online.mxfp4"


def load_time_mxfp4(layer: Any, prefix: str, activations: str) -> tuple[Any, str]:
    """The method for `layer`, or None to leave it unquantized; and a note for the log."""
    if importlib.util.find_spec(_ONLINE_MXFP4) is None:
        return None, "this vLLM has no load-time MXFP4"
    from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    # vLLM's default is W4A4. Unless that is what was asked for, keep the activations as they are.
    is_w4a4 = activations == "mxfp4" or (activations == "auto" and current_platform.supports_mx())
    spec = QuantSpec(weight="mxfp4") if is_w4a4 else QuantSpec(weight="mxfp4", activation=None)
    config = OnlineQuantizationConfig(QuantizationConfigArgs(moe=spec))
    try:
        method = config.get_quant_method(layer, prefix)
    except NotImplementedError as error:
        return None, f"vLLM has no load-time MXFP4 here: {str(error).partition('. ')[0]}"
    if method.mxfp4_backend.name == "EMULATION":
        return None, "vLLM would only emulate MXFP4 experts on this device"
    return method, "quantized at load"
