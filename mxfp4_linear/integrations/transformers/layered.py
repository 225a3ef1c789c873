"""Runs a checkpoint's model with the weights of one decoder layer in memory at a time."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.attention import window_by_window
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from weight_tools.calibration import DecoderLayer
from weight_tools.checkpoint import names
from weight_tools.checkpoint.reader import Checkpoint


class LayeredModel:
    """The `weight_tools.calibration.Model` of a transformers checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, chosen: Collection[str], device: torch.device
    ) -> None:
        self._checkpoint, self._chosen, self._device = checkpoint, chosen, device
        self._skeleton = skeleton = Skeleton(checkpoint, _fast_dtype(device))
        paths = skeleton.paths
        is_head = {name: names.reason_to_keep(name) == names.HEAD for name in paths}
        self._model, empty = skeleton.build([name for name in paths if not is_head[name]])
        # The base model ends before the head, whose logits would dwarf everything else.
        prefix = str(self._model.base_model_prefix)
        self._base = prefix if hasattr(self._model, prefix) else ""
        self._layers = _decoder_layers(self._model, [paths[n] for n in chosen if n in paths])
        self._contents = [[n for n in empty if paths[n].startswith(f"{p}.")] for p in self._layers]
        inside = {name for contents in self._contents for name in contents}
        for name in empty:
            # Text never reaches a tower.
            self._set(
                name, loaded=not (name in inside or is_head[name] or names.TOWER.search(name))
            )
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
        loaded = {name: self._set(name, loaded=True) for name in self._contents[index]}
        linears = {
            n: m for n, m in loaded.items() if n in self._chosen and not names.EXPERT.match(n)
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
        for name in loaded:
            self._set(name, loaded=False)
        return latest

    def _set(self, name: str, loaded: bool) -> nn.Linear:
        matrix, path = self._checkpoint.matrices[name], self._skeleton.paths[name]
        weight = matrix.read() if loaded else torch.zeros(())
        weight = weight.to(self._device, self._skeleton.dtype).expand(matrix.n, matrix.k)
        linear = modules.dense_linear(
            weight, getattr(self._model.get_submodule(path), "bias", None)
        )
        modules.replace_module(self._model, path, linear)
        return linear

    def _move(self, tensor: Tensor) -> Tensor:
        """Like .to(device), which would give hollow weights their full size."""
        if tensor.dim() == 2 and tensor.stride() == (0, 0):
            return tensor.new_zeros((), device=self._device).expand(tensor.shape)
        return tensor.to(self._device)


def _fast_dtype(device: torch.device) -> torch.dtype:
    """bf16's rounding is far below MXFP4's, but a CPU without its instructions emulates it."""
    is_fast = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32


def _decoder_layers(model: nn.Module, linears: list[str]) -> list[str]:
    """The members of the outermost list of modules that holds most of the `linears`."""
    lists = [path for path, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    held = {path: sum(linear.startswith(f"{path}.") for linear in linears) for path in lists}
    if getattr(model.config, "is_encoder_decoder", False) or not any(held.values()):
        raise ValueError(
            f"calibration needs one stack of decoder layers, which {type(model).__name__} "
            "does not have: convert without --calibration"
        )
    stack = max(held, key=held.__getitem__)
    return [f"{stack}.{name}" for name, _ in model.get_submodule(stack).named_children()]
