"""The model that a checkpoint's config describes. A checkpoint's own code is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from weight_tools.checkpoint.reader import MAX_EXPERTS, Checkpoint
from weight_tools.checkpoint.writer import without_quantization


class UnknownArchitecture(ValueError):
    """transformers has no code for the model."""


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, Any]:
    """The config object, and its model on the meta device."""
    _require_plausible_counts(checkpoint)
    config, model_class = _architecture(checkpoint)
    with _blaming_the_config(), torch.device("meta"):
        return config, model_class._from_config(config, dtype=dtype)


def _architecture(checkpoint: Checkpoint) -> tuple[Any, Any]:
    settings = without_quantization(checkpoint.files.config)
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownArchitecture(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}, "
            "and a checkpoint's own code is not run: upgrade transformers, or serve it with vLLM"
        )
    with _blaming_the_config():
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
        classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    for named in classes:
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnknownArchitecture(
            f"config.json names no architecture that transformers has for {model_type}"
        )
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _require_plausible_counts(checkpoint: Checkpoint) -> None:
    """Building a model takes time for each layer and expert, even without weights."""
    limits = dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), len(checkpoint.tensors))
    limits |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), MAX_EXPERTS)
    for key, limit in limits.items():
        if isinstance(count := checkpoint.setting(key), int) and count > limit:
            raise ValueError(f"config.json has {key}={count}, above its limit of {limit}")


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad value surfaces as whatever its first use raises
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"config.json does not describe a valid model ({cause})") from error
