"""The model that a checkpoint's config describes. A checkpoint's own code is never run."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from weight_tools.checkpoint.files import CONFIG, MAX_CONFIG_BYTES, read_json
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.writer import without_quantization
from weight_tools.model.entries import MAX_EXPERTS

_COUNT = re.compile(r"(?:^|_)(layers|n_layer|depth|experts|num_labels)$")
_DECODER_LAYERS = ("num_hidden_layers", "n_layer", "num_layers")
_MAX_LAYERS, _MAX_LABELS = 4096, 2**18


class UnknownArchitecture(ValueError):
    """transformers has no code for the model."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}, and a checkpoint's own code is not run: upgrade transformers, "
            "or serve it with vLLM"
        )
        self.reason = reason


class InvalidConfig(ValueError):
    """transformers cannot build a model from the config."""


def read_config(checkpoint: Checkpoint) -> Any:
    """transformers' config object, without the quantization."""
    settings = without_quantization(checkpoint.files.config)
    _require_plausible_counts(settings, len(checkpoint.tensors) or _MAX_LAYERS)
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownArchitecture(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}"
        )
    settings.pop("configuration_files", None)
    # Only from a file does transformers read back all that it writes, such as infinity.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(settings))
        with blaming(
            f"{checkpoint.files.folder / CONFIG} does not describe a valid model", InvalidConfig
        ):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = str(checkpoint.files.folder)
    return config


def empty_model(config: Any, dtype: torch.dtype, model_class: Any = None) -> Any:
    """On the meta device."""
    file = Path(config.name_or_path, CONFIG)
    with blaming(f"{file} does not describe a valid model", InvalidConfig), torch.device("meta"):
        return (model_class or _model_class(config))._from_config(config, dtype=dtype)


def read_generation_config(path: Path) -> Any:
    settings = read_json(path, MAX_CONFIG_BYTES)
    with blaming(f"{path} is not valid"):
        return transformers.GenerationConfig.from_dict(settings)


@contextmanager
def blaming(culprit: str, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """In transformers, a file's bad value surfaces as whatever its first use raises."""
    try:
        yield
    except (UnknownArchitecture, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise kind(f"{culprit} ({cause})") from error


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
