"""One layer of routed experts in SGLang, which routes, runs shared experts and sums over ranks.

Its tensors are taken from the stream before the model's loader sees them, as in vLLM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker, is_routed_scaling_factor_fused_in_topk
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import is_cuda
from torch import Tensor

from mxfp4_linear.backends.packed import PackedExperts
from mxfp4_linear.integrations.serving import NAME, parameters
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.integrations.serving.experts import ExpertsShard, Place, obstacles
from mxfp4_linear.integrations.serving.intake import Intake
from mxfp4_linear.integrations.serving.summary import ServedExperts
from mxfp4_linear.integrations.sglang import features
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.model.entries import Entry

# Blocks that give their experts a `routed_scaling_factor` differ in who is to apply it. These do
# it themselves, except on NVIDIA's GPUs:
_SCALE_OFF_CUDA = {"DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock"}
_NEVER_SCALE = {"BailingMoESparseMoeBlock", "KimiMoE", "NemotronHMoE"}


def obstacle(layer: Any, parts: Sequence[Entry], function: str | None) -> str | None:
    """What SGLang asks of these experts that we do not do. `function` is the config's own name."""
    asked = layer.moe_runner_config
    sizes = asked.num_experts, asked.hidden_size, asked.top_k or 1
    found = {
        **features.asked_of_experts(),
        "shared experts fused with routed ones": asked.num_fused_shared_experts,
        "experts whose outputs are not summed": asked.no_combine or asked.no_combine_rows,
        "experts that the checkpoint has divided among ranks": layer.use_presharded_weights,
        f"this model's form of {asked.activation}": _nonlinearity(asked, function) is None,
        **obstacles(parts, *sizes, asked.apply_router_weight_on_input),
    }
    return next((what for what, applies in found.items() if applies), None)


def _nonlinearity(asked: Any, function: str | None) -> Nonlinearity | None:
    kind = asked.activation, asked.is_gated
    alpha, limit = asked.gemm1_alpha, asked.gemm1_clamp_limit
    if kind == ("silu", True) and alpha is not None and limit is not None:
        return Nonlinearity.named("swiglu_oai", limit, alpha, asked.gemm1_beta)
    if (alpha, limit, asked.gemm1_beta) != (None, None, None):
        return None  # a limit alone is applied after SiLU, not before
    if kind == ("silu", True):
        return Nonlinearity.named("silu", asked.swiglu_limit)
    # SGLang's "gelu" stands for both the exact function and the one with tanh.
    if kind in (("gelu", True), ("gelu_tanh", True)) and "gelu" in (function or ""):
        return Nonlinearity.named("gelu_tanh", asked.swiglu_limit)
    return Nonlinearity.named("relu2") if kind == ("relu2", False) else None


class MXFP4ExpertsMethod(FusedMoEMethodBase):
    def __init__(
        self,
        layer: Any,
        intake: Intake,
        parts: Sequence[Entry],
        recipe: Recipe,
        batch_invariant: bool,
    ) -> None:
        count = layer.num_local_experts
        local = {layer.moe_ep_rank * count + slot: slot for slot in range(count)}
        place = Place(local, layer.moe_tp_rank, layer.moe_tp_size)
        self.shard = ExpertsShard(layer.layer_name, intake.model.checkpoint, parts, recipe, place)
        nonlinearity = _nonlinearity(layer.moe_runner_config, intake.decisions.experts_function)
        assert nonlinearity is not None
        self._nonlinearity, self._batch_invariant = nonlinearity, batch_invariant
        self._device, self._factor = intake.device, 1.0
        self.weights: PackedExperts | None = None

    def create_weights(self, layer: Any, *sizes: Any, **named: Any) -> None:
        """They are made as they load."""

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without one, SGLang hands over plain top-k ids, numbered within this rank."""

    def join(self, layer: Any, block: Any) -> None:
        """Learn from the module that holds `layer` whether its outputs are ours to scale."""
        factor = layer.moe_runner_config.routed_scaling_factor
        if factor in (None, 1):
            return
        kinds = {kind.__name__ for kind in type(block).__mro__}
        if not kinds & (_SCALE_OFF_CUDA | _NEVER_SCALE):
            raise ValueError(
                f"{NAME} cannot tell whether SGLang's {type(block).__name__} applies its "
                'routed_scaling_factor: set the option "experts" to "sglang"'
            )
        is_in_weights = is_routed_scaling_factor_fused_in_topk(block.topk.topk_config)
        if not is_in_weights and (is_cuda() or kinds & _NEVER_SCALE):
            self._factor = factor

    def take(self, layer: Any, key: str, tensor: Tensor) -> None:
        if not self.shard.keys[key]:
            return
        if not self.shard.is_open:
            self.shard.open(self._device, layer.params_dtype, None)
        self.shard.take(key, tensor)
        if not self.shard.awaited:
            self._pack(layer)

    def make_up(self, layer: Any) -> None:
        if not self.shard.is_idle:
            self.shard.open(self._device, layer.params_dtype, None)
            self.shard.make_up()
            self._pack(layer)

    def served(self, layer: Any) -> ServedExperts | None:
        self.shard.require_whole()
        if self.weights is None:
            return None
        return ServedExperts(self.shard, self.weights, layer.params_dtype, layer.top_k, None)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.shard.require_whole()

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, route = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.weights is None:
            return StandardCombineInput(torch.zeros_like(x))
        if not TopKOutputChecker.format_is_standard(route):
            raise ValueError(f"{NAME} needs plain top-k ids: use --moe-runner-backend triton")
        y = experts_op.experts(x, route.topk_ids, route.topk_weights, self.weights)
        return StandardCombineInput(y if self._factor == 1 else y.mul_(self._factor))

    def _pack(self, layer: Any) -> None:
        new = self.shard.finish(self._nonlinearity, self._batch_invariant)
        on_input = layer.moe_runner_config.apply_router_weight_on_input
        self.weights = parameters.hold_experts(layer, new, on_input)
