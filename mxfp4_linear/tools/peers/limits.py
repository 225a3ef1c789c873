"""The two yardsticks: the unquantized product, and only reading the packed weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.tools.peers import Variant
from weight_tools.codec import MXFP4Tensor, dequantize


def bf16(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    yield Variant((dequantize(weight, x.dtype),), lambda w: x @ w[0].T)


def read_floor(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    packed = torch.cat((weight.codes.flatten(), weight.scales.flatten()))
    words = packed[: len(packed) // 4 * 4].view(torch.int32)
    family = backends.detect(x.device).name
    if family == "cpu":
        yield Variant((words,), lambda w: w[0].max().float())
        return
    from mxfp4_linear.backends.steps import launch_options  # these two import Triton
    from mxfp4_linear.kernels.read_floor import read_kernel

    def run(block: int, weights: tuple[Tensor, ...]) -> Tensor:
        sums = words.new_empty(-(-len(words) // block), dtype=torch.float32)
        options = launch_options(pdl=family == "sm90")
        read_kernel[(len(sums),)](weights[0], sums, len(words), block, **options)
        return sums

    for block in 1024, 4096, 8192:
        yield Variant((words,), partial(run, block))
