"""Runs a model one block at a time, for calibration and for fitting transforms."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.attention import calling, window_by_window
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from mxfp4_linear.integrations.transformers.quantizer import from_skeleton
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from weight_tools.calibration import DecoderLayer, RoutedExperts
from weight_tools.model.entries import Entry, Role
from weight_tools.model.map import ModelMap

Visit = Callable[[DecoderLayer], None]


def obstacle(layout: ModelMap) -> str | None:
    """Why the model cannot be run a block at a time."""
    if not isinstance(layout, TransformersMap):
        return layout.why_guessed
    model = layout.roles.model
    is_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    if not is_text or len(layout.roles.blocks) != 1:
        return f"{type(model).__name__} does not have one stack of blocks that text goes through"
    return None


def blocks_of(entry: Entry, stack: str) -> set[int]:
    """The numbers of the blocks in the list `stack` that use `entry`."""
    inside = (slot.path for slot in entry.slots if slot.path.startswith(f"{stack}."))
    return {int(path.removeprefix(f"{stack}.").partition(".")[0]) for path in inside}


class BlockRunner:
    """A `weight_tools.calibration.Model`. Its subclasses say where the weights come from."""

    def __init__(
        self, model: Any, layout: TransformersMap, entries: Iterable[Entry], chosen: Collection[str]
    ) -> None:
        self._model, self._chosen = model, chosen
        [stack] = layout.roles.blocks
        self._blocks = list(model.get_submodule(stack))
        self._contents: list[dict[str, Entry]] = [{} for _ in self._blocks]
        for entry in entries:
            for number in blocks_of(entry, stack):
                self._contents[number][entry.name] = entry

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def vocabulary(self) -> int:
        return int(self._model.config.get_text_config().vocab_size)

    def sweep(self, tokens: Tensor, visit: Visit) -> None:
        with torch.no_grad(), ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                step = functools.partial(self._step, index, block.forward, visit)
                stack.enter_context(calling(block, step))
            # The base model ends before the head, whose logits would dwarf everything else.
            device = self._model.get_input_embeddings().weight.device
            self._model.base_model(input_ids=tokens.to(device), use_cache=False)

    def _step(self, index: int, forward: Any, visit: Visit, /, *args: Any, **kwargs: Any) -> Any:
        hidden, latest = args[0] if args else kwargs["hidden_states"], None
        is_eager = self._model.config.get_text_config()._attn_implementation == "eager"

        def run() -> Tensor:
            nonlocal latest
            with window_by_window(self._blocks[index], len(hidden), is_eager):
                latest = forward(*args, **kwargs)
            return latest[0] if isinstance(latest, tuple | list) else latest

        entries = list(self._contents[index].values())
        with self._holding(entries):
            linears = {
                entry.name: self._model.get_submodule(entry.slots[0].path)
                for entry in entries
                if entry.name in self._chosen and len(entry.slots) == 1 and not entry.expert
            }
            visit(DecoderLayer(index, linears, hidden, run, list(self._routed(entries))))
        return latest

    def _routed(self, entries: list[Entry]) -> Iterator[RoutedExperts]:
        names = {e.slots[0].path: e.name for e in entries if e.expert and e.name in self._chosen}
        for path in dict.fromkeys(path.rsplit(".", 2)[0] for path in names):
            module = self._model.get_submodule(path)
            paths = [
                [f"{path}.{e}.{part}" for part in module.parts] for e in range(module.num_experts)
            ]
            linears = {names[own]: self._model.get_submodule(own) for own in chain(*paths)}
            by_expert = [[names[own] for own in expert] for expert in paths]
            yield RoutedExperts(path, linears, by_expert, module.activate, module)

    def _holding(self, entries: list[Entry]) -> Any:
        """A context in which the modules of `entries` are nn.Linear, with their weights."""
        raise NotImplementedError


class ResidentModel(BlockRunner):
    """For a model that is in memory already."""

    def __init__(self, model: Any, layout: ModelMap, chosen: Collection[str]) -> None:
        assert isinstance(layout, TransformersMap)
        found = {name: model.get_submodule(layout.entries[name].slots[0].path) for name in chosen}
        dense = [name for name, m in found.items() if modules.linear_weight(m) is not None]
        super().__init__(model, layout, (layout.entries[name] for name in dense), chosen)

    @contextmanager
    def _holding(self, entries: list[Entry]) -> Iterator[None]:
        own = {e.slots[0].path: self._model.get_submodule(e.slots[0].path) for e in entries}
        try:
            for path, module in own.items():
                weight = modules.linear_weight(module)
                assert weight is not None
                self._model.set_submodule(path, modules.dense_linear(weight.data, module.bias))
            yield
        finally:
            for path, module in own.items():
                self._model.set_submodule(path, module)


class LayeredModel(BlockRunner):
    """For a checkpoint, of which only one block's weights are in memory at a time."""

    def __init__(self, layout: ModelMap, chosen: Collection[str], device: torch.device) -> None:
        assert isinstance(layout, TransformersMap)
        self._device, self._dtype = device, _fast_dtype(device)
        layout.ledger.require_balance()
        skeleton = Skeleton(layout, layout.entries)
        model, empty = from_skeleton(skeleton, self._dtype), skeleton.entries
        super().__init__(model, layout, empty, chosen)
        inside = {name for contents in self._contents for name in contents}
        for entry in empty:
            # Text never reaches a tower.
            is_needed = entry.name not in inside and entry.role not in (Role.HEAD, Role.TOWER)
            self._set(entry, loaded=is_needed)
        model.requires_grad_(False)._apply(self._move)

    @contextmanager
    def _holding(self, entries: list[Entry]) -> Iterator[None]:
        for entry in entries:
            self._set(entry, loaded=True)
        yield
        for entry in entries:
            self._set(entry, loaded=False)

    def _set(self, entry: Entry, loaded: bool) -> None:
        matrix = entry.matrix
        weight = matrix.read() if loaded else torch.zeros(())
        weight = weight.to(self._device).to(self._dtype).expand(matrix.n, matrix.k)
        for path, rows in entry.slots:
            bias = self._model.get_submodule(path).bias
            linear = modules.dense_linear(weight[rows.start : rows.stop], bias)
            modules.replace_module(self._model, path, linear)

    def _move(self, tensor: Tensor) -> Tensor:
        """Like .to(device), which would give hollow weights their full size."""
        if tensor.dim() == 2 and tensor.stride() == (0, 0):
            return tensor.new_zeros((), device=self._device).expand(tensor.shape)
        return tensor.to(self._device)


def _fast_dtype(device: torch.device) -> torch.dtype:
    """bf16's rounding is far below MXFP4's, but a CPU without its instructions emulates it."""
    is_fast = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32
