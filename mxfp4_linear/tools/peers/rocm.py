"""aiter's W4A4 paths on an MI355X, each with its own activation quantizer and tuning tables."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mxfp4_linear.tools.peers import Variant
from weight_tools.codec import MXFP4Tensor, round_to_mxfp4
from weight_tools.layouts import aiter as layout


def aiter_a4w4(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """The ASM or Composable Kernel GEMM that aiter's tables name. vLLM's choice for prefill."""
    from aiter import gemm_a4w4, per_1x32_f4_quant_hip

    x, weights = _preshuffled(x, weight)

    def run(weights: tuple[Tensor, ...]) -> Tensor:
        codes, scales = per_1x32_f4_quant_hip(x, shuffle=True)
        typed = weights[0].view(codes.dtype), weights[1].view(scales.dtype)
        y: Tensor = gemm_a4w4(codes, typed[0], scales, typed[1], dtype=x.dtype, bpreshuffle=True)
        return y[: len(x), : weight.shape[0]]

    yield Variant(weights, run)


def aiter_preshuffle(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """Triton, after a separate quantizer. vLLM's choice for decode on the shapes it has tuned."""
    from aiter import per_1x32_f4_quant_hip
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4_preshuffle

    x, weights = _preshuffled(x, weight)
    is_tall = len(x) >= 32  # fewer rows keep their scales unshuffled

    def run(weights: tuple[Tensor, ...]) -> Tensor:
        codes, scales = (t.view(torch.uint8) for t in per_1x32_f4_quant_hip(x, shuffle=is_tall))
        scales = scales.view(len(scales) // 32, -1) if is_tall else scales[: len(x)]
        slabs, scale_slabs = _by_slab(weights)
        y: Tensor = gemm_afp4wfp4_preshuffle(codes, slabs, scales, scale_slabs, x.dtype)
        return y[:, : weight.shape[0]]

    yield Variant(weights, run)


def aiter_fused(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """Triton, quantizing inside the GEMM."""
    from aiter.ops.triton.gemm_a16wfp4 import gemm_a16wfp4_preshuffle

    x, weights = _preshuffled(x, weight)

    def run(weights: tuple[Tensor, ...]) -> Tensor:
        y: Tensor = gemm_a16wfp4_preshuffle(x, *_by_slab(weights), dtype=x.dtype)
        return y[:, : weight.shape[0]]

    yield Variant(weights, run)


def aiter_plain(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    """Triton, on weights that are not preshuffled. vLLM's choice for every other shape."""
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4
    from aiter.ops.triton.quant import dynamic_mxfp4_quant

    def run(weights: tuple[Tensor, ...]) -> Tensor:
        codes, scales = dynamic_mxfp4_quant(x)
        y: Tensor = gemm_afp4wfp4(codes, weights[0], scales, weights[1].T, x.dtype)
        return y

    yield Variant((weight.codes, weight.scales.T.contiguous()), run)


def _preshuffled(x: Tensor, weight: MXFP4Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """x and the weights, padded ahead of the timing.

    x is rounded already, which makes no work and lets every scale rule give our result. The codes
    have room behind them, since the Triton kernels read whole tiles of rows past the end.
    """
    codes, scales = layout.shuffle(weight)
    roomy = torch.nn.functional.pad(codes, (0, 0, 0, len(scales) - len(codes)))
    x = torch.nn.functional.pad(round_to_mxfp4(x).to(x.dtype), (0, -x.shape[1] % layout.K_MULTIPLE))
    return x, (roomy[: len(codes)], scales)


def _by_slab(weights: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    codes, scales = weights
    return codes.view(len(codes) // 16, -1), scales.view(len(scales) // 32, -1)


ADAPTERS = {
    "mxfp4": {f.__name__: f for f in (aiter_a4w4, aiter_preshuffle, aiter_fused, aiter_plain)}
}
