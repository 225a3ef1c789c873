"""Registers the method, and hooks the steps of SGLang's loader that a method is told nothing of."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.sglang.config import MXFP4Config


@functools.cache
def install() -> None:
    QUANTIZATION_METHODS[NAME] = MXFP4Config
    for target, hook in {
        "loader._initialize_model": _build,
        "loader.resolve_model_shared_experts": _shared_experts,
        "utils.get_model_architecture": _architecture,
    }.items():
        HookRegistry.register(f"sglang.srt.model_loader.{target}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()


def _build(
    original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None
) -> Any:
    if not isinstance(quant_config, MXFP4Config):
        return original(model_config, load_config, quant_config)
    from mxfp4_linear.integrations.sglang.routing import Router

    quant_config.router = router = Router(quant_config, model_config, load_config)
    model = original(model_config, load_config, quant_config)
    router.attach(model)
    return model


def _shared_experts(original: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    """They stay linear layers. Not every model asks the method before it fuses them."""
    if model_config.quantization == NAME:
        return SharedExpertsConfig(fusion_disabled=True)
    return original(model_config, load_config)


def _architecture(original: Callable[..., Any], model_config: Any) -> Any:
    """For a method that it does not know, SGLang would build a Mixtral without routed experts."""
    if model_config.quantization != NAME:
        return original(model_config)
    model_config.quantization = None
    try:
        return original(model_config)
    finally:
        model_config.quantization = NAME
