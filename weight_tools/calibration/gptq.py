"""GPTQ for MXFP4: round column by column, and let later columns absorb the error."""

import torch
from torch import Tensor

from weight_tools import codec
from weight_tools.codec import BLOCK, MXFP4Tensor

_REFINEMENTS = 2


def gptq(weight: Tensor, moment: Tensor) -> MXFP4Tensor:
    """MXFP4 weights with a small `(q - weight) @ moment @ (q - weight).T`; `moment` is damped.

    Blocks go by falling input energy, and columns within a block likewise. No order is stored.
    """
    energy = moment.diagonal().view(-1, BLOCK)
    within = energy.argsort(dim=1, descending=True, stable=True)
    blocks = energy.sum(1).argsort(descending=True, stable=True)
    order = (blocks[:, None] * BLOCK + within[blocks]).flatten()
    upper = _inverse_factor(moment[order][:, order])
    columns = weight.T[order].float().contiguous()
    for start in range(0, len(columns), BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        columns[block], errors = _round_block(columns[block], upper[block, block])
        columns[later].addmm_(upper[block, later].T, errors, alpha=-1)
    # The values lie on a grid already, and the ceil rule keeps such values exactly.
    return _refine(codec.quantize(columns[order.argsort()].T, "ceil"), weight.float(), moment)


def _refine(q: MXFP4Tensor, weight: Tensor, moment: Tensor) -> MXFP4Tensor:
    """Round each column again, now that the later ones are known. The loss can only fall."""
    columns, scales = codec.dequantize(q).T.contiguous(), codec.scale_values(q.scales).T
    lost = weight.T - columns
    for _ in range(_REFINEMENTS):
        for start in range(0, len(columns), BLOCK):
            block, scale = slice(start, start + BLOCK), scales[start // BLOCK]
            # How far each column would best move, in units of its scale, were it free to.
            coupling = moment[block] / moment.diagonal()[block, None]
            pulls, rounded = coupling @ lost / scale, columns[block] / scale
            for i in range(BLOCK):
                better = codec.round_to_e2m1(rounded[i] + pulls[i])
                pulls.addr_(coupling[:, start + i], rounded[i] - better)
                rounded[i] = better
            columns[block] = rounded * scale
            lost[block] = weight.T[block] - columns[block]
    return codec.quantize(columns.T, "ceil")


def _inverse_factor(moment: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, by one factorization of the reversed matrix."""
    lower = torch.linalg.cholesky(moment.flip(0, 1))
    identity = torch.eye(len(moment), device=moment.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)


def _round_block(columns: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Round [32, N] under both scales around each row's largest value, and keep the cheaper.

    Returns the rounded columns and their errors in units whose squares add up to the loss.
    """
    floor = codec.block_scales(columns.T.contiguous(), "floor")[:, 0]
    scales = codec.scale_values(torch.cat((floor, (floor + 1).clamp_(max=codec.MAX_SCALE))))
    tries = columns.repeat(1, 2) / scales
    errors = torch.empty_like(tries)
    for i in range(BLOCK):
        rounded = codec.round_to_e2m1(tries[i])
        errors[i] = (tries[i] - rounded) / upper[i, i]
        tries[i] = rounded
        tries[i + 1 :].addr_(upper[i, i + 1 :], errors[i], alpha=-1)
    tries, errors = tries * scales, errors * scales
    tight, wide = errors.square().sum(0).chunk(2)
    best = torch.arange(len(tight), device=tight.device) + len(tight) * (wide < tight)
    return tries[:, best], errors[:, best]
