"""Loads any supported checkpoint in MXFP4: `MXFP4LinearConfig`, and `load_model` on top of it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers import register_quantization_config

from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import mapping
from mxfp4_linear.integrations.transformers.architecture import UnknownArchitecture
from mxfp4_linear.integrations.transformers.assembly import Assembly, Choices
from mxfp4_linear.integrations.transformers.fitting import require_known
from mxfp4_linear.integrations.transformers.quantizer import NAME, Request, from_skeleton
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from weight_tools import auto
from weight_tools.checkpoint.files import CONFIG, HUB_OPTIONS, Location, OnHub
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.codec import RULES
from weight_tools.progress import Progress, silent


@register_quantization_config(NAME)
class MXFP4LinearConfig(Request):
    """The `quantization_config` for `from_pretrained`, whatever the checkpoint's own format.

    Weights that are not MXFP4 yet are quantized as they load. `transform="wush"` fits a transform
    to each block first, with no text; on an MI355X "auto" does. `ignore` takes names, globs and
    `re:` patterns of layers to leave unquantized.
    """

    def __init__(
        self,
        activations: str = "auto",
        *,
        rule: str = "even",
        transform: str = "auto",
        ignore: Iterable[str] = (),
        quant_method: str = NAME,  # as `to_dict` gives it
    ) -> None:
        super().__init__()
        require_known(transform)
        if rule not in RULES:
            raise ValueError(f"unknown rule {rule!r}: choose from {', '.join(RULES)}")
        self.activations, self.rule, self.transform = auto.named(activations), rule, transform
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)

    @property
    def choices(self) -> Choices:
        return Choices(self.activations, self.rule, self.transform, self.ignore)

    def skeleton(self, model: Any, files: Sequence[str], prepared: Skeleton | None) -> Skeleton:
        if isinstance(prepared, Assembly):
            if mapping.describes(prepared.layout, model):
                return prepared
            source, progress = prepared.source, prepared.progress
        else:
            source, progress = mapping.map_for_its_code(_open(files), model), silent
        return Assembly(mapping.map_onto(source, model), source, self.choices, progress)


def load_model(
    name_or_folder: Location,
    device: torch.device | str = "cpu",
    activations: str = "auto",
    *,
    dtype: torch.dtype | str | None = None,
    rule: str = "even",
    transform: str = "auto",
    ignore: Iterable[str] = (),
    progress: Progress = silent,
    **keywords: Any,
) -> Any:
    """`from_pretrained` with an `MXFP4LinearConfig`, for the class that the checkpoint names.

    `dtype`, of all that stays unquantized, is the checkpoint's own by default. Other `keywords`,
    such as `revision` and `device_map`, are those of `from_pretrained`.
    """
    config = MXFP4LinearConfig(activations, rule=rule, transform=transform, ignore=ignore)
    keywords.setdefault("device_map", usable_device(device))
    hub = {key: keywords.pop(key) for key in HUB_OPTIONS if key in keywords}
    checkpoint = Checkpoint.open(OnHub.of(name_or_folder, **hub))
    dtype = checkpoint.dtype if dtype in (None, "auto") else dtype
    try:
        layout = mapping.map_checkpoint(checkpoint)
    except UnknownArchitecture:
        if not keywords.get("trust_remote_code"):
            raise
        keywords |= {"dtype": dtype, "quantization_config": config}
        loaded = AutoModelForCausalLM.from_pretrained(checkpoint.files.folder, **keywords)
    else:
        layout.ledger.require_balance()
        assembly = Assembly(layout, layout, config.choices, progress)
        loaded = from_skeleton(assembly, dtype, config, **keywords)
    # PEFT publishes this name with an adapter, so it may not be the cache's path.
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    return loaded


def _open(files: Sequence[str]) -> Checkpoint:
    """The checkpoint whose weights transformers has found in `files`."""
    folders = [f for path in files[:1] for f in Path(path).parents if (f / CONFIG).is_file()]
    if not folders:
        raise ValueError(
            f"{NAME} reads a checkpoint's files, with its {CONFIG}: name a model, or call "
            "quantize_model on one that is in memory"
        )
    checkpoint = Checkpoint.open(folders[0])
    if Path(files[0]) not in [shard.path for shard in checkpoint.files.shards]:
        raise ValueError(
            f"{NAME} reads only a checkpoint's main weights, and {files[0]} is not among those: "
            "leave out `variant`, or move the other weights away"
        )
    return checkpoint
