"""aiter's W4A4 paths on an MI355X, each with its own activation quantizer and tuning tables."""

from collections.abc import Iterator

from torch import Tensor

from mxfp4_linear.tools.peers import Variant
from weight_tools.codec import MXFP4Tensor


def aiter_triton(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4
    from aiter.ops.triton.quant import dynamic_mxfp4_quant

    def run(weights: tuple[Tensor, ...]) -> Tensor:
        codes, scales = dynamic_mxfp4_quant(x)
        y: Tensor = gemm_afp4wfp4(codes, weights[0], scales, weights[1], x.dtype)
        return y

    yield Variant((weight.codes, weight.scales), run)


ADAPTERS = {"aiter_triton": aiter_triton}
ACTIVATIONS = "mxfp4"
