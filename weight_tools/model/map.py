"""One description of a checkpoint's model, which every command and server works from."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from weight_tools.checkpoint import cache_scales
from weight_tools.checkpoint.reader import Checkpoint, Weight, unknown_arrangement
from weight_tools.checkpoint.scheme import Contents, LayerScheme, unsupported
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.model import servers
from weight_tools.model.entries import Entry, Role
from weight_tools.model.ledger import Ledger


@dataclass
class ModelMap:
    """The model gives each matrix its role, and the headers tell how it is stored."""

    checkpoint: Checkpoint
    ledger: Ledger
    entries: dict[str, Entry]  # every matrix, and stacked experts one by one
    others: dict[str, Role]  # the remaining tensors of two or more dimensions, by key
    linear_paths: Collection[str] = ()  # of all the model's linear modules, stored or not
    has_tp_plan: bool = False  # whether the model itself says how its layers are divided
    why_guessed: str | None = None  # where there is no model to ask, and names had to do

    def __post_init__(self) -> None:
        self._require_every_quantized_tensor_read()
        self._require_transforms_applied()

    @cached_property
    def layers(self) -> dict[str, list[Entry]]:
        """The entries by the layer that a server builds: fused, or all of a block's experts."""
        dense = {name: entry for name, entry in self.entries.items() if entry.expert is None}
        layers = {
            layer: [self.entries[name] for name in parts]
            for layer, parts in servers.fuse(dense).items()
        }
        for entry in self.entries.values():
            if entry.expert:
                layers.setdefault(entry.expert.stack, []).append(entry)
        return layers

    def is_carried(self, entry: Entry) -> bool:
        return entry.key in self.ledger.carried

    def remainder(
        self, taken: Collection[str], with_carried: bool = True
    ) -> dict[str, StoredTensor | LazyTensor]:
        """What an unquantized checkpoint would hold besides the weights of the entries `taken`."""
        left_out = {} if with_carried else self.ledger.carried
        matrices = [entry.matrix for entry in self.entries.values() if entry.key not in left_out]
        cut = {matrix.stack for matrix in matrices if matrix.name in taken or matrix.scheme}
        rest: dict[str, StoredTensor | LazyTensor] = {}
        used = {*self.ledger.dropped, *self.ledger.cache_scales}
        used.update(part.name for key in left_out for part in self.checkpoint.weights[key].parts)
        for matrix in matrices:
            name = matrix.name
            if not (name in taken or matrix.scheme or (matrix.stack and matrix.stack in cut)):
                continue
            used.update(part.name for part in matrix.parts)
            if name not in taken:
                rest[f"{name}.weight"] = matrix.unquantized()
            if bias := matrix.stack_bias:
                rest[f"{name}.bias"] = LazyTensor(bias.dtype, (matrix.n,), matrix.read_bias)
        return {key: t for key, t in self.checkpoint.tensors.items() if key not in used} | rest

    def cache_scales(self) -> dict[str, StoredTensor]:
        return {
            name: self.checkpoint.tensors[key]
            for key in self.ledger.cache_scales
            for name in cache_scales.standard_names(key)
        }

    def contents(self, schemes: Mapping[str, LayerScheme]) -> Contents:
        """What to declare, in every spelling, when the entries in `schemes` are written packed."""
        packed = {
            s: scheme for name, scheme in schemes.items() for s in self.entries[name].spellings
        }
        matrices = [entry for entry in self.entries.values() if entry.role != Role.EMBEDDING]
        # A tied head has no tensor, yet loaders build a linear layer for it.
        names = ["lm_head", *(name for entry in matrices for name in entry.spellings)]
        return Contents(
            packed,
            [name for name in dict.fromkeys([*names, *self.linear_paths]) if name not in packed],
            all(self.entries[name].stock_can_load for name in schemes),
            self.checkpoint.scheme.kv_cache,
            self.needs_gpt_oss_format(schemes),
        )

    def needs_gpt_oss_format(self, packed: Collection[str]) -> bool:
        """Whether stock tools would find these entries in no other format."""
        is_gpt_oss = self.checkpoint.setting("model_type") == "gpt_oss"
        return is_gpt_oss and any(self.entries[name].expert for name in packed)

    def _require_every_quantized_tensor_read(self) -> None:
        read = {entry.matrix.stored.name for entry in self.entries.values()}
        for key, weight in self.checkpoint.weights.items():
            is_pending = key in self.ledger.left_over  # the ledger has the better message
            if weight.storage and weight.values.name not in read and not is_pending:
                raise unknown_arrangement(key)

    def _require_transforms_applied(self) -> None:
        """Passing over a transform would change the model in silence."""
        scheme = self.checkpoint.scheme
        if not (scheme.declares_transform and self.checkpoint.is_quantized):
            return
        for entry in self.entries.values():
            is_linear = entry.role == Role.BLOCK or entry.slots
            if is_linear and not entry.matrix.scheme and scheme.transform(entry.spellings):
                raise unsupported(f"a transform on the unpacked weight of {entry.name}")
        if not any(e.matrix.scheme and e.matrix.scheme.transform for e in self.entries.values()):
            raise ValueError(
                "config.json declares a transform whose targets match no layer: correct them"
            )


def is_bulky(weight: Weight) -> bool:
    """Whether a tensor is more than a vector, and so worth a line if it stays unquantized."""
    is_vector = math.prod(weight.shape) <= max(weight.shape, default=1)
    return not (is_vector or weight.key.endswith("bias"))
