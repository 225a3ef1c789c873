"""The numerical contract in plain torch: the twin that kernels are checked against."""

import torch
from torch import Tensor

from weight_tools import codec
from weight_tools.transforms import apply_blocks


def round_activations(x: Tensor, activations: str, transform: Tensor | None = None) -> Tensor:
    """The fp32 values that the weight multiplies: `x`, transformed, then quantized."""
    if transform is not None:
        x = apply_blocks(x, transform)
    return codec.round_activations(x, activations)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activations: str = "bf16",
    transform: Tensor | None = None,
) -> Tensor:
    """The layer's output for a dequantized `weight`.

    Sums are in fp64, which no global setting such as TF32 can coarsen.
    """
    y = round_activations(x, activations, transform).double() @ weight.double().T
    return (y if bias is None else y + bias).to(torch.float32).to(x.dtype)
