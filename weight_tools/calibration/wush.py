"""WUSH: for each block of 32 inputs, the matrix that gives inputs and weights one flat spread.

From "WUSH: Near-Optimal Adaptive Transforms for LLM Quantization", arXiv:2512.00956. The paper
builds it from an SVD, whose signs and order turn on the last bit of its input. The form here
differs from that by a rotation, and moves smoothly with its input, so machines agree on it.
"""

import torch
from torch import Tensor

from weight_tools.calibration.inputs import damped, magnitude, pieces
from weight_tools.codec import BLOCK
from weight_tools.transforms import hadamard

# Each step multiplies a small eigenvalue by 2.25, and damping keeps them above 1e-7 of the trace.
_ROOT_STEPS = 26


def choose_transform(kind: str, weight: Tensor, x: Tensor) -> Tensor | None:
    """The matrices of the recipe's `kind` for `weight` [N, K] and its inputs `x` [tokens, K]."""
    if kind == "wush":
        return wush(weight, x)
    return hadamard().to(x.device) if kind == "hadamard" else None


def wush(weight: Tensor, x: Tensor) -> Tensor:
    """[K / 32, 32, 32] in bf16: Hadamard's matrix times the root of the P with `P X P = W`.

    W and X are a block's second moments, of `weight` [N, K] and of `x` [tokens, K].
    """
    of_weight, of_x = damped(_block_moments(weight)), damped(_block_moments(x))
    root, inverse_root = _roots(of_x)
    balance = inverse_root @ _roots(root @ of_weight @ root)[0] @ inverse_root
    matrices = hadamard(dtype=torch.float64).to(x.device) @ _roots(balance)[0]
    # The two sides' sizes are free to trade; this keeps inputs at theirs, within fp16's range.
    matrices *= root.norm() / (matrices @ root).norm()
    return matrices.bfloat16()


def _roots(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The square roots of positive definite matrices, and their inverses, by Newton-Schulz.

    It takes only batched products, where a GPU's solvers would wait for the host on each call.
    """
    trace = matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    identity = torch.eye(BLOCK, dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
    root, inverse = matrices / trace, identity
    for _ in range(_ROOT_STEPS):
        step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root @ step, step @ inverse
    return root * trace.sqrt(), inverse / trace.sqrt()


def _block_moments(rows: Tensor) -> Tensor:
    total = rows.new_zeros(rows.shape[1] // BLOCK, BLOCK, BLOCK, dtype=torch.float32)
    unit = magnitude(rows)
    for piece in pieces(rows):
        blocks = (piece.float() / unit).unflatten(1, (-1, BLOCK)).transpose(0, 1)
        total.baddbmm_(blocks.mT, blocks)
    return total.double() / len(rows)
