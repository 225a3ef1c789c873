"""Saves a model with MXFP4 layers as a checkpoint that `mxfp4 convert` could have made."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.integrations.transformers.experts import Experts
from mxfp4_linear.integrations.transformers.inheritance import Inheritance
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_model, untied_state
from mxfp4_linear.integrations.transformers.routed import Projection, RoutedExperts
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import logger
from weight_tools.checkpoint.companions import copy_companions, require_publishable
from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.files import CONFIG, Location
from weight_tools.checkpoint.matrices import dequantize_mxfp4
from weight_tools.checkpoint.scheme import Contents
from weight_tools.checkpoint.shards import plan_shards
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.checkpoint.writer import OutputLayer, Writer
from weight_tools.codec import BLOCK, MXFP4Tensor
from weight_tools.model.entries import Entry
from weight_tools.model.policy import parts_differ, require_alike, require_format
from weight_tools.progress import silent

_Packed = MXFP4Linear | Projection


def save_model(model: Any, save_directory: Location, format: str = "compressed-tensors") -> None:
    """Write a quantized transformers model's weights and configs. The tokenizer saves itself."""
    destination = Destination(Path(save_directory).expanduser())
    if (destination.folder / CONFIG).exists() or any(destination.folder.glob("*.safetensors")):
        raise ValueError(f"{destination.folder} already holds a checkpoint: name a new folder")
    writer, contents, inherited = _plan(model, format)
    require_publishable(inherited.files, inherited.folder)
    config = inherited.settle(json.loads(model.config.to_json_string()))
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    with destination.claim(None):
        shards = plan_shards(writer.jobs)
        destination.write_shards(shards, silent)
        copy_companions(inherited.files, inherited.folder, destination.folder)
        if model.can_generate():
            model.generation_config.to_json_file(destination.folder / "generation_config.json")
        destination.publish(shards, writer.config(config, contents, {}))


def as_checkpoint(model: Any) -> dict[str, Tensor]:
    """The tensors for transformers' `save_pretrained` to write, whose config this sets too."""
    writer, contents, inherited = _plan(model, "compressed-tensors")
    # transformers declares the model's own dtype, and compressed-tensors unpacks only to bf16.
    can_load = contents.stock_can_load and model.dtype == torch.bfloat16
    written = writer.config({}, replace(contents, stock_can_load=can_load), {})
    tensors = {
        key: tensor.detach().to("cpu", copy=key.endswith("transform"))  # layers share those
        for job in writer.jobs
        for key, tensor in job.run()[0].items()
    }
    inherited.settle(vars(model.config))
    model.config.quantization_config = written["quantization_config"]
    model._weight_conversions = []  # the names are the checkpoint's already
    return tensors


def _plan(model: Any, format: str) -> tuple[Writer, Contents, Inheritance]:
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "the model holds a PEFT adapter, for which a checkpoint has no place: save the adapter "
            "with the PEFT model's save_pretrained, and the base after its unload()"
        )
    layout = map_model(model)
    layers, rest = _contents(model, layout)
    if not layers:
        raise ValueError("the model has no MXFP4 layers to save: call quantize_model first")
    require_format(layout, layers, format)
    inherited = Inheritance.of(model)
    writer = Writer(inherited.layers | layers, inherited.rest | rest, format)
    require_alike(layout, writer.schemes)
    return writer, inherited.contents(layout, writer.schemes), inherited


def _contents(
    model: Any, layout: TransformersMap
) -> tuple[dict[str, OutputLayer], dict[str, LazyTensor | StoredTensor]]:
    """The MXFP4 layers and the other tensors, by their names in a checkpoint."""
    found = dict(model.named_modules(remove_duplicate=False))
    for path, module in list(found.items()):
        if isinstance(module, RoutedExperts):
            found |= {f"{path}.{name}": projection for name, projection in module.projections()}
    layers: dict[str, OutputLayer] = {}
    rest: dict[str, LazyTensor | StoredTensor] = {}
    written: set[str] = set()
    for layer, parts in layout.layers.items():
        held = {entry.name: _holders(entry, found) for entry in parts}
        is_packed = [isinstance(m, _Packed) for own in held.values() for m in own]
        is_storable = all(is_packed) and not any(entry.matrix.k % BLOCK for entry in parts)
        if any(is_packed) and not is_storable:
            reason = f"K is no multiple of {BLOCK}" if all(is_packed) else "a part is unquantized"
            logger.warning("%s is saved dequantized: %s", layer, reason)
        for entry in parts:
            own = held[entry.name]
            if not own or not (any(is_packed) or entry.expert or entry.matrix.transposed):
                continue
            written.update(f"{slot.path}.weight" for slot in entry.slots)
            if is_storable:
                layers[entry.name] = _output_layer(entry.name, own)
            else:
                rest[f"{entry.name}.weight"] = entry.matrix.unquantized(
                    functools.partial(_dense, own)
                )
            if entry.expert and own[0].bias is not None:
                rest[f"{entry.name}.bias"] = LazyTensor.of(own[0].bias)
    others = {key: t for key, t in _state(model, found).items() if key not in written}
    converted = revert_weight_conversion(layout.roles.model, others)
    return layers, rest | {name: LazyTensor.of(tensor) for name, tensor in converted.items()}


def _holders(entry: Entry, found: dict[str, Any]) -> list[Any]:
    """The modules that hold the entry's rows, in order. None for experts that are still stacked."""
    return list({rows: found[path] for path, rows in entry.slots if path in found}.values())


def _state(model: nn.Module, found: dict[str, nn.Module]) -> dict[str, Tensor]:
    """What the unquantized model would hold, less packed weights and experts that are apart."""
    state = {}
    for key in untied_state(modules.outline(model)):
        path, _, leaf = key.rpartition(".")
        module = found[path]
        if not (
            isinstance(module, Experts | RoutedExperts)
            or (isinstance(module, MXFP4Linear) and leaf != "bias")
        ):
            with align_module_device(module, "cpu" if has_offloaded_params(module) else None):
                state[key] = getattr(module, leaf).detach()
    return state


def _output_layer(name: str, layers: Sequence[_Packed]) -> OutputLayer:
    first, n = layers[0], sum(layer.out_features for layer in layers)
    if not all(_are_alike(first, layer) for layer in layers[1:]):
        raise parts_differ(name)

    def compute() -> tuple[MXFP4Tensor, None]:
        parts = [layer.quantized_weight() for layer in layers]
        codes, scales = torch.cat([q.codes for q in parts]), torch.cat([q.scales for q in parts])
        return MXFP4Tensor(codes, scales, torch.Size((n, first.in_features))), None

    transform = None if first.transform is None else LazyTensor.of(first.transform)
    return OutputLayer(n, first.in_features, first.activations, transform, compute)


def _are_alike(one: _Packed, other: _Packed) -> bool:
    return (
        modules.are_equal(one.transform, other.transform) and one.activations == other.activations
    )


def _dense(layers: Sequence[nn.Module]) -> Tensor:
    weights = [
        dequantize_mxfp4(layer.quantized_weight(), layer.transform, torch.float32)
        if isinstance(layer, _Packed)
        else modules.linear_weight(layer)
        for layer in layers
    ]
    return torch.cat([weight for weight in weights if weight is not None])
