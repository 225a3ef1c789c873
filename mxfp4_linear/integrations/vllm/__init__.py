"""The vLLM quantization method `mxfp4_linear`."""

from mxfp4_linear.integrations.serving import NAME


def register() -> None:
    """vLLM's entry point. Every vLLM process calls it, whether or not the method is asked for."""
    from vllm.model_executor.layers.quantization import (
        QUANTIZATION_METHODS,
        register_quantization_config,
    )

    from mxfp4_linear.integrations.vllm.config import MXFP4Config

    if NAME not in QUANTIZATION_METHODS:
        register_quantization_config(NAME)(MXFP4Config)
