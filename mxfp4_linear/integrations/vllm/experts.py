"""One layer of routed experts in vLLM, which routes, runs shared experts and sums over ranks.

Its tensors are taken from the stream before the model's loader sees them, since each model cuts and
names its experts in a way of its own. So the layer has no parameters until all have come.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from mxfp4_linear.backends.packed import PackedExperts
from mxfp4_linear.integrations.serving import parameters
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.experts import ExpertsShard, Place, obstacles
from mxfp4_linear.integrations.vllm.startup import Startup
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model.entries import Entry

_NONLINEARITIES = {
    "silu": "silu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "swiglu_oai",
    "swigluoai_uninterleave": "swiglu_oai",
    "relu2_no_mul": "relu2",
}


def obstacle(layer: Any, parts: Sequence[Entry]) -> str | None:
    """What vLLM asks of these experts that we do not do."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    sizes = moe.num_experts, moe.hidden_dim, moe.experts_per_token
    is_exchanged = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    found = {
        "LoRA on experts": moe.is_lora_enabled,
        f"the all-to-all back end {parallel.all2all_backend}": is_exchanged,
        "expert load balancing": parallel.enable_eplb,
        "shared experts fused with routed ones": layer.expert_map_manager.num_fused_shared_experts,
        f"the nonlinearity {moe.activation.value}": moe.activation.value not in _NONLINEARITIES,
        **obstacles(parts, *sizes, layer.apply_router_weight_on_input),
    }
    return next((what for what, applies in found.items() if applies), None)


class MXFP4ExpertsMethod(FusedMoEMethodBase):
    uses_meta_device = True  # tells vLLM that no parameter of ours comes from the checkpoint
    shard: ExpertsShard

    def __init__(
        self,
        layer: Any,
        checkpoint: Checkpoint,
        parts: Sequence[Entry],
        recipe: Recipe,
        startup: Startup,
    ) -> None:
        super().__init__(layer.moe_config)
        self.startup, self.weights = startup, None
        slots = layer._expert_map
        places = range(self.moe.num_experts) if slots is None else slots.tolist()
        local = {number: slot for number, slot in enumerate(places) if slot >= 0}
        place = Place(local, self.moe.tp_rank, self.moe.tp_size)
        self.shard = ExpertsShard(layer.layer_name, checkpoint, parts, recipe, place)
        constants = (getattr(layer, f"swiglu_{name}", None) for name in ("limit", "alpha", "beta"))
        name = _NONLINEARITIES[self.moe.activation.value]
        self.nonlinearity = Nonlinearity.named(name, *constants)

    weights: PackedExperts | None

    def create_weights(self, layer: Any, *sizes: Any, **named: Any) -> None:
        """They are made as they load."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *routing_tables: Any, **named: Any) -> None:
        """Older releases ask; without one, they gather and scatter around `apply`."""

    def take(self, layer: Any, key: str, tensor: Tensor) -> None:
        if not self.shard.keys[key]:
            return
        is_first = self.weights is None
        if not self.shard.is_open:
            self.shard.open(self.startup.device, self.moe.in_dtype, self.weights)
        self.shard.take(key, tensor)
        if is_first and not self.shard.awaited:
            self.flush(layer)

    def flush(self, layer: Any) -> None:
        """Pack what has come. New values go into the old storage, which graphs have captured."""
        if not self.shard.is_open or self.shard.awaited:
            return
        new = self.shard.finish(self.nonlinearity, envs.VLLM_BATCH_INVARIANT)
        if self.weights is None:
            self.weights = parameters.hold_experts(layer, new, layer.apply_router_weight_on_input)
            return
        if new.up.spec != self.weights.up.spec:
            raise ValueError(
                f"the new weights of {self.shard.name} need another kernel than the one that vLLM "
                "has compiled: restart the server to load them"
            )
        for stack, name in itertools.product(("up", "down"), parameters.OF_A_STACK):
            if (held := getattr(getattr(self.weights, stack), name)) is not None:
                held.data.copy_(getattr(getattr(new, stack), name))
                layer.register_parameter(f"{stack}_{name}", held)  # vLLM 0.22 does not put it back

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.startup.is_dummy and self.weights is None and not self.shard.is_idle:
            self.shard.open(self.startup.device, self.moe.in_dtype, None)
            self.shard.make_up()
            self.flush(layer)
        self.shard.require_whole()
        self.startup.finish_when_ready(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *shared: Any,
        **named: Any,
    ) -> Tensor:
        if self.weights is None:
            return torch.zeros_like(x)
        # `expert_map` would be a mask where aiter is on.
        return experts_op.experts(x, topk_ids, topk_weights, self.weights, layer._expert_map)
