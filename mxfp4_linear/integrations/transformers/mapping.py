"""Makes the `ModelMap` of a checkpoint, or of a model in memory, by asking transformers' model."""

import copy
import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_linear.integrations.transformers import architecture, modules
from mxfp4_linear.integrations.transformers.architecture import UnknownArchitecture
from mxfp4_linear.integrations.transformers.binding import Binding, Names
from mxfp4_linear.integrations.transformers.roles import Roles
from weight_tools.checkpoint.files import MODULES, Files, Location
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.tensors import StoredFile, StoredTensor
from weight_tools.checkpoint.writer import without_quantization
from weight_tools.model import guess
from weight_tools.model.entries import Role
from weight_tools.model.map import ModelMap

SPECULATIVE = "speculative layer"
SPECULATIVE_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_SPECULATIVE_MODULE = re.compile(r"(^|[._])mtp([._]|\d)")
# Buffers that models once stored, and now compute.
_OBSOLETE = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


@dataclass(kw_only=True)
class TransformersMap(ModelMap):
    """A map that came from a model, and keeps it: on the meta device."""

    roles: Roles
    conversions: list[Any]  # transformers' record of how the checkpoint's names differ

    def is_in_blocks(self, key: str) -> bool:
        return key.startswith(tuple(f"{path}." for path in self.roles.blocks))


def open_map(model: Location, weights: bool = True) -> ModelMap:
    """A balanced map of a folder or a Hub name; guessed if transformers lacks the model."""
    result = map_or_guess(Checkpoint.open(model, weights))
    result.ledger.require_balance()
    return result


def map_or_guess(checkpoint: Checkpoint) -> ModelMap:
    try:
        return map_checkpoint(checkpoint)
    except UnknownArchitecture as error:
        return guess.guess_map(checkpoint, error.reason)


def map_checkpoint(checkpoint: Checkpoint) -> TransformersMap:
    """The ledger may be left unbalanced."""
    config = architecture.read_config(checkpoint)
    model = architecture.empty_model(config, checkpoint.dtype)
    if not checkpoint.tensors:
        made_up = map_model(model, checkpoint.files.config)
        # Weights that a server makes up still follow the config's scheme.
        return replace(made_up, checkpoint=checkpoint) if checkpoint.scheme.groups else made_up
    is_own_class = type(model).__name__ in (config.architectures or [type(model).__name__])
    is_doubtful = "auto_map" in checkpoint.files.config or not is_own_class
    try:
        result = _map(checkpoint, model)
        if result.ledger.missing and (checkpoint.files.folder / MODULES).exists():
            result = _map(checkpoint, model.base_model)  # an embedding model needs no head
        if is_doubtful and (result.ledger.left_over or not is_own_class):
            result.ledger.require_balance()
    except ValueError as error:
        if not is_doubtful:
            raise
        raise UnknownArchitecture(
            f"the checkpoint was made for other code than transformers' {type(model).__name__} "
            f"({str(error).partition(': ')[0]})"
        ) from error
    return result


def map_for_its_code(checkpoint: Checkpoint, model: Any) -> TransformersMap:
    """The balanced map of `checkpoint`. Where transformers lacks its code, `model` has that."""
    try:
        result = map_checkpoint(checkpoint)
    except UnknownArchitecture:
        result = _map(checkpoint, _built_again(model))
    result.ledger.require_balance()
    return result


def describes(layout: TransformersMap, model: Any) -> bool:
    own, other = (
        {key: tensor.shape for key, tensor in each.state_dict().items()}
        for each in (layout.roles.model, model)
    )
    return type(layout.roles.model) is type(model) and own == other


def map_onto(source: TransformersMap, model: Any) -> TransformersMap:
    """The map for a `model` that may be a part of the checkpoint's, or have a head of its own."""
    if describes(source, model):
        return source
    result = _map(source.checkpoint, _built_again(model), is_part=True)
    result.ledger.excuse([key for key in result.ledger.missing if not result.is_in_blocks(key)])
    result.ledger.require_balance()
    return result


