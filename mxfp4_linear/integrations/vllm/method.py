"""One linear layer in vLLM: create, load, prepare, apply."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import (
    get_layerwise_info,
    initialize_online_processing,
)
from vllm.model_executor.parameter import ModelWeightParameter

from mxfp4_linear.backends.packed import LayerSpec, PackedWeight
from mxfp4_linear.integrations.serving import parameters
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.shards import SCALES, Columns, Shard
from mxfp4_linear.integrations.vllm.startup import Startup

# vLLM's own mark for a prepared layer, which it clears before a reload.
_PREPARED = "_already_called_process_weights_after_loading"


@register_weight_loader_v2_supported_method
class MXFP4LinearMethod(LinearMethodBase):
    uses_meta_device = True
    shard: Shard
    spec: LayerSpec

    def __init__(self, recipe: Recipe, startup: Startup) -> None:
        self.recipe, self.startup = recipe, startup
        self.parameter_names: list[str] = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        """The parameters start on the meta device: vLLM fills them a layer at a time."""
        ranks = input_size // input_size_per_partition
        columns = Columns(input_size, layer.tp_rank if ranks > 1 else 0, ranks)
        n, parts = sum(output_partition_sizes), len(output_partition_sizes)
        self.recipe = columns.suited(self.recipe)
        self.shard = Shard(layer.prefix, self.recipe, n, parts, columns)
        self.vllm_loader, self.padding = extra["weight_loader"], columns.padding
        for name, matrix in self.shard.matrices(params_dtype).items():
            self._add(layer, name, (n, len(matrix.columns)), matrix.dtype, _load_matrix)
            getattr(layer, name).first_column = matrix.columns.start
        if transform := self.shard.stored_transform():
            self._add(layer, *transform, torch.float32, _load_transform)
        initialize_online_processing(layer)
        self.startup.linears.add(layer)

    def await_tensors(self, layer: Any) -> None:
        """Once the model is built, which may have added a bias or put in a loader of its own."""
        scales = getattr(layer, SCALES, None)
        if scales is not None and scales.weight_loader.__name__ != "online_process_loader":
            getattr(layer, self.recipe.codes).weight_loader = scales.weight_loader
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this when the layer's tensors have arrived, and again when all have."""
        if getattr(layer, _PREPARED, False):
            self.startup.finish_when_ready(layer)
            return
        info = get_layerwise_info(layer)
        needed = sum(getattr(layer, name).numel() for name in self.parameter_names)
        if not self.startup.is_dummy and info.load_numel < max(needed, info.load_numel_total or 0):
            raise ValueError(f"the checkpoint lacks some or all of the tensors of {layer.prefix}")
        tensors = {name: layer._parameters.pop(name).data for name in self.parameter_names}
        weight = self.shard.finish(tensors, envs.VLLM_BATCH_INVARIANT)
        if weight.spec != getattr(self, "spec", weight.spec):
            raise ValueError(
                f"the new weights of {layer.prefix} need another kernel than the one that vLLM "
                "has compiled: restart the server to load them"
            )
        self.spec = weight.spec
        parameters.hold_linear(layer, weight, torch.uint8)
        # DeepSeek's fused projection chose to read its weight directly while that was still bf16.
        if getattr(layer, "_use_min_latency_gemm", False):
            layer._use_min_latency_gemm = False
        setattr(layer, _PREPARED, True)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return parameters.run_linear(x, self.packed(layer, bias), self.padding)

    def packed(self, layer: Any, bias: Tensor | None) -> PackedWeight:
        return parameters.held_linear(layer, bias, self.spec)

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
        self.parameter_names.append(name)


def _load_matrix(layer: Any, param: Any, loaded_weight: Tensor, *part: Any, **named: Any) -> None:
    method = layer.quant_method
    if param.dtype == torch.uint8:
        loaded_weight = loaded_weight.view(torch.uint8)  # scales may be typed as E8M0
    if method.shard.columns.ranks > 1:
        param.data.copy_(loaded_weight.narrow(1, param.first_column, param.shape[1]))
    else:
        method.vllm_loader(param, loaded_weight, *part, **named)


def _load_transform(layer: Any, param: Any, loaded_weight: Tensor, part: Any = None) -> None:
    """Each part of a fused layer has a slot, since vLLM counts what it has loaded."""
    shard = layer.quant_method.shard
    matrices = shard.own_transform(shard.recipe.transform.matrices(loaded_weight))
    parts = range(shard.parts) if part is None else part if isinstance(part, tuple) else [part]
    for slot in parts:
        param.data["qkv".index(slot) if isinstance(slot, str) else slot].copy_(matrices)
