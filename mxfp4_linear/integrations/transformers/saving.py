"""Saves a model with `MXFP4Linear` layers as a checkpoint that `mxfp4 convert` could have made."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from mxfp4_linear.integrations.transformers import experts
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import logger
from weight_tools.checkpoint import names
from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.files import CONFIG, Location
from weight_tools.checkpoint.shards import plan_shards
from weight_tools.checkpoint.tensors import LazyTensor
from weight_tools.checkpoint.writer import OutputLayer, Writer
from weight_tools.codec import BLOCK
from weight_tools.progress import silent
from weight_tools.transforms import apply_blocks


def make_saveable(model: nn.Module) -> None:
    """transformers' own `save_pretrained` would write packed weights under a dense config."""
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(save_model, model)


def save_model(model: Any, save_directory: Location, format: str = "compressed-tensors") -> None:
    """Write a quantized transformers model's weights and configs. The tokenizer saves itself."""
    destination = Destination(Path(save_directory).expanduser())
    if (destination.folder / CONFIG).exists() or any(destination.folder.glob("*.safetensors")):
        raise ValueError(f"{destination.folder} already holds a checkpoint: name a new folder")
    layers, rest, kept = _contents(model)
    if not layers:
        raise ValueError("the model has no MXFP4Linear layers to save: call quantize_model first")
    writer = Writer(layers, rest, format)
    config = model.config.to_diff_dict()
    config |= {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    with destination.claim(None):
        shards = plan_shards(writer.jobs)
        destination.write_shards(shards, silent)
        if model.can_generate():
            model.generation_config.to_json_file(destination.folder / "generation_config.json")
        destination.publish(shards, writer.config(config, kept, {}))


def _contents(model: Any) -> tuple[dict[str, OutputLayer], dict[str, LazyTensor], list[str]]:
    """The MXFP4 layers, other tensors and unquantized layers, all by their checkpoint names."""
    found = dict(model.named_modules())
    apart = {
        path: _expert_names(model, path)
        for path, m in found.items()
        if isinstance(m, experts.Experts)
    }
    layers, rest, ours = {}, {}, set()
    for path, module in found.items():
        expert = names.EXPERT.match(path)
        if expert and expert["experts"] in apart:
            stack, parts = apart[expert["experts"]]
            name = f"{stack}.{expert['index']}.{parts.get(expert['part'], expert['part'])}"
        elif isinstance(module, MXFP4Linear):
            name = _stored_name(model, f"{path}.weight").removesuffix(".weight")
        else:
            continue
        ours.add(path)
        if module.bias is not None:
            rest[f"{name}.bias"] = LazyTensor.of(module.bias)
        if not isinstance(module, MXFP4Linear):
            rest[f"{name}.weight"] = LazyTensor.of(module.weight)
        elif module.in_features % BLOCK:
            logger.warning("%s is saved dequantized: its K is no multiple of %d", name, BLOCK)
            rest[f"{name}.weight"] = _dequantized(module, model.dtype)
        else:
            layers[name] = _output_layer(module)
    others = revert_weight_conversion(model, dict(_own_tensors(found, ours)))
    rest |= {name: LazyTensor.of(tensor) for name, tensor in others.items()}
    matrices = [key for key, t in rest.items() if key.endswith(".weight") and len(t.shape) == 2]
    return layers, rest, [key.removesuffix(".weight") for key in matrices]


def _own_tensors(found: dict[str, nn.Module], skip: set[str]) -> Iterable[tuple[str, Tensor]]:
    """The state of all other modules; a tied weight only where it first appears."""
    seen: set[int] = set()
    for path, module in found.items():
        state: dict[str, Tensor] = {}
        if path not in skip:
            module._save_to_state_dict(state, f"{path}." if path else "", keep_vars=True)
        yield from (
            (key, tensor.detach()) for key, tensor in state.items() if id(tensor) not in seen
        )
        seen.update(map(id, state.values()))


def _stored_name(model: Any, key: str) -> str:
    """`key` as the architecture's original checkpoints have it, which is what vLLM expects."""
    return next(iter(revert_weight_conversion(model, {key: torch.empty(2, 2, 2, device="meta")})))


def _expert_names(model: Any, path: str) -> tuple[str, dict[str, str]]:
    """What checkpoints call the experts at `path`, and those of their parts that differ."""
    stored = _stored_name(model, f"{path}.down_proj").removesuffix(".weight")
    expert = names.EXPERT.match(stored)
    if expert is None:
        return stored.rpartition(".")[0], {}
    numbered = {part: short for short, part in experts.NUMBERED_PARTS.items()}
    return expert["experts"], numbered if expert["part"] in experts.NUMBERED_PARTS else {}


def _output_layer(layer: MXFP4Linear) -> OutputLayer:
    transform = None if layer.transform is None else LazyTensor.of(layer.transform)
    n, k = layer.out_features, layer.in_features
    return OutputLayer(n, k, layer.activations, transform, lambda: (layer.quantized_weight(), None))


def _dequantized(layer: MXFP4Linear, dtype: torch.dtype) -> LazyTensor:
    def read() -> Tensor:
        weight = layer.dequantize()
        return (weight if layer.transform is None else apply_blocks(weight, layer.transform.mT)).to(
            dtype
        )

    return LazyTensor(dtype, (layer.out_features, layer.in_features), read)
