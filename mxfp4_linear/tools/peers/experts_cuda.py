"""Other libraries' weight-only MXFP4 experts for NVIDIA GPUs, called as vLLM 0.22 calls them."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.tools.experts_workload import Batch
from mxfp4_linear.tools.peers import ExpertsAdapter, ExpertsRun, pad_experts, widener
from weight_tools.codec import MXFP4Tensor


def marlin(up: MXFP4Tensor, down: MXFP4Tensor) -> ExpertsRun:
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    up, down = _padded_for("MARLIN", up, down)
    layer, widen = SimpleNamespace(params_dtype=torch.bfloat16), widener(up.shape[2])
    w13, w2, w13_scales, w2_scales, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        layer, up.codes, down.codes, up.scales, down.scales, None, None
    )
    weights = w13, w2, None, None, w13_scales, w2_scales

    def run(x: Tensor, batch: Batch) -> Tensor:
        wide, kind = widen(x), scalar_types.float4_e2m1f.id
        y, route = torch.empty_like(wide), (batch.weights, batch.ids)
        fused_marlin_moe(wide, *weights, *route, kind, moe_sum=_custom_ops.moe_sum, output=y)
        return y[:, : x.shape[1]]

    return run


def triton_kernels(up: MXFP4Tensor, down: MXFP4Tensor, from_logits: bool = False) -> ExpertsRun:
    """For gpt-oss vLLM starts from the logits: top-k is then timed too, but the sort is leaner."""
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as oai
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    # isort: split
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # vLLM provides this name
    from triton_kernels.routing import routing

    def swizzle(codes: Tensor, scales: Tensor) -> tuple[Any, Any]:
        swizzled, flex, scales = _swizzle_mxfp4(codes, scales)
        return swizzled, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))

    up, down = _padded_for("TRITON", up, down)
    count, _, intermediate = down.shape
    # Its activation is gate * sigmoid(alpha * gate) * (up + 1), on alternating rows. With alpha 1,
    # a bias of -1 on `up` and no limit, that is plain SwiGLU at the same cost.
    alternating = (torch.stack(t.chunk(2, 1), 2).flatten(1, 2) for t in (up.codes, up.scales))
    (w13, w13_precision), (w2, w2_precision) = (
        swizzle(*alternating),
        swizzle(down.codes, down.scales),
    )
    bias = torch.tensor((0.0, -1.0), device=up.codes.device).repeat(count, intermediate)
    config = mxfp4_w4a16_moe_quant_config(w13_precision, w2_precision, w1_bias=bias)
    options = {"quant_config": config, "swiglu_alpha": 1.0, "swiglu_limit": 1e30}

    def run(x: Tensor, batch: Batch) -> Tensor:
        top_k = batch.ids.shape[1]
        if from_logits:
            order = routing(batch.logits, top_k)
        else:
            order = oai.make_routing_data(batch.ids, batch.weights, count)
        y: Tensor = oai.triton_kernel_fused_experts(
            torch.empty_like(x), x, w13, w2, *order, top_k, **options
        )
        return y

    return run


def humming(up: MXFP4Tensor, down: MXFP4Tensor, **options: Any) -> ExpertsRun:
    """The steps of vLLM's HummingIndexedExperts."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    first, second = (_Humming(q, "indexed", options) for q in _padded_for("HUMMING", up, down))
    count, names = up.shape[0], ("sorted_ids", "expert_ids", "num_tokens_padded")

    def run(x: Tensor, batch: Batch) -> Tensor:
        ids, pairs = batch.ids, batch.ids.numel()

        @functools.cache  # one sort serves both products if their tiles are equally tall
        def order(height: int) -> dict[str, Tensor]:
            found = moe_align_block_size(ids, height, count, ignore_invalid_experts=True)
            return dict(zip(names, found, strict=True))

        orders = [order(product.tuning(pairs)["block_shape"][0]) for product in (first, second)]
        inner = _silu_and_mul(first(x, pairs, top_k=ids.shape[1], **orders[0]))
        rows = second(inner, pairs, top_k=1, **orders[1])
        y: Tensor = moe_fused_mul_sum(rows.view(*ids.shape, -1), batch.weights)
        return y

    return run


def humming_grouped(up: MXFP4Tensor, down: MXFP4Tensor) -> ExpertsRun:
    """The steps of vLLM's HummingGroupedExperts, which copies the rows into expert order."""
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as order

    first, second = (
        _Humming(q, "grouped_contiguous", {}) for q in _padded_for("HUMMING", up, down)
    )
    count = up.shape[0]

    def run(x: Tensor, batch: Batch) -> Tensor:
        rows, _, starts, inverse, _ = order.moe_permute(x, None, batch.ids, count)
        inner, y = _silu_and_mul(first(rows, len(rows), expert_layout=starts)), torch.empty_like(x)
        results = second(inner, len(rows), expert_layout=starts)
        order.moe_unpermute(y, results, batch.weights, inverse, starts)
        return y

    return run


class _Humming:
    """One of the two products."""

    def __init__(self, q: MXFP4Tensor, kind: str, options: dict[str, Any]) -> None:
        from humming.layer import HummingLayer

        count, n, k = q.shape
        padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        with q.codes.device:
            layer = HummingLayer(
                n,
                k,
                {"quant_method": "mxfp4"},
                num_experts=count,
                torch_dtype=torch.bfloat16,
                **padding,
            )
        layer.weight.data = q.codes.clone().view(layer.weight.dtype)
        layer.weight_scale.data = q.scales.clone().view(layer.weight_scale.dtype)
        layer.transform()
        self.layer, self.kind, self.options = layer, kind, options
        self.tuning = functools.cache(self._tuning)

    def __call__(self, x: Tensor, pairs: int, **routing: Any) -> Tensor:
        configs = {"compute_config": {"gemm_type": self.kind}, "tuning_config": self.tuning(pairs)}
        y: Tensor = self.layer(x, **configs, **routing)
        return y

    def _tuning(self, pairs: int) -> dict[str, Any]:
        """Asking for so many pairs alone spares compiling every other choice."""
        from humming.tune import get_heuristics_config

        config = getattr(self.layer, "humming_config", None) or self.layer.humming_metas[""]
        choice = {
            **get_heuristics_config(config, shape_m=pairs, gemm_type=self.kind),
            **self.options,
        }
        block_m, block_n, block_k = choice["block_shape"]
        if config.shape_k % block_k:  # Humming 0.1.2 would reject its own choice
            choice["block_shape"] = block_m, block_n, block_k // 2
        return choice


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    torch.ops._C.silu_and_mul(out, gate_up)
    return out


def _padded_for(
    backend: str, up: MXFP4Tensor, down: MXFP4Tensor
) -> tuple[MXFP4Tensor, MXFP4Tensor]:
    """Copies, grown with zeros to the sizes that vLLM gives this backend."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    kind = mxfp4.Mxfp4MoeBackend[backend]
    return pad_experts(
        up, down, *mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(kind, *down.shape[1:])
    )


ADAPTERS: dict[str, ExpertsAdapter] = {
    "marlin": marlin,
    "triton_kernels": triton_kernels,
    "triton_kernels_logits": functools.partial(triton_kernels, from_logits=True),
    "humming": humming,
    "humming_pdl": functools.partial(humming, use_pdl=True),
    "humming_grouped": humming_grouped,
}
ACTIVATIONS = "bf16"
TOLERANCE = 0.02  # on the worst row. They round in other places, which gives about 0.006