def _built_again(model: Any) -> Any:
    """On the meta device, and with its ties, which a model that is still loading lacks."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    return architecture.empty_model(config, model.dtype, type(model))


def map_model(model: Any, config: dict[str, Any] | None = None) -> TransformersMap:
    """The map of the unquantized checkpoint that `model` would be saved as. It has no values."""
    outline = modules.outline(model)
    tensors = {
        key: StoredTensor(tensor.dtype, tuple(tensor.shape), key, StoredFile(Path()), 0)
        for key, tensor in revert_weight_conversion(outline, untied_state(outline)).items()
    }
    settings = without_quantization(config or model.config.to_dict())
    return _map(Checkpoint(Files(Path(), settings, tensors)), outline)


def untied_state(model: nn.Module) -> dict[str, Any]:
    """The state dict, with a tied tensor only where it first appears."""
    first = {id(t): (key, t) for key, t in reversed(model.state_dict(keep_vars=True).items())}
    return {key: tensor.detach() for key, tensor in reversed(first.values())}


def _map(checkpoint: Checkpoint, model: Any, is_part: bool = False) -> TransformersMap:
    binding = Binding(checkpoint, model)
    ledger, entries, others = binding.ledger, binding.entries, binding.others
    optional = model._keys_to_ignore_on_load_missing or ()
    ledger.excuse([key for key in ledger.missing if any(re.search(p, key) for p in optional)])
    ledger.enter_quantizers_tensors()
    ledger.drop(filter(_OBSOLETE.search, ledger.left_over), "the model computes it")
    unaccounted = dict(ledger.left_over)
    ledger.carry(_speculative(binding), SPECULATIVE)
    known = model._keys_to_ignore_on_load_unexpected or ()
    unused = [key for key in ledger.left_over if any(re.search(p, key) for p in known)]
    ledger.carry(ledger.left_over if is_part else unused, Role.UNUSED)
    if ledger.left_over and not ledger.missing:
        ledger.carry(_of_other_tasks(binding), Role.UNUSED)
    # Only names can tell what the tensors are that the model does not run.
    carried = {key: unaccounted[key] for key in ledger.carried}
    more_entries, more_others = guess.guess_entries(checkpoint, carried)
    for name, entry in more_entries.items():
        is_run = ledger.carried[entry.key] == SPECULATIVE
        entries[name] = entry if is_run else replace(entry, role=Role.UNUSED)
    others |= dict.fromkeys(more_others, Role.UNUSED)
    linears = [path for path, m in binding.roles.modules.items() if isinstance(m, nn.Linear)]
    used = [conversion for conversion in binding.names.conversions if _was_used(conversion)]
    return TransformersMap(
        checkpoint,
        ledger,
        entries,
        others,
        linears,
        bool(binding.roles.plan),
        roles=binding.roles,
        conversions=used,
    )


def _was_used(conversion: Any) -> bool:
    return not hasattr(conversion, "was_used") or conversion.was_used()  # new in transformers 5.6


def _speculative(binding: Binding) -> Iterator[str]:
    """Layers for multi-token prediction, which servers run and transformers does not."""
    counts = map(binding.checkpoint.setting, SPECULATIVE_COUNTS)
    count = next((count for count in counts if isinstance(count, int)), 0)
    extra = tuple(
        f"{path}.{len(binding.roles.modules[path]._modules) + more}."
        for path in binding.roles.blocks
        for more in range(min(count, 64))
    )
    for key in binding.ledger.left_over:
        spellings = key, binding.names.target(key)[0]
        if _SPECULATIVE_MODULE.search(key) or any(name.startswith(extra) for name in spellings):
            yield key


def _of_other_tasks(binding: Binding) -> Iterator[str]:
    """Left-over tensors that the same model has when it is built for another task."""
    model = binding.roles.model
    for other in vars(importlib.import_module(type(model).__module__)).values():
        is_model = isinstance(other, type) and issubclass(other, PreTrainedModel)
        if not (is_model and other.config_class is type(model.config) and other is not type(model)):
            continue
        try:
            names = Names(architecture.empty_model(model.config, model.dtype, other))
        except ValueError:
            continue  # it needs settings that this config lacks, so it did not write the tensors
        yield from (key for key in binding.ledger.left_over if names.target(key)[0] in names.state)
