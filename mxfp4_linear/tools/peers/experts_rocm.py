"""aiter's W4A4 experts on an MI355X, with its own sort, quantizers and tuning tables."""

import torch
from torch import Tensor

from mxfp4_linear.tools.experts_workload import Batch
from mxfp4_linear.tools.peers import ExpertsAdapter, ExpertsRun, pad_experts, widener
from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import aiter as layout
from weight_tools.layouts.plain import round_up


def aiter_fused_moe(up: MXFP4Tensor, down: MXFP4Tensor) -> ExpertsRun:
    """At multiples of 256, its experts are the dense preshuffle with the gate's rows first."""
    from aiter import ActivationType, QuantType
    from aiter.fused_moe import fused_moe

    def preshuffled(q: MXFP4Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = layout.shuffle(q)
        codes = codes.view(torch.float4_e2m1fn_x2)
        codes.is_shuffled = True  # type: ignore[attr-defined]
        return codes, scales.view(torch.float8_e8m0fnu)

    hidden, intermediate = (round_up(size, layout.K_MULTIPLE) for size in down.shape[1:])
    (w13, w13_scales), (w2, w2_scales) = map(
        preshuffled, pad_experts(up, down, hidden, intermediate)
    )
    options = {"activation": ActivationType.Silu, "quant_type": QuantType.per_1x32}
    options |= {"w1_scale": w13_scales, "w2_scale": w2_scales}
    widen = widener(hidden)

    def run(x: Tensor, batch: Batch) -> Tensor:
        y: Tensor = fused_moe(widen(x), w13, w2, batch.weights, batch.ids, **options)
        return y[:, : x.shape[1]]

    return run


ADAPTERS: dict[str, ExpertsAdapter] = {"aiter_fused_moe": aiter_fused_moe}
ACTIVATIONS = "mxfp4"
TOLERANCE = 0.4  # it rounds x and h to 4 bits under other scale rules, so this only tells nonsense
