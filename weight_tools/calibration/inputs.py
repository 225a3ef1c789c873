"""What happens to a site's input before its product: a block transform, then rounding."""

import torch
from torch import Tensor

from weight_tools.codec import BLOCK, round_activations
from weight_tools.transforms import apply_blocks, hadamard

DAMPING = 0.01


def choose_transform(kind: str, weight: Tensor, x: Tensor) -> Tensor | None:
    """The matrices of the recipe's `kind` for `weight` [N, K] and its inputs `x` [tokens, K]."""
    if kind == "wush":
        return wush(weight, x)
    return hadamard().to(x.device) if kind == "hadamard" else None


def wush(weight: Tensor, x: Tensor) -> Tensor:
    """For each block, the matrix that gives inputs and weights the same, flat spread.

    From "WUSH: Near-Optimal Adaptive Transforms for LLM Quantization", arXiv:2512.00956.
    """
    of_weight, of_x = (torch.linalg.cholesky(damped(_block_moments(m))) for m in (weight, x))
    u, singular, _ = torch.linalg.svd(of_weight.mT @ of_x)
    matrices = hadamard(dtype=torch.float64) @ (singular.rsqrt()[..., None] * (of_weight @ u).mT)
    # The two sides' sizes are free to trade; this keeps inputs at theirs, within fp16's range.
    matrices *= of_x.norm() / (matrices @ of_x).norm()
    return matrices.to(x.device, torch.bfloat16)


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


def _block_moments(rows: Tensor) -> Tensor:
    total = torch.zeros(rows.shape[1] // BLOCK, BLOCK, BLOCK, device=rows.device)
    unit = magnitude(rows)
    for piece in pieces(rows):
        blocks = (piece.float() / unit).unflatten(1, (-1, BLOCK)).transpose(0, 1)
        total.baddbmm_(blocks.mT, blocks)
    return total.to("cpu", torch.float64) / len(rows)
