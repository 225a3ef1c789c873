"""Quantizes a model that is already in memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from mxfp4_linear import backends
from mxfp4_linear.integrations.transformers import modules, quantizer, routed
from mxfp4_linear.integrations.transformers.experts import Experts
from mxfp4_linear.integrations.transformers.fitting import Treatment, fit_in_memory
from mxfp4_linear.integrations.transformers.mapping import map_model
from mxfp4_linear.integrations.transformers.modules import Piece
from mxfp4_linear.integrations.transformers.skeleton import stack_path
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import logger
from weight_tools.codec import quantize, require_finite
from weight_tools.model.entries import Role
from weight_tools.model.map import ModelMap
from weight_tools.model.policy import Policy, require_coverage, require_size, select
from weight_tools.patterns import IgnoreList
from weight_tools.progress import Progress, silent


@dataclass(frozen=True)
class _Swap:
    path: str  # of a linear layer, or of a stack of experts
    name: str = ""  # of a linear layer's entry, in a transformers model
    is_stack: bool = False


def quantize_model(
    model: nn.Module,
    ignore: Iterable[str] | None = None,
    activations: str = "auto",
    *,
    rule: str = "even",
    transform: Tensor | str | None = None,
    progress: Progress = silent,
) -> nn.Module:
    """Swap the model's linear layers and experts for MXFP4 ones, in place. Returns `model`.

    `transform` is "none", "hadamard", matrices, or "wush" to fit one to each block with no text.
    `ignore` takes names, globs and `re:` patterns, and is ["lm_head"] by default. Of a
    transformers model, only the stack of blocks and an untied output head can be chosen.
    """
    if modules.linear_weight(model) is not None:
        raise ValueError("a single layer cannot be swapped in place: use MXFP4Linear.from_linear")
    patterns = IgnoreList(["lm_head"] if ignore is None else ignore)
    owners: dict[str, tuple[nn.Module, ModelMap]] = {}
    swaps = list(_choose(model, "", patterns, owners))
    for complaint in patterns.complaints():
        logger.warning(complaint)
    identities = dict(_inspect(model, swaps))
    fitted = _fit(owners, activations, transform, progress)
    transform = None if isinstance(transform, str) and transform in ("auto", "wush") else transform
    # Stacks and layers go one at a time, so that each one's memory is free before the next.
    swapped: dict[tuple[int, int], nn.Module] = {}
    for done, (swap, identity) in enumerate(identities.items(), 1):
        if swap.is_stack:
            swapped[identity] = _quantize_experts(model, swap.path, activations, rule)
        elif identity not in swapped:
            own, mode = fitted.get(swap.name, (transform, activations))
            swapped[identity] = _quantize(model.get_submodule(swap.path), mode, rule, own)
        modules.replace_module(model, swap.path, swapped[identity])
        progress("Quantizing", done, len(identities))
    modules.share_transforms(model)
    quantizer.attach(model)
    return model


def _fit(
    owners: Mapping[str, tuple[Any, ModelMap]],
    activations: str,
    transform: Tensor | str | None,
    progress: Progress,
) -> dict[str, tuple[Tensor, str]]:
    """The transform and activations of each layer that one was fitted to, by its swap's name."""
    name = "none" if isinstance(transform, Tensor) else transform or "auto"
    if name == "wush" and not owners:
        raise ValueError(
            'transform="wush" runs the model on tokens, so it needs a transformers model'
        )
    fitted: dict[str, tuple[Tensor, str]] = {}
    for prefix, (model, layout) in owners.items():
        scaled_cores = backends.detect(model.device).has_scaled_cores
        treatment = Treatment.choose(layout, activations, name, scaled_cores)
        treatment = treatment.with_fit(partial(fit_in_memory, model, layout, progress))
        if treatment.note:
            logger.warning(treatment.note)
        mode = treatment.activations(is_fitted=True)
        fitted |= {prefix + key: (matrices, mode) for key, matrices in treatment.fitted.items()}
    return fitted


def _quantize(
    module: nn.Module, activations: str, rule: str, transform: Tensor | str | None
) -> MXFP4Linear:
    weight = modules.linear_weight(module)
    assert weight is not None
    linear = modules.dense_linear(weight.detach(), getattr(module, "bias", None))
    return MXFP4Linear.from_linear(linear, activations, rule, transform)


def _quantize_experts(model: nn.Module, path: str, activations: str, rule: str) -> nn.Module:
    loop = _as_loop(model.get_submodule(path))
    pieces = {
        name: Piece(quantize(layer.weight.detach(), rule), layer.bias, None, activations)
        for name, layer in loop.named_modules(prefix=path)
        if isinstance(layer, nn.Linear)
    }
    return routed.assemble(loop, path, pieces, next(loop.parameters()).dtype)


def _as_loop(stack: nn.Module) -> Experts:
    return stack if isinstance(stack, Experts) else Experts(stack)


def _choose(
    module: nn.Module, prefix: str, patterns: IgnoreList, owners: dict[str, Any]
) -> Iterator[_Swap]:
    """Outside transformers' models, every linear layer. Those models are entered in `owners`."""
    if isinstance(module, PreTrainedModel):
        owners[prefix] = module, map_model(module)
        yield from _choose_by_map(owners[prefix][1], prefix, patterns)
        return
    adapters = getattr(module, "adapter_layer_names", ())  # as PEFT marks its own matrices
    for name, child in module._modules.items():
        if child is None or name in adapters:
            continue
        if modules.linear_weight(child) is None:
            yield from _choose(child, f"{prefix}{name}.", patterns, owners)
        elif not patterns.match(prefix + name):
            yield _Swap(prefix + name)


def _choose_by_map(layout: ModelMap, prefix: str, patterns: IgnoreList) -> Iterator[_Swap]:
    roles = (Role.BLOCK,) if patterns.match("lm_head") else (Role.BLOCK, Role.HEAD)
    selection = select(layout, Policy(patterns, roles=roles, prefix=prefix))
    require_coverage(layout, selection)
    for name, reason in selection.kept.items():
        logger.info("%s stays unquantized: %s", name, reason)
    swaps = (
        _Swap(prefix + stack_path(entry), is_stack=True)
        if entry.expert
        else _Swap(prefix + slot.path, prefix + entry.name)
        for entry in map(layout.entries.__getitem__, selection.chosen)
        for slot in entry.slots
    )
    yield from dict.fromkeys(swaps)


def _inspect(model: nn.Module, swaps: list[_Swap]) -> Iterator[tuple[_Swap, tuple[int, int]]]:
    """The swaps to make, marked alike where the modules are tied.

    It changes nothing, so a weight that is refused leaves the model as it was.
    """
    tied = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for swap in swaps:
        module = model.get_submodule(swap.path)
        if any(modules.packed_modules(module)):
            continue
        if not swap.is_stack and id(module.weight) in tied:
            logger.info("%s stays unquantized: tied to an embedding", swap.path)
            continue
        layers = _as_loop(module) if swap.is_stack else module
        for path, layer in layers.named_modules(prefix=swap.path):
            if (weight := modules.linear_weight(layer)) is not None:
                _require_values(path, weight)
        yield swap, (id(module), 0) if swap.is_stack else (id(module.weight), id(module.bias))


def _require_values(path: str, weight: Tensor) -> None:
    if weight.is_meta:
        raise ValueError(f"{path} has no values (it is on the meta device): use load_model")
    require_size(path, *weight.shape)
    require_finite(weight, path)
