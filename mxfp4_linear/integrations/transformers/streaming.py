"""Predicts tokens with only one block's weights in memory, so that a model of any depth fits."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import heap, layered, modules
from mxfp4_linear.integrations.transformers.assembly import Filler, units
from mxfp4_linear.integrations.transformers.attention import calling, window_by_window
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from mxfp4_linear.integrations.transformers.quantizer import from_skeleton
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.notices import logger
from weight_tools.model.entries import Entry, Role

Observer = Callable[[int, Tensor], None]  # of each block's number and output


class _Finished(Exception):
    """Stops a batch before the head, whose logits would dwarf everything else."""


class StreamedModel:
    """A causal language model. `filler` makes each block's layers when its turn comes."""

    def __init__(
        self, layout: TransformersMap, filler: Filler, dtype: torch.dtype, device: torch.device
    ) -> None:
        empty = layout.roles.model
        if not empty.can_generate() or empty.config.is_encoder_decoder:
            raise ValueError(f"{type(empty).__name__} is not a causal language model")
        layout.ledger.require_balance()
        self._filler, self._dtype, self._device = filler, dtype, device
        self.activations: set[str] = set()  # of the layers that have run
        in_blocks = [name for name, entry in layout.entries.items() if entry.role == Role.BLOCK]
        skeleton = Skeleton(layout, set(in_blocks))
        self._model = from_skeleton(skeleton, dtype, device_map=device)
        stacks = layout.roles.blocks
        self._blocks = [block for path in stacks for block in self._model.get_submodule(path)]
        self._contents: list[list[Entry]] = [[] for _ in self._blocks]
        self._trunk: nn.Module | None = None
        if reason := layered.obstacle(layout) or _lacks_trunk(stacks[0]):
            logger.warning("the whole model is held in memory: %s", reason)
            self._fill(skeleton.entries)
            return
        self._trunk = self._model.get_submodule(stacks[0].rpartition(".")[0])
        outside: list[Entry] = []
        for entry in skeleton.entries:
            numbers = layered.blocks_of(entry, stacks[0])
            for own in [self._contents[number] for number in numbers] or [outside]:
                own.append(entry)
        self._fill(outside)

    def __len__(self) -> int:
        return len(self._blocks)

    def with_blocks_from(self, filler: Filler) -> "StreamedModel | None":
        """A model that shares this one's embedding and head. None if it holds quantized layers."""
        if any(modules.packed_modules(self._model)):
            return None
        other = copy.copy(self)
        other._filler, other.activations = filler, set()
        return other

    def run(self, tokens: Tensor, observe: Observer) -> Callable[[int], Tensor]:
        """Take windows through the blocks. Returns what gives the logits of each, by its number."""
        tokens, outputs = tokens.to(self._device), list[Any]()

        def stop(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
            outputs.append(forward(*args, **kwargs))
            raise _Finished

        with torch.no_grad(), ExitStack() as stack, suppress(_Finished):
            for index, block in enumerate(self._blocks):
                step = functools.partial(self._step, index, block.forward, observe, len(tokens))
                stack.enter_context(calling(block, step))
            if self._trunk is not None:
                ending = functools.partial(stop, self._trunk.forward)
                stack.enter_context(calling(self._trunk, ending))
            logits = self._model(input_ids=tokens, use_cache=False).logits
            return logits.__getitem__
        return functools.partial(self._logits, tokens, outputs[0])

    @torch.no_grad()
    def _logits(self, tokens: Tensor, output: Any, window: int) -> Tensor:
        """The model's own code finishes one window: some scale or cap what their head gives."""
        assert self._trunk is not None
        own = dataclasses.replace(output, last_hidden_state=output.last_hidden_state[window, None])
        with calling(self._trunk, lambda *_, **__: own):
            return self._model(input_ids=tokens[window, None], use_cache=False).logits[0]

    def _step(
        self,
        index: int,
        forward: Any,
        observe: Observer,
        windows: int,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        empty = self._fill(self._contents[index])
        is_eager = self._model.config.get_text_config()._attn_implementation == "eager"
        with window_by_window(self._blocks[index], windows, is_eager):
            result = forward(*args, **kwargs)
        for path, module in empty.items():
            self._model.set_submodule(path, module)
        heap.trim()
        observe(index, result[0] if isinstance(result, tuple | list) else result)
        return result

    def _fill(self, entries: Collection[Entry]) -> dict[str, nn.Module]:
        """Returns the empty modules that were there."""
        empty = {}
        for path, module in self._made(entries):
            empty[path] = self._model.get_submodule(path)
            self.activations.update(each.activations for each in modules.packed_modules(module))
            self._model.set_submodule(path, module.eval())
        return empty

    def _made(self, entries: Collection[Entry]) -> Iterator[tuple[str, nn.Module]]:
        for unit in units(entries):
            yield from self._filler.modules(self._model, unit, self._dtype, self._device).items()


def _lacks_trunk(blocks: str) -> str | None:
    return None if "." in blocks else "its blocks and its head are in one module"
