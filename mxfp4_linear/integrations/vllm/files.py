"""The files that vLLM is about to load, opened with our reader."""

from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.source import open_served
from weight_tools.checkpoint.reader import Checkpoint

# Other formats read the same safetensors in ways of their own.
_CHOOSE_FILES = ("auto", "hf", "mistral", "pt", "npcache")
_HOLD_SERVED_STATE = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def open_checkpoint(origin: Any, load_config: Any) -> Checkpoint:
    """`origin` is what the config was told of its model. Without headers, there are no tensors."""
    form = str(load_config.load_format)
    if form in _HOLD_SERVED_STATE:
        raise ValueError(
            f"--quantization {NAME} cannot use --load-format {form}, which holds weights in one "
            "device's layout: use `mxfp4 convert`, whose result loads on any device and rank count"
        )
    is_dummy = form == "dummy"
    folder, paths = (Path(origin.model), []) if is_dummy else _shards(origin, load_config)
    return open_served(folder, paths, origin.settings, origin.quantization, is_dummy)


def _shards(origin: Any, load_config: Any) -> tuple[Path, list[str]]:
    """Downloads them, as vLLM would a moment later."""
    form = load_config.load_format if load_config.load_format in _CHOOSE_FILES else "hf"
    settings = type(load_config)(
        load_format=form,
        download_dir=load_config.download_dir,
        ignore_patterns=load_config.ignore_patterns,
    )
    local = Path(origin.model)
    if local.is_file() or (local.is_dir() and not any(local.rglob("*.safetensors"))):
        return local, []  # pickles, or weights that are streamed from object storage
    loader = DefaultModelLoader(settings)
    folder, paths, *_ = loader._prepare_weights(origin.model, None, origin.revision, True, None)
    return Path(folder), paths
