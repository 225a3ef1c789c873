"""The tensors and the config of an MXFP4 checkpoint."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from weight_tools.checkpoint.formats import compressed_tensors, native, quark
from weight_tools.checkpoint.scheme import (
    FORMAT_VERSION,
    RECORD,
    Contents,
    InputTransform,
    LayerScheme,
    declared_dtype,
)
from weight_tools.checkpoint.shards import Job, Result
from weight_tools.checkpoint.stacking import is_piece, stack_experts
from weight_tools.checkpoint.tensors import LazyTensor, Spec, StoredTensor
from weight_tools.codec import BLOCK, MXFP4Tensor
from weight_tools.transforms import hadamard

_CONFIG_WRITERS = {
    "compressed-tensors": compressed_tensors.write_config,
    "quark": quark.write_config,
    "gpt-oss": native.write_gpt_oss_config,
}
FORMATS = tuple(_CONFIG_WRITERS)


@dataclass(frozen=True)
class OutputLayer:
    """One MXFP4 layer to write. `compute` gives its weight, and its error if that is known."""

    n: int
    k: int
    activations: str
    transform: StoredTensor | LazyTensor | None
    compute: Callable[[], tuple[MXFP4Tensor, float | None]]


class Writer:
    """Lays out `layers` and the `rest` of a model's tensors in one of `FORMATS`."""

    def __init__(
        self,
        layers: Mapping[str, OutputLayer],
        rest: Mapping[str, StoredTensor | LazyTensor],
        format: str,
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
        self._format = format
        codes = compressed_tensors.CODES if format == "compressed-tensors" else "weight"
        self.schemes = {
            name: LayerScheme("mxfp4", layer.activations, codes, _classify(layer.transform))
            for name, layer in layers.items()
        }
        if format != "compressed-tensors" and any(
            scheme.transform for scheme in self.schemes.values()
        ):
            raise ValueError("transforms are written only in the compressed-tensors format")
        self.jobs = [_copy_job(name, tensor) for name, tensor in rest.items()]
        self.jobs += [_layer_job(name, layer, self.schemes[name]) for name, layer in layers.items()]
        for name, scheme in self.schemes.items():
            if scheme.transform and scheme.transform.kind == "hadamard":
                self.jobs.append(_hadamard_job(name, scheme.transform.size))
                break
        if format == "gpt-oss":
            _require_only_experts(self.schemes, rest)
            self.jobs = stack_experts(self.jobs)

    def config(
        self, source: Mapping[str, Any], contents: Contents, recipe: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The `source` config with our `quantization_config`."""
        quantization = _CONFIG_WRITERS[self._format](contents)
        quantization[RECORD] = {"format_version": FORMAT_VERSION, **recipe}
        config = without_quantization(source) | {"quantization_config": quantization}
        if (dtype := declared_dtype(source)) in ("float16", "float32"):
            # compressed-tensors unpacks to bf16, and a model of any other dtype then cannot run.
            is_for_stock = quantization.get("quantization_status") == "compressed"
            config.pop("torch_dtype", None)
            config["dtype"] = "bfloat16" if is_for_stock else dtype
            quantization[RECORD]["dtype"] = dtype
        return config


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = copy.deepcopy(dict(config))
    for part in plain, plain.get("text_config"):
        if isinstance(part, dict):
            part.pop("quantization_config", None)
    return plain


def _require_only_experts(schemes: Mapping[str, LayerScheme], rest: Iterable[str]) -> None:
    dense = [name for name in rest if re.search(r"\bexperts\..*(weight|_proj)$", name)]
    odd = [n for n, s in schemes.items() if s.activations != "bf16" or not is_piece(n)]
    if dense or odd:
        raise ValueError(
            "gpt-oss's format holds all experts in MXFP4 for bf16 activations, and nothing else, "
            f"which {(dense + odd)[0]} does not fit: use the default format"
        )


def _classify(transform: StoredTensor | LazyTensor | None) -> InputTransform | None:
    if transform is None:
        return None
    size = transform.shape[-1]
    is_hadamard = len(transform.shape) == 2 and torch.equal(
        transform.read().cpu(), hadamard(size, transform.dtype)
    )
    return InputTransform("hadamard" if is_hadamard else "per_block", size)


def _copy_job(name: str, tensor: StoredTensor | LazyTensor) -> Job:
    return Job(name, {name: tensor}, lambda: ({name: tensor.read()}, {}))


def _hadamard_job(layer: str, size: int) -> Job:
    """compressed-tensors keeps the shared matrix once, unnormalised, under the first layer."""
    signs = LazyTensor(torch.float64, (size, size), hadamard(size, torch.float64).sign)
    return _copy_job(f"{layer}.{compressed_tensors.HADAMARD_TENSOR}", signs)


def _layer_job(name: str, layer: OutputLayer, scheme: LayerScheme) -> Job:
    outputs = {
        f"{name}.{scheme.codes}": Spec(torch.uint8, (layer.n, layer.k // 2)),
        f"{name}.weight_scale": Spec(torch.uint8, (layer.n, layer.k // BLOCK)),
    }
    if layer.transform and scheme.transform and scheme.transform.tensor:
        size = scheme.transform.size
        spec = Spec(layer.transform.dtype, (layer.k // size, size, size))
        outputs[f"{name}.{scheme.transform.tensor}"] = spec
    return Job(name, outputs, partial(_compute_layer, name, layer, outputs))


def _compute_layer(name: str, layer: OutputLayer, outputs: Mapping[str, Spec]) -> Result:
    q, error = layer.compute()
    codes, scales, *matrices = outputs
    tensors = {codes: q.codes, scales: q.scales}
    if matrices and layer.transform:
        tensors[matrices[0]] = layer.transform.read().expand(outputs[matrices[0]].shape)
    return tensors, {} if error is None else {name: error}
