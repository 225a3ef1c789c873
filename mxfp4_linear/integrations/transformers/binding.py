"""Follows each stored tensor to the parameter that transformers would load it into."""

import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.architecture import blaming
from mxfp4_linear.integrations.transformers.roles import Roles
from weight_tools.checkpoint.reader import Checkpoint, Weight
from weight_tools.model.entries import EXPERT_PARTS, Entry, ExpertTensor, Role, Slot
from weight_tools.model.ledger import Ledger
from weight_tools.model.map import is_bulky

_ONE_EXPERT = re.compile(r"(?P<stack>.+)\.(?P<number>\d+)\.(?P<part>\w+)\.(?P<leaf>weight|bias)")
# transformers' steps for loading that leave a matrix's rows whole, by what they do to it.
_STACKING = {"MergeModulelist", "Concatenate"}
_DIVIDING = {"Chunk", "Split"}
_REORIENTING = {"Transpose", "Interleave"}


class Names:
    """A model's parameters, by the names that checkpoints have for them."""

    def __init__(self, model: Any) -> None:
        self.state = model.state_dict(keep_vars=True)
        self.conversions = get_model_conversion_mapping(model)
        self._prefix = model.base_model_prefix
        self._converters = [c for c in self.conversions if isinstance(c, WeightConverter)]
        self._renamings = [c for c in self.conversions if not isinstance(c, WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}

    def target(self, key: str) -> tuple[str, str | None]:
        """The name of the parameter for `key`, and the pattern of its converter if it needs one."""
        context = self._prefix, self.state
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, *context)
        if renamed not in self.state and key in self.state:
            return key, None
        return renamed, pattern

    def converter(self, pattern: str) -> Any:
        return self._by_pattern[pattern]

    def steps(self, pattern: str | None) -> set[str]:
        operations = self.converter(pattern).operations if pattern else ()
        return {type(operation).__name__ for operation in operations}


