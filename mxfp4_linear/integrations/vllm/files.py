"""The files that vLLM is about to load, opened with our reader."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.source import require_plain_json
from weight_tools.checkpoint import files
from weight_tools.checkpoint.reader import Checkpoint, in_order
from weight_tools.checkpoint.tensors import read_header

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
    folder, shards = (Path(origin.model), []) if form == "dummy" else _shards(origin, load_config)
    require_plain_json(folder)
    # hf_overrides can change the config that vLLM holds, but not what the tensors were made for.
    path = folder / files.CONFIG
    config = files.read_json(path, files.MAX_CONFIG_BYTES) if path.is_file() else origin.settings
    headers = {str(shard.relative_to(folder)): read_header(shard) for shard in shards}
    index = {key: name for key, name in files.read_index(folder).items() if name in headers}
    found = files.gather(folder, config, headers, index)
    if origin.quantization:
        if not shards and form != "dummy":
            raise ValueError(
                f"the safetensors headers of {origin.model} cannot be read, and only they tell how "
                "a quantized checkpoint stores each layer: serve it from a local folder"
            )
        found = replace(found, config=config | {"quantization_config": origin.quantization})
    return Checkpoint(found)


def _shards(origin: Any, load_config: Any) -> tuple[Path, list[Path]]:
    """Downloads them, as vLLM would a moment later, in the order in which it reads them."""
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
    shards = [Path(path) for path in paths if path.endswith(".safetensors")]
    return Path(folder), sorted(shards, key=lambda shard: in_order(shard.name))
