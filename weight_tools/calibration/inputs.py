"""What happens to a site's input before its product: a block transform, then rounding."""

import torch
from torch import Tensor

from weight_tools.codec import round_activations
from weight_tools.transforms import apply_blocks

DAMPING = 0.01


def prepare(x: Tensor, transform: Tensor | None, activations: str) -> Tensor:
    """What a layer multiplies its weight by, for inputs `x` [tokens, K]."""
    prepared = torch.empty_like(x)
    for source, target in zip(pieces(x), pieces(prepared), strict=True):
        piece = source if transform is None else apply_blocks(source, transform)
        target.copy_(round_activations(piece, activations))
    return prepared


def pieces(x: Tensor) -> tuple[Tensor, ...]:
    """Runs of rows, short enough that their fp32 temporaries stay in a CPU's cache."""
    return x.split(256 if x.is_cpu else 8192)


def magnitude(x: Tensor) -> Tensor:
    """A power of two near the largest element. Sums of squares in this unit cannot overflow."""
    largest = torch.stack(x.aminmax()).abs().max().float()
    return torch.frexp(largest).exponent.clamp(-120, 120).float().exp2()


def damped(moment: Tensor) -> Tensor:
    """Second moments [..., K, K] with a share of their mean diagonal added: always invertible."""
    level = moment.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)
    result = moment.clone()
    result.diagonal(dim1=-2, dim2=-1).add_(torch.where(level > 0, DAMPING * level, 1))
    return result
