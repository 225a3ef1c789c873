"""A checkpoint's model without the weights that we read ourselves.

transformers does the loading that depends on the architecture: renaming, tying, buffers, devices.
While it does, those weights are not parameters. Afterwards they are, on the meta device.
"""

from collections.abc import Collection
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.experts import Experts
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from weight_tools.model.entries import Entry


class Skeleton:
    """Its `entries` are `chosen`, the experts stacked with them, and all that only we can read."""

    def __init__(self, layout: TransformersMap, chosen: Collection[str]) -> None:
        self.layout, self.chosen = layout, chosen
        placed = [entry for entry in layout.entries.values() if entry.slots]
        wanted = {e.name for e in placed if e.name in chosen or _is_ours_to_read(e)}
        self._stacks = {stack_path(e) for e in placed if e.expert and e.name in wanted}
        self.entries = [
            e for e in placed if e.name in wanted or (e.expert and stack_path(e) in self._stacks)
        ]
        # Each parameter that stays empty, and whether it is to be quantized.
        self.vacant: dict[str, bool] = {}
        for entry in self.entries:
            if entry.expert:
                path = stack_path(entry)
                keys = [f"{path}.{leaf}" for leaf in layout.roles.stacks[path].tensors]
            else:
                keys = [f"{slot.path}.weight" for slot in entry.slots]
            self.vacant |= {k: entry.name in chosen and not k.endswith("bias") for k in keys}
        self._biases: dict[str, Tensor] = {}

    def vacate(self, model: Any) -> dict[str, Tensor]:
        """Hide the vacant parameters from transformers. Returns all that it is to load."""
        for key in self.vacant:
            path, _, leaf = key.rpartition(".")
            module = model.get_submodule(path)
            if leaf in module._parameters:  # a module may stand in several places
                # Code that initializes a model may still look at it.
                vars(module)[leaf] = module._parameters.pop(leaf).detach()
                vars(module)[leaf]._is_hf_initialized = True
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {to: of for to, of in ties if to not in self.vacant}
        rest = self.layout.remainder({entry.name for entry in self.entries}, with_carried=False)
        state = {key: lazy.read() for key, lazy in rest.items()}
        for entry in self.entries:
            if entry.expert and (key := f"{entry.name}.bias") in state:
                self._biases[entry.slots[0].path] = state.pop(key)
        return state

    def finish(self, model: Any, dtype: torch.dtype, device_map: dict[str, Any]) -> None:
        """After transformers' loading. Stacks of experts become loops over empty layers."""
        for key in self.vacant:
            path, _, leaf = key.rpartition(".")
            module = remove_hook_from_module(model.get_submodule(path))
            if leaf in vars(module):
                module.register_parameter(leaf, nn.Parameter(vars(module).pop(leaf), False))
        for stack in self._stacks:
            modules.replace_module(model, stack, Experts(model.get_submodule(stack)))
        while self._biases:
            path, bias = self._biases.popitem()
            model.get_submodule(path).bias = nn.Parameter(bias.to(dtype), requires_grad=False)
        # Saving undoes these. transformers' own record lacks those of the vacant tensors.
        model._weight_conversions = self.layout.conversions


def stack_path(entry: Entry) -> str:
    return entry.slots[0].path.rsplit(".", 2)[0]


def _is_ours_to_read(entry: Entry) -> bool:
    is_unstacked = entry.expert and not (entry.stock_can_load or entry.matrix.stack)
    return bool(entry.matrix.scheme or is_unstacked)
