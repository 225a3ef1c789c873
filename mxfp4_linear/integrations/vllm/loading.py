"""From a checkpoint's tensors to one rank's shard of a layer, in plain MXFP4."""

import math
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.parameter import ModelWeightParameter

from mxfp4_linear.integrations.vllm.checkpoint import Stored
from weight_tools.checkpoint.matrices import dequantize_fp8
from weight_tools.checkpoint.scheme import InputTransform
from weight_tools.codec import BLOCK, MXFP4Tensor, quantize, require_finite, scale_values
from weight_tools.layouts.plain import round_up
from weight_tools.transforms import transform_weight


@dataclass(frozen=True)
class Recipe:
    stored: Stored
    unused: frozenset[str]  # tensors to accept and drop
    activations: str
    rule: str
    transform: InputTransform | None
    batch_invariant: bool
    is_dummy: bool  # vLLM makes up the weights


class Shard:
    """The parameters that receive a layer's tensors, and the weight that they make.

    A rank's share of K may begin or end inside a block. The shard then takes those blocks whole,
    so that its codes are the whole weight's, and its inputs are padded with zeros to match.
    """

    def __init__(
        self, layer: Any, recipe: Recipe, part_sizes: list[int], k: int, vllm_loader: Any
    ) -> None:
        self.recipe, self.vllm_loader = recipe, vllm_loader
        self.n, self.parts, self.is_split = sum(part_sizes), len(part_sizes), k < layer.input_size
        _require_whole_transform_blocks(layer, k, recipe.transform)
        first = layer.tp_rank * k if self.is_split else 0
        self.start = first // BLOCK * BLOCK
        self.stop = min(round_up(first + k, BLOCK), layer.input_size)
        self.padding = first - self.start, self.stop - first - k
        self.names: list[str] = []

    def create(self, layer: nn.Module, dtype: torch.dtype) -> None:
        """Register the parameters on the meta device: vLLM fills them a layer at a time."""
        stored, transform = self.recipe.stored, self.recipe.transform
        if stored.scheme is None:
            self._add_matrix(layer, "weight", dtype, 1)
        elif stored.scheme.weights == "fp8":
            self._add_matrix(layer, "weight", stored.fp8_dtype, 1)
            self._add_matrix(layer, stored.scales, torch.float32, self.fp8_run(), _load_fp8_scales)
        else:
            self._add_matrix(layer, stored.scheme.codes, torch.uint8, 2)
            self._add_matrix(layer, stored.scales, torch.uint8, BLOCK)
        if transform and transform.tensor:
            blocks = [(self.stop - self.start) // transform.size] * (transform.kind == "per_block")
            shape = self.parts, *blocks, transform.size, transform.size
            self._add(layer, transform.tensor, shape, torch.float32, _load_transform)
        for name in self.recipe.unused:
            _add_sink(layer, name)

    def is_complete(self, layer: nn.Module) -> bool:
        expected = sum(getattr(layer, name).numel() for name in self.names)
        return bool(get_layerwise_info(layer).load_numel >= expected)

    def take(self, layer: Any) -> tuple[MXFP4Tensor, Tensor | None]:
        """The weight and its transform. The loaded parameters are removed from `layer`."""
        tensors = {name: layer._parameters.pop(name).data for name in self.names}
        stored, shape = self.recipe.stored, torch.Size((self.n, self.stop - self.start))
        matrices = self._matrices(layer.prefix, tensors)
        if stored.scheme and stored.scheme.weights == "mxfp4":
            q = MXFP4Tensor(tensors[stored.scheme.codes], tensors[stored.scales], shape)
        else:
            weight = tensors.pop("weight")
            if stored.scheme:
                tile = 1, self.fp8_run()
                weight = dequantize_fp8(weight, tensors[stored.scales], tile, layer.params_dtype)
            if matrices is not None:
                weight = transform_weight(weight, matrices)
            q = quantize(weight, self.recipe.rule)
        require_finite(q, layer.prefix)
        return q, None if matrices is None else matrices.to(q.codes.device)

    def _matrices(self, prefix: str, tensors: dict[str, Tensor]) -> Tensor | None:
        transform = self.recipe.transform
        if transform is None or transform.tensor is None:
            return None if transform is None else transform.matrices(None)
        by_part = tensors[transform.tensor]
        require_finite(by_part, f"{prefix}.{transform.tensor}")
        if not (by_part == by_part[0]).all():
            raise ValueError(
                f"vLLM runs {prefix} as one layer, but its parts have different transforms: "
                "convert the original model with `mxfp4 convert`"
            )
        # The matrix cores take bf16 matrices in one pass, and fp32 ones in three.
        narrow = by_part[0].bfloat16()
        return narrow if torch.equal(narrow.float(), by_part[0]) else by_part[0].clone()

    def fp8_run(self) -> int:
        """How many weights in a row share an FP8 scale, once the scales are spread out."""
        scheme = self.recipe.stored.scheme
        return math.gcd(BLOCK, scheme.tile[1]) if scheme and scheme.tile else BLOCK

    def _add_matrix(
        self, layer: nn.Module, name: str, dtype: torch.dtype, run: int, loader: Any = None
    ) -> None:
        """A parameter with one column for every `run` weights."""
        stop = round_up(self.stop, BLOCK if dtype == torch.uint8 else run)
        self._add(layer, name, (self.n, (stop - self.start) // run), dtype, loader or _load_matrix)
        getattr(layer, name).first_column = self.start // run

    def _add(
        self, layer: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, loader: Any
    ) -> None:
        # vLLM's record for reloading would keep the layer alive through any other kind of closure.
        parameter = ModelWeightParameter(
            data=torch.empty(shape, dtype=dtype, device="meta"),
            input_dim=1,
            output_dim=0,
            weight_loader=MethodType(loader, layer),
        )
        layer.register_parameter(name, parameter)
        self.names.append(name)


def _load_matrix(layer: Any, param: Any, loaded_weight: Tensor, *part: Any, **named: Any) -> None:
    shard = layer.quant_method.shard
    if param.dtype == torch.uint8:
        loaded_weight = loaded_weight.view(torch.uint8)  # scales may be typed as E8M0
    if shard.is_split:
        param.data.copy_(loaded_weight.narrow(1, param.first_column, param.shape[1]))
    else:
        shard.vllm_loader(param, loaded_weight, *part, **named)


def _load_fp8_scales(layer: Any, param: Any, loaded_weight: Tensor, *part: Any) -> None:
    """Spread scales by tensor, row or tile over rows, so that vLLM shards them like the weight."""
    shard = layer.quant_method.shard
    tile, run = shard.recipe.stored.scheme.tile, shard.fp8_run()
    scales = (scale_values if loaded_weight.dtype == torch.uint8 else Tensor.float)(loaded_weight)
    columns = round_up(layer.input_size, run) // run
    if tile:
        scales = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1] // run, 1)
    else:
        rows = layer.output_size if scales.numel() == 1 else scales.numel()
        scales = scales.reshape(-1, 1).expand(rows, columns)
    _load_matrix(layer, param, scales[: layer.output_size, :columns], *part)


def _load_transform(layer: Any, param: Any, loaded_weight: Tensor, part: Any = None) -> None:
    """Each part of a fused layer has a slot, since vLLM counts what it has loaded."""
    shard = layer.quant_method.shard
    transform = shard.recipe.transform
    matrices = transform.matrices(loaded_weight)
    if transform.kind == "per_block":
        matrices = matrices[shard.start // transform.size : shard.stop // transform.size]
    parts = range(shard.parts) if part is None else part if isinstance(part, tuple) else [part]
    for slot in parts:
        param.data["qkv".index(slot) if isinstance(slot, str) else slot].copy_(matrices)


def _add_sink(layer: nn.Module, name: str) -> None:
    owner, _, leaf = name.rpartition(".")
    if owner:
        layer.add_module(owner, nn.Module())
    sink: Any = nn.Parameter(torch.empty(0), requires_grad=False)
    sink.weight_loader = lambda param, loaded_weight, *part: None
    layer.get_submodule(owner).register_parameter(leaf, sink)


def _require_whole_transform_blocks(layer: Any, k: int, transform: InputTransform | None) -> None:
    if transform is None or k % transform.size == 0:
        return
    blocks, left_over = divmod(layer.input_size, transform.size)
    sizes = ", ".join(str(size) for size in range(1, 65) if blocks % size == 0)
    remedy = "put it in the ignore list" if left_over else f"use a tensor-parallel size of {sizes}"
    raise ValueError(
        f"{layer.prefix} has {k} of its {layer.input_size} inputs on each rank, which cuts its "
        f"transform's blocks of {transform.size}: {remedy}"
    )
