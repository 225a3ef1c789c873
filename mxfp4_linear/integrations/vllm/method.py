"""One linear layer in vLLM: create, load, prepare, apply."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from mxfp4_linear import ops, packing
from mxfp4_linear.integrations.vllm.loading import Recipe, Shard
from mxfp4_linear.integrations.vllm.startup import Startup, logger
from mxfp4_linear.packed import LayerSpec, PackedWeight

# vLLM's own mark for a prepared layer, which it clears before a reload.
_PREPARED = "_already_called_process_weights_after_loading"


@register_weight_loader_v2_supported_method
class MXFP4LinearMethod(LinearMethodBase):
    uses_meta_device = True
    shard: Shard
    spec: LayerSpec

    def __init__(self, recipe: Recipe, startup: Startup) -> None:
        self.recipe, self.startup = recipe, startup

    def create_weights(
        self, layer: nn.Module, input_size_per_partition: int, output_partition_sizes: list[int],
        input_size: int, output_size: int, params_dtype: torch.dtype, **extra: Any,
    ) -> None:  # fmt: skip
        sizes = output_partition_sizes, input_size_per_partition
        self.shard = Shard(layer, self.recipe, *sizes, extra["weight_loader"])
        self.shard.create(layer, params_dtype)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this when the layer's tensors have arrived, and again when all have."""
        if getattr(layer, _PREPARED, False):
            self.startup.finish()
            return
        # vLLM checks this for unquantized models only. Some leave a layer unloaded on purpose.
        if not (self.recipe.is_dummy or self.shard.is_complete(layer)):
            logger.warning("%s: the checkpoint lacks some or all of its tensors", layer.prefix)
        weight, transform = self.shard.take(layer)
        codes, scales, _, _, spec = packing.pack(
            weight, self.recipe.activations, self.recipe.batch_invariant
        )
        if spec != getattr(self, "spec", spec):
            raise ValueError(
                f"the new weights of {layer.prefix} need another kernel than the one that vLLM "
                "has compiled: restart the server to load them"
            )
        self.spec = spec
        # `weight` is uint8, which tells model code that looks at it to go through `apply`.
        for name, tensor in ("weight", codes), ("weight_scale", scales), ("transform", transform):
            parameter = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            layer.register_parameter(name, parameter)
        # DeepSeek's fused projection chose to read its weight directly while that was still bf16.
        if getattr(layer, "_use_min_latency_gemm", False):
            layer._use_min_latency_gemm = False
        setattr(layer, _PREPARED, True)
        self.startup.layers.add(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.shard.padding != (0, 0):
            x = nn.functional.pad(x, self.shard.padding)
        return ops.linear(x, self.packed(layer, bias))

    def packed(self, layer: Any, bias: Tensor | None) -> PackedWeight:
        return PackedWeight(layer.weight, layer.weight_scale, bias, layer.transform, self.spec)
