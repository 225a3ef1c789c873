"""The files that SGLang is about to load, opened with our reader."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import Tensor

from mxfp4_linear.integrations.serving.source import open_served
from mxfp4_linear.integrations.serving.stream import Weights
from mxfp4_linear.integrations.sglang.gate import quantization_of
from weight_tools.checkpoint.reader import Checkpoint


def open_checkpoint(model_config: Any, load_config: Any) -> Checkpoint:
    """Downloads it, as SGLang would a moment later."""
    folder, paths, is_dummy = model_config.model_path, [], load_config.load_format == "dummy"
    if not is_dummy:
        prepare = DefaultModelLoader(load_config)._prepare_weights
        folder, paths, _ = prepare(folder, model_config.revision, True, verify_checksum=False)
    settings = model_config.hf_config.to_dict()
    return open_served(Path(folder), paths, settings, quantization_of(model_config), is_dummy)


def without_stale_copies(checkpoint: Checkpoint, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """SGLang reads files in an order of each rank's own, so a repeated tensor is read here."""
    repeated = checkpoint.files.superseded
    yield from ((key, tensor) for key, tensor in weights if key not in repeated)
    yield from ((key, checkpoint.tensors[key].read()) for key in repeated)
