"""Puts our stream of tensors between vLLM's loader and the model, and checks that all arrived.

A quantization method is told of layers only, never of the model. So the loader's `load_weights` is
wrapped, once, and passes straight through for any model that is not ours.
"""

import functools
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.model_loader import get_model_loader

_INTERCEPTED = "_mxfp4_intercepted"


def install(load_config: Any) -> None:
    # A direct reload would write a checkpoint's bytes over weights that are in our own layout.
    envs.VLLM_RELOAD_MODE = "layerwise"
    loader_class = type(get_model_loader(load_config))
    original = loader_class.load_weights
    if hasattr(original, "is_ours"):
        return

    @functools.wraps(original)
    def load_weights(loader: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        router = _router_of(model)
        if router is None or _INTERCEPTED in vars(model):
            return original(loader, model, *args, **kwargs)
        router.await_tensors(model)
        loaded = _intercept(model, router)
        result = original(loader, model, *args, **kwargs)
        # vLLM does this by itself only for models that are not quantized.
        if loaded and getattr(loader, "enable_weights_track", False) is None:
            loader.track_weights_loading(model, set(loaded))
        return result

    load_weights.is_ours = True  # type: ignore[attr-defined]
    loader_class.load_weights = load_weights


def _router_of(model: nn.Module) -> Any:
    configs = (getattr(module, "quant_config", None) for module in model.modules())
    return next(filter(None, (getattr(config, "router", None) for config in configs)), None)


def _intercept(model: Any, router: Any) -> set[str]:
    """From now on, reloads included. Returns the names of the parameters as they are filled."""
    loaded: set[str] = set()
    original = model.load_weights

    def load_weights(weights: Any, *args: Any, **kwargs: Any) -> Any:
        names = original(router.deliver(weights), *args, **kwargs)
        loaded.update(names or ())
        return names

    vars(model).update({"load_weights": load_weights, _INTERCEPTED: True})
    return loaded
