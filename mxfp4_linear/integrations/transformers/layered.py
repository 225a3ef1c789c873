"""Runs a checkpoint's model with the weights of one decoder layer in memory at a time."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import modules, skeleton
from mxfp4_linear.integrations.transformers.attention import window_by_window
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from weight_tools.calibration import DecoderLayer
from weight_tools.model.entries import Entry, Role
from weight_tools.model.map import ModelMap


def obstacle(layout: ModelMap) -> str | None:
    """Why the model cannot be run a layer at a time."""
    if not isinstance(layout, TransformersMap):
        return layout.why_guessed
    model = layout.roles.model
    is_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    if not is_text or len(layout.roles.blocks) != 1:
        return f"{type(model).__name__} does not have one stack of blocks that text goes through"
    return None


class LayeredModel:
    """The `weight_tools.calibration.Model` of a transformers checkpoint."""

    def __init__(self, layout: ModelMap, chosen: Collection[str], device: torch.device) -> None:
        if reason := obstacle(layout):
            raise ValueError(f"the model cannot be fitted or calibrated: {reason}")
        assert isinstance(layout, TransformersMap)
        self._chosen, self._device, self._dtype = chosen, device, _fast_dtype(device)
        self._model, empty = skeleton.build(layout, layout.entries, self._dtype)
        # The base model ends before the head, whose logits would dwarf everything else.
        prefix = str(self._model.base_model_prefix)
        self._base = prefix if hasattr(self._model, prefix) else ""
        [stack] = layout.roles.blocks
        self._layers = [f"{stack}.{name}" for name in self._model.get_submodule(stack)._modules]
        by_layer: dict[str, dict[str, Entry]] = {path: {} for path in self._layers}
        for entry in empty:
            numbers = (
                slot.path.removeprefix(f"{stack}.").partition(".")[0] for slot in entry.slots
            )
            homes = [by_layer[path] for n in numbers if (path := f"{stack}.{n}") in by_layer]
            for home in homes:
                home[entry.name] = entry
            # Text never reaches a tower.
            self._set(entry, loaded=not (homes or entry.role in (Role.HEAD, Role.TOWER)))
        self._contents = [list(entries.values()) for entries in by_layer.values()]
        self._model.requires_grad_(False)._apply(self._move)

    def __len__(self) -> int:
        return len(self._layers)

    def sweep(self, tokens: Tensor, visit: Callable[[DecoderLayer], None]) -> None:
        layers = [self._model.get_submodule(path) for path in self._layers]
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = functools.partial(self._step, index, layer, visit)
        try:
            with torch.no_grad():
                self._model.get_submodule(self._base)(
                    input_ids=tokens.to(self._device), use_cache=False
                )
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    def _step(
        self, index: int, layer: nn.Module, visit: Callable[[DecoderLayer], None],
        /, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        loaded = [(entry, self._set(entry, loaded=True)) for entry in self._contents[index]]
        linears = {
            entry.name: own[0]
            for entry, own in loaded
            if entry.name in self._chosen and len(own) == 1 and not entry.expert
        }
        hidden, latest = args[0] if args else kwargs["hidden_states"], None
        config: Any = self._model.config
        is_eager = config.get_text_config()._attn_implementation == "eager"

        def run() -> Tensor:
            nonlocal latest
            with window_by_window(layer, len(hidden), is_eager):
                latest = type(layer).forward(layer, *args, **kwargs)
            return latest[0] if isinstance(latest, tuple | list) else latest

        visit(DecoderLayer(index, linears, hidden, run))
        for entry, _ in loaded:
            self._set(entry, loaded=False)
        return latest

    def _set(self, entry: Entry, loaded: bool) -> list[nn.Linear]:
        matrix, linears = entry.matrix, []
        weight = matrix.read() if loaded else torch.zeros(())
        weight = weight.to(self._device).to(self._dtype).expand(matrix.n, matrix.k)
        for path, rows in entry.slots:
            bias = self._model.get_submodule(path).bias
            linears.append(modules.dense_linear(weight[rows.start : rows.stop], bias))
            modules.replace_module(self._model, path, linears[-1])
        return linears

    def _move(self, tensor: Tensor) -> Tensor:
        """Like .to(device), which would give hollow weights their full size."""
        if tensor.dim() == 2 and tensor.stride() == (0, 0):
            return tensor.new_zeros((), device=self._device).expand(tensor.shape)
        return tensor.to(self._device)


def _fast_dtype(device: torch.device) -> torch.dtype:
    """bf16's rounding is far below MXFP4's, but a CPU without its instructions emulates it."""
    is_fast = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32
