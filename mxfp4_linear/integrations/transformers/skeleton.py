"""Builds a checkpoint's model without the weights of its linear layers.

transformers does the loading that depends on the architecture: renaming, tying, buffers. It is
handed zeros that take no memory in place of the layers that the caller fills in afterwards.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import architecture, experts, modules
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from weight_tools.model.entries import Entry


def build(
    layout: TransformersMap, hollow: Collection[str], dtype: torch.dtype
) -> tuple[Any, list[Entry]]:
    """The model on the CPU, and the entries whose modules are still to be filled in.

    Those are `hollow`, the experts stacked with them, and all that transformers cannot read.
    """
    layout.ledger.require_balance()
    placed = [entry for entry in layout.entries.values() if entry.slots]
    wanted = {entry.name for entry in placed if entry.name in hollow or _is_ours_to_read(entry)}
    stacks = {_stack_path(e) for e in placed if e.expert and e.name in wanted}
    empty = [e for e in placed if e.name in wanted or (e.expert and _stack_path(e) in stacks)]
    rest = layout.remainder({entry.name for entry in empty}, with_carried=False)
    state = {key: lazy.read() for key, lazy in rest.items()}
    biases = {e.slots[0].path: state.pop(f"{e.name}.bias", None) for e in empty if e.expert}
    for path in {*stacks, *(slot.path for e in empty if not e.expert for slot in e.slots)}:
        parameters = layout.roles.modules[path].named_parameters(prefix=path)
        state |= {
            key: modules.hollow_tensor(value.to(dtype))
            for key, value in parameters
            if path in stacks or key.endswith(".weight")
        }
    model = _from_state(layout, state, dtype)
    for stack in stacks:
        modules.replace_module(model, stack, experts.Experts(model.get_submodule(stack)))
    for path, bias in biases.items():
        if bias is not None:
            model.get_submodule(path).bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    return model, empty


def _is_ours_to_read(entry: Entry) -> bool:
    is_unstacked = entry.expert and not (entry.stock_can_load or entry.matrix.stack)
    return bool(entry.matrix.scheme or is_unstacked)


def _stack_path(entry: Entry) -> str:
    return entry.slots[0].path.rsplit(".", 2)[0]


def _from_state(layout: TransformersMap, state: dict[str, Tensor], dtype: torch.dtype) -> Any:
    folder, empty = layout.checkpoint.files.folder, layout.roles.model
    with _without_progress_bars():
        model, outcome = type(empty).from_pretrained(
            None,
            config=copy.deepcopy(empty.config),
            state_dict=state,
            dtype=dtype,
            output_loading_info=True,
        )
    if strays := sorted({*outcome["missing_keys"], *outcome["unexpected_keys"]}):
        raise ValueError(
            f"transformers {transformers.__version__} loads {strays[0]} of "
            f"{type(model).__name__} in a way that is not supported"
        )
    # Saving undoes these. Its own record lacks those of the tensors that it was not given.
    model._weight_conversions = layout.conversions
    if model.can_generate() and (path := folder / "generation_config.json").exists():
        model.generation_config = architecture.read_generation_config(path)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """transformers' bar would finish at once, before any real weight has been read."""
    were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers.logging.enable_progress_bar()
