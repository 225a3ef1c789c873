"""Decides whether a model's transforms are fitted as it loads, and fits them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.integrations.transformers import layered
from mxfp4_linear.integrations.transformers.layered import LayeredModel, ResidentModel
from mxfp4_linear.notices import logger
from weight_tools import auto
from weight_tools.calibration import cached_transforms, fit_transforms
from weight_tools.codec import BLOCK
from weight_tools.model.entries import Entry, Role
from weight_tools.model.map import ModelMap
from weight_tools.progress import Progress, silent
from weight_tools.transforms import hadamard

TRANSFORMS = ("auto", "none", "hadamard", "wush")

Transforms = dict[str, Tensor]


@dataclass(frozen=True)
class Treatment:
    """The activations and the transform of each layer of one model."""

    requested: str  # the user's `activations`
    scaled_cores: bool
    transform: str  # never "auto"
    is_optional: bool = False  # nobody asked for the fit, so it may give way
    note: str | None = None  # why there is no fit where one is the default
    fitted: Transforms = field(default_factory=dict)

    @classmethod
    def choose(
        cls, layout: ModelMap, requested: str, transform: str, scaled_cores: bool
    ) -> "Treatment":
        require_known(transform)
        has_mxfp4 = layout.checkpoint.scheme.has_mxfp4
        if has_mxfp4 and transform in ("hadamard", "wush"):
            raise ValueError(
                f"the transform {transform!r} is for weights that are quantized at load, and this "
                "checkpoint is in MXFP4 already: drop it, or start from the original model"
            )
        if transform == "wush" and (reason := layered.obstacle(layout)):
            raise ValueError(f"transforms cannot be fitted to this model: {reason}")
        # All that an MXFP4 checkpoint leaves to be quantized at load is weight-only.
        plain = cls(requested, scaled_cores and not has_mxfp4, transform.replace("auto", "none"))
        if not auto.fits_unasked(requested, transform, plain.scaled_cores):
            return plain
        if any(entry.expert for entry in layout.entries.values()):
            return plain.without_fit("the model has routed experts")
        if reason := layered.obstacle(layout):
            return plain.without_fit(reason)
        return replace(plain, transform="wush", is_optional=True)

    def without_fit(self, reason: str) -> "Treatment":
        note = f"activations='auto' is 'mxfp8', since no transforms can be fitted: {reason}"
        return replace(self, transform="none", note=note)

    def with_fit(self, fit: Callable[[], Transforms]) -> "Treatment":
        """This treatment after running `fit`, if it calls for that."""
        if self.transform != "wush":
            return self
        try:
            return replace(self, fitted=fit())
        except Exception as error:  # the model's own code may raise anything
            if not self.is_optional:
                raise
            logger.warning("fitting the transforms failed", exc_info=True)
            return self.without_fit(f"{type(error).__name__}: {error}")

    def matrices(self, entry: Entry) -> Tensor | None:
        """The transform of an entry that is not packed yet. Experts get none."""
        if self.transform == "hadamard" and not entry.expert:
            return hadamard()
        return self.fitted.get(entry.name)

    def activations(self, declared: str | None = None, is_fitted: bool = False) -> str:
        return auto.resolve(self.requested, self.scaled_cores, declared, is_fitted)


def require_known(transform: str) -> None:
    if transform not in TRANSFORMS:
        raise ValueError(f"unknown transform {transform!r}: choose from {', '.join(TRANSFORMS)}")


def fit_checkpoint(
    layout: ModelMap, device: torch.device, progress: Progress = silent
) -> Transforms:
    """From the cache, or with one layer's weights on `device` at a time."""
    files = layout.checkpoint.files
    if not files.tensors or not all(shard.path.is_file() for shard in files.shards):
        raise ValueError("the weights are not in safetensors files on this machine")

    def fit() -> Transforms:
        with _usual_defaults():
            return _fit(LayeredModel(layout, _linears(layout), device), layout, progress)

    recipe = {"config": files.config, "layers": sorted(_linears(layout))}
    return cached_transforms([shard.path for shard in files.shards], recipe, fit, logger.warning)


def fit_in_memory(model: Any, layout: ModelMap, progress: Progress = silent) -> Transforms:
    modes = {module: module.training for module in model.modules()}
    try:
        return _fit(ResidentModel(model.eval(), layout, _linears(layout)), layout, progress)
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def stand_ins(layout: ModelMap) -> Transforms:
    """Transforms of the fitted ones' shapes, where there are no weights to fit them to."""
    matrix = hadamard().bfloat16()
    widths = {name: layout.entries[name].matrix.k for name in _linears(layout)}
    return {name: matrix.expand(k // BLOCK, BLOCK, BLOCK) for name, k in widths.items()}


def _linears(layout: ModelMap) -> set[str]:
    """All that could be chosen, so that one fit serves any list of layers to ignore."""
    return {
        name
        for name, entry in layout.entries.items()
        if entry.role == Role.BLOCK
        and len(entry.slots) == 1
        and not (entry.expert or entry.matrix.k % BLOCK)
    }


def _fit(model: layered.BlockRunner, layout: ModelMap, progress: Progress) -> Transforms:
    bos = layout.checkpoint.setting("bos_token_id")
    return fit_transforms(model, model.vocabulary, bos if isinstance(bos, int) else None, progress)


@contextmanager
def _usual_defaults() -> Iterator[None]:
    """A server builds its model under a default device and dtype of its own."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)
