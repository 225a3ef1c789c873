"""The model that a checkpoint's config describes. A checkpoint's own code is never run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from weight_tools.checkpoint.files import CONFIG, MAX_CONFIG_BYTES, read_json
from weight_tools.checkpoint.reader import MAX_EXPERTS, Checkpoint
from weight_tools.checkpoint.writer import without_quantization

_COUNT = re.compile(r"(?:^|_)(layers|n_layer|depth|experts|num_labels)$")
_DECODER_LAYERS = ("num_hidden_layers", "n_layer", "num_layers")
_MAX_LAYERS, _MAX_LABELS = 4096, 2**18


class UnknownArchitecture(ValueError):
    """transformers has no code for the model."""


def read_config(checkpoint: Checkpoint) -> Any:
    """transformers' config object, without the quantization."""
    settings = without_quantization(checkpoint.files.config)
    _require_plausible_counts(settings, len(checkpoint.tensors))
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownArchitecture(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}, "
            "and a checkpoint's own code is not run: upgrade transformers, or serve it with vLLM"
        )
    with blaming(f"{CONFIG} does not describe a valid model"):
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings)


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device."""
    with blaming(f"{CONFIG} does not describe a valid model"), torch.device("meta"):
        return _model_class(config)._from_config(config, dtype=dtype)


def read_generation_config(path: Path) -> Any:
    settings = read_json(path, MAX_CONFIG_BYTES)
    with blaming(f"{path} is not valid"):
        return transformers.GenerationConfig.from_dict(settings)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """In transformers, a file's bad value surfaces as whatever its first use raises."""
    try:
        yield
    except (UnknownArchitecture, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{culprit} ({cause})") from error


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnknownArchitecture(
            f"{CONFIG} names no architecture that transformers has for {config.model_type}"
        )
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _require_plausible_counts(settings: dict[str, Any], tensors: int) -> None:
    """Building a model takes time for each layer, expert and label, even without weights."""
    for key, value in settings.items():
        if isinstance(value, dict):
            # A tower's config may outlive its tensors.
            _require_plausible_counts(value, tensors if key == "text_config" else _MAX_LAYERS)
        elif isinstance(value, int) and (counted := _COUNT.search(key)):
            limits = {"experts": MAX_EXPERTS, "num_labels": _MAX_LABELS}
            limit = tensors if key in _DECODER_LAYERS else limits.get(counted[1], _MAX_LAYERS)
            if value > limit:
                raise ValueError(f"{CONFIG} has {key}={value}, above its limit of {limit}")