class Binding:
    """The `entries`, `others` and `ledger` of a `ModelMap`, for a model on the meta device."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.checkpoint, self.roles, self.names = checkpoint, Roles(model), Names(model)
        self.ledger = Ledger(checkpoint, dict(self._parameters()))
        self.entries: dict[str, Entry] = {}
        self.others: dict[str, Role] = {}
        converted: dict[str, list[tuple[Weight, str]]] = {}
        for key, weight in checkpoint.weights.items():
            target, pattern = self.names.target(key)
            if self._bind_one_expert(weight, target, pattern) or target not in self.names.state:
                continue
            if self._bind_stack(weight, target, pattern):
                continue
            if pattern is None:
                self._bind_plain(weight, target)
            else:
                converted.setdefault(target, []).append((weight, pattern))
        for target, sources in converted.items():
            self._bind_converted(target, sources)
        self._tie()

    def _parameters(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The model's state, with stacked experts apart, as checkpoints may hold either."""
        for key, tensor in self.names.state.items():
            if key.rpartition(".")[0] not in self.roles.stacks:
                yield key, tuple(tensor.shape)
        for path, stack in self.roles.stacks.items():
            for part, weight, bias in stack.linears(0):
                for number in range(len(stack)):
                    yield f"{path}.{number}.{part}.weight", tuple(weight.shape)
                    if bias is not None:
                        yield f"{path}.{number}.{part}.bias", tuple(bias.shape)

    def _bind_plain(self, weight: Weight, target: str) -> None:
        path, _, leaf = target.rpartition(".")
        module = self.roles.modules[path]
        transposed = modules.is_conv1d(module) and leaf == "weight"
        is_flipped = transposed and weight.storage == "mxfp4"
        self.ledger.fill(target, weight.shape[:: -1 if is_flipped else 1], weight.key)
        is_linear = leaf == "weight" and modules.linear_weight(module) is not None
        self._enter(weight, path, [path] if is_linear else [], transposed)

    def _bind_converted(self, target: str, sources: list[tuple[Weight, str]]) -> None:
        """Runs transformers' converter on empty tensors, to learn what they become."""
        first, pattern = sources[0]
        converter, model = copy.deepcopy(self.names.converter(pattern)), self.roles.model
        for weight, own in sources:
            converter.add_tensor(target, weight.key, own, torch.empty(weight.shape, device="meta"))
        with blaming(f"{first.key} and the tensors that go with it do not fit config.json"):
            results = converter.convert(target, model=model, config=model.config)
        for name, result in results.items():
            tensor = result[0] if isinstance(result, list) else result
            self._fill_whole(name, tensor.shape, [weight.key for weight, _ in sources])
        paths = [name.removesuffix(".weight") for name in results]
        found = [self.roles.modules.get(path) for path in paths]
        is_divided = (
            self.names.steps(pattern) <= _DIVIDING
            and all(step.dim == 0 for step in converter.operations)
            and all(type(module) is torch.nn.Linear for module in found)
        )
        for weight, _ in sources:
            self._enter(weight, target.rpartition(".")[0], paths if is_divided else [])

    def _fill_whole(self, target: str, shape: torch.Size, keys: list[str]) -> None:
        """Like the ledger's `fill`, but `target` may be a stack of experts."""
        path, _, leaf = target.rpartition(".")
        stack = self.roles.stacks.get(path)
        if stack is None or leaf not in stack.tensors:
            return self.ledger.fill(target, shape, *keys)
        self.ledger.require_shape(keys[0], shape, stack.tensors[leaf].shape)
        end = "bias" if leaf.endswith("_bias") else "weight"
        for part in EXPERT_PARTS[leaf.removesuffix("_bias")]:
            for number in range(len(stack)):
                self.ledger.fill(f"{path}.{number}.{part}.{end}", None, keys[0])
        self.ledger.use(*keys)

    def _enter(
        self, weight: Weight, path: str, linears: list[str], transposed: bool = False
    ) -> None:
        """`linears` are the modules that take the weight's rows in turn, if any do."""
        role, name = self.roles.of(path), weight.key.removesuffix(".weight")
        is_matrix = len(weight.shape) == 2 and name != weight.key and weight.values.nbytes
        if role == Role.BLOCK and not (linears and is_matrix):
            role = Role.UNKNOWN
        if not is_matrix:
            is_buffer = weight.key.rpartition(".")[2] in self.roles.modules[path]._buffers
            if is_bulky(weight) and not is_buffer:
                self.others[weight.key] = role
            return
        matrix = self.checkpoint.matrix(weight, [name, *linears], transposed)
        slots, start = [], 0
        for linear in linears:
            height = self.names.state[f"{linear}.weight"].shape[transposed]
            slots.append(Slot(linear, range(start, start + height)))
            start += height
        is_usual = len(linears) == 1 and type(self.roles.modules[path]) is torch.nn.Linear
        split = self.roles.split(path) if linears else None
        self.entries[name] = Entry(matrix, role, tuple(slots), None, split, is_usual)

    def _bind_stack(self, weight: Weight, target: str, pattern: str | None) -> bool:
        path, _, leaf = target.rpartition(".")
        stack, steps = self.roles.stacks.get(path), self.names.steps(pattern)
        if stack is None or not steps <= _REORIENTING or (pattern and leaf not in EXPERT_PARTS):
            return False
        if leaf not in EXPERT_PARTS:  # a bias, which is cut along with its weight
            self._fill_whole(target, torch.Size(weight.shape), [weight.key])
            return True
        expected = stack.tensors[leaf].shape
        flips = "Transpose" in steps and weight.shape != expected
        transposed = stack.transposed != flips and weight.storage != "mxfp4"
        shape = weight.shape if transposed == stack.transposed else _flipped(weight.shape)
        self._fill_whole(target, torch.Size(shape), [weight.key])
        owner = weight.key.removesuffix(".weight").rpartition(".")[0]
        module_name = path.rpartition(".")[2]
        stored_as = owner if owner.endswith(f".{module_name}") else f"{owner}.{module_name}"
        bias = self.checkpoint.weights.get(f"{weight.key}_bias")
        interleaved = stack.interleaved or "Interleave" in steps
        parts = EXPERT_PARTS[leaf]
        self._enter_experts(
            ExpertTensor(weight, stored_as, parts, path, None, bias, transposed, interleaved)
        )
        return True

    def _bind_one_expert(self, weight: Weight, target: str, pattern: str | None) -> bool:
        """Whether `weight` is one expert's, for a module that holds them stacked."""
        found = _ONE_EXPERT.fullmatch(weight.key)
        is_native = target in self.names.state
        if not found or (is_native and not (pattern and self.names.steps(pattern) <= _STACKING)):
            return False
        if is_native:
            assert pattern is not None
            parts = EXPERT_PARTS.get(target.rpartition(".")[2], ())
            if len(sources := self.names.converter(pattern).source_patterns) == len(parts):
                parts = (parts[sources.index(pattern)],)
        else:  # as we write experts that were stacked
            target, _ = self.names.target(f"{found['stack']}.down_proj")
            parts = EXPERT_PARTS.get(found["part"], ())
        path, number = target.rpartition(".")[0], int(found["number"])
        if path not in self.roles.stacks or not parts or not weight.shape:
            return False
        rows, *columns = weight.shape
        for part in parts:
            parameter = f"{path}.{number}.{part}.{found['leaf']}"
            self.ledger.fill(parameter, (rows // len(parts), *columns), weight.key)
        if found["leaf"] == "weight":
            bias = self.checkpoint.weights.get(weight.key.removesuffix("weight") + "bias")
            interleaved = self.roles.stacks[path].interleaved
            tensor = ExpertTensor(weight, found["stack"], parts, path, number, bias)
            self._enter_experts(replace(tensor, interleaved=interleaved), is_native)
        return True

    def _enter_experts(self, tensor: ExpertTensor, is_native: bool = False) -> None:
        assert tensor.path is not None
        for entry in tensor.entries(self.checkpoint, self.roles.of(tensor.path)):
            self.entries[entry.name] = replace(entry, stock_can_load=is_native)

    def _tie(self) -> None:
        """Parameters that are one tensor need it stored once."""
        groups: dict[int, list[str]] = {}
        for key, tensor in self.names.state.items():
            groups.setdefault(id(tensor), []).append(key)
        by_path = {slot.path: entry for entry in self.entries.values() for slot in entry.slots}
        for keys in (keys for keys in groups.values() if len(keys) > 1):
            unfilled = [key for key in keys if key in self.ledger.missing]
            filled = [key.removesuffix(".weight") for key in keys if key not in unfilled]
            if not filled:
                continue
            self.ledger.excuse(unfilled)
            entry = by_path.get(filled[0])
            if entry and entry.role == Role.BLOCK:
                rows = range(entry.matrix.n)
                more = (Slot(key.removesuffix(".weight"), rows) for key in unfilled)
                slots = (*entry.slots, *more)
                self.entries[entry.name] = replace(entry, slots=slots, stock_can_load=False)


def _flipped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *reversed(shape[-2:]))
