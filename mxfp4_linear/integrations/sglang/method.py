"""One linear layer in SGLang: create, load, pack, apply."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from torch import Tensor, nn

from mxfp4_linear.backends.packed import LayerSpec
from mxfp4_linear.integrations.serving import NAME, parameters
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.guard import NoWeight
from mxfp4_linear.integrations.serving.shards import Columns, Shard
from mxfp4_linear.integrations.serving.staging import Staging
from mxfp4_linear.integrations.serving.summary import ServedLinear

# Model code picks kernels by a weight's dtype, and takes uint8 for Quark's MXFP4. It has none for
# this one, and a tensor that it casts to it loses nothing.
_NO_KERNELS_DTYPE = torch.float64
_ONE_AT_A_TIME = threading.Lock()  # some models load from many threads


class MXFP4LinearMethod(LinearMethodBase):
    shard: Shard

    def __init__(self, prefix: str, recipe: Recipe, batch_invariant: bool) -> None:
        self.prefix, self.recipe, self._batch_invariant = prefix, recipe, batch_invariant
        self.spec: LayerSpec | None = None  # until it is packed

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
        ranks = input_size // input_size_per_partition
        rank = get_group_rank_size(layer.tp_group)[0] if ranks > 1 else 0
        columns, n = Columns(input_size, rank, ranks), sum(output_partition_sizes)
        self.recipe, self._padding = columns.suited(self.recipe), columns.padding
        self.shard = Shard(self.prefix, self.recipe, n, len(output_partition_sizes), columns)
        layer.weight = NoWeight.of_shape((n, input_size_per_partition), _NO_KERNELS_DTYPE)
        vars(layer.weight).update(input_dim=1, output_dim=0, **extra)

    def await_tensors(self, layer: Any, staging: Staging) -> None:
        """Once the model is built, which may have put in a loader of its own."""
        layer.weight.weight_loader = partial(self._load, layer, staging, layer.weight.weight_loader)

    def make_up(self, layer: Any, staging: Staging) -> None:
        staging.values.uniform_(-1e-3, 1e-3)
        self._pack(layer, staging)

    def served(self, layer: Any) -> ServedLinear:
        if self.spec is None:
            raise ValueError(
                f"some or all of the weights of {self.prefix} did not reach it, or are NaN: if the "
                f"checkpoint is sound, put the layer in {NAME}.ignore"
            )
        weight = parameters.held_linear(layer, getattr(layer, "bias", None), self.spec)
        return ServedLinear(self.shard, weight, layer.params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.served(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self.spec is not None
        weight = parameters.held_linear(layer, bias, self.spec)
        return parameters.run_linear(x, weight, self._padding)

    def _load(
        self,
        layer: Any,
        staging: Staging,
        loader: Callable[..., None],
        param: Any,
        loaded_weight: Tensor,
        *part: Any,
        **named: Any,
    ) -> None:
        with _ONE_AT_A_TIME:
            if self.spec is not None:
                raise ValueError(f"the model's loader fills {self.prefix} a second time")
            if self._padding == (0, 0):
                room = nn.Parameter(staging.values, requires_grad=False)
                vars(room).update(vars(param))
                loader(room, loaded_weight, *part, **named)
                del room
            else:  # SGLang's loader would cut the blocks at the shard's ends
                held = self.shard.columns.held
                staging.values.copy_(loaded_weight.narrow(1, held.start, len(held)))
            if staging.is_full:
                self._pack(layer, staging)

    def _pack(self, layer: Any, staging: Staging) -> None:
        weight = staging.finish(self._batch_invariant)
        parameters.hold_linear(layer, weight, _NO_KERNELS_DTYPE)
        self.spec = weight.spec
