"""Chooses the weights of linears that read one input, from what that input was on some tokens.

The fit is a regression from quantized inputs to unquantized outputs, then GPTQ. A site that stays
unquantized gets the regression alone: without it, it can do worse than a quantized one. Tokens that
the fit has not seen then judge it against rounding to nearest, and the better one stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from weight_tools.calibration.gptq import gptq
from weight_tools.calibration.inputs import magnitude, prepare
from weight_tools.calibration.regression import Regression
from weight_tools.codec import MXFP4Tensor, dequantize, quantize
from weight_tools.transforms import transform_weight

Weight = MXFP4Tensor | Tensor

# With less than this a fit cannot be judged, so none is made.
_FEWEST_FITTED, _FEWEST_JUDGES = 32, 4


@dataclass(frozen=True)
class Fitted:
    weight: Weight
    transform: Tensor | None
    error: float  # of the output on held-out tokens, relative, with all rounding so far in it


@dataclass(frozen=True)
class Evidence:
    """Each tensor has a row for each token. The first `fitted` tokens are fitted to."""

    exact: Tensor  # the input in the unquantized model
    drifted: Tensor  # and in the model as quantized so far
    wanted: Sequence[Tensor]  # each linear's output on `exact`, without its bias
    fitted: int
    judges: Tensor  # the places of held-out tokens
    importance: Tensor  # [tokens, 1]: the factor on a token's relative error
    emphasis: Tensor  # the same for its absolute error
    residual: Tensor | None = None  # [exact or drifted, tokens, N], if the output is added to it
    prior: Tensor | None = None  # [K, K]: what the moment is like, for when tokens are few
    damping: float = 0.0  # see `Sample`


class Choice(NamedTuple):
    transform: Tensor | None
    weights: list[Weight]
    inputs: Tensor  # what those multiply
    is_calibrated: bool


def choose(
    own: Sequence[Tensor],
    evidence: Evidence,
    activations: str | None,
    transforms: Sequence[Tensor | None],
) -> Choice:
    """In place of the weights `own`. `activations` is None to leave them unquantized.

    The fit is made under the first of `transforms`, and rounding is tried under each.
    """
    rounding, first = activations or "bf16", transforms[0]
    inputs = prepare(evidence.drifted, first, rounding)
    moved = [[w if t is None else transform_weight(w, t) for w in own] for t in transforms]
    choices = [
        Choice(transform, [quantize(w) if activations else w for w in weights], inputs, False)
        for transform, weights in zip(transforms, moved, strict=True)
    ]
    if evidence.fitted < _FEWEST_FITTED or len(evidence.judges) < _FEWEST_JUDGES:
        return choices[0]
    fitted = _fit(torch.cat(moved[0]).float(), evidence, inputs, first, bool(activations))
    choices.insert(0, Choice(first, fitted, inputs, True))
    best = min(choices, key=lambda choice: _loss(choice, evidence, rounding))
    if best.transform is first:
        return best
    return best._replace(inputs=prepare(evidence.drifted, best.transform, rounding))


def values(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else dequantize(weight, dtype)


def relative_error(wanted: Tensor, got: Tensor) -> float:
    total = _squares(wanted).sum().item()
    return (_squares(wanted - got).sum().item() / total) ** 0.5 if total else 0.0


def _fit(
    weight: Tensor, evidence: Evidence, inputs: Tensor, transform: Tensor | None, rounds: bool
) -> list[Weight]:
    """Weights that give on `inputs` what is wanted. `weight` is the site's own, transformed."""
    regression, narrow = Regression(weight), weight.to(inputs.dtype)
    # One factor on every token leaves the solution as it is, and its sums within fp32.
    peaks = torch.maximum(_peaks(inputs), _peaks(evidence.exact))
    factors = evidence.emphasis / magnitude(peaks * evidence.emphasis)
    middle = evidence.fitted // 2
    for half, (first, end) in enumerate(((0, middle), (middle, evidence.fitted))):
        for start in range(first, end, 2048):
            rows = slice(start, min(start + 2048, end))
            x, factor = inputs[rows], factors[rows]
            miss = torch.cat([y[rows] for y in evidence.wanted], dim=1) - x @ narrow.T
            if evidence.residual is not None:  # aim at the residual stream itself
                miss += evidence.residual[0, rows] - evidence.residual[1, rows]
            exact = prepare(evidence.exact[rows], transform, "bf16")
            regression.add(half, x * factor, exact.mul_(factor), miss.mul_(factor))
    if evidence.prior is not None:
        regression.assume(evidence.prior, evidence.fitted)
    change, moment = regression.solve()
    heights = [y.shape[1] for y in evidence.wanted]
    if not rounds:
        return list((weight + change).to(inputs.dtype).split(heights))
    moment.diagonal().mul_(1 + evidence.damping)
    q = gptq(weight + change, moment)
    return [
        MXFP4Tensor(codes, scales, torch.Size((len(codes), weight.shape[1])))
        for codes, scales in zip(q.codes.split(heights), q.scales.split(heights), strict=True)
    ]


def _loss(choice: Choice, evidence: Evidence, rounding: str) -> float:
    judges = evidence.judges
    target = whole = torch.cat([y[judges] for y in evidence.wanted], dim=1).float()
    if evidence.residual is not None:
        whole = target + evidence.residual[0, judges]
        target = whole - evidence.residual[1, judges]
    rows = prepare(evidence.drifted[judges], choice.transform, rounding)
    y = torch.cat([rows @ values(weight, rows.dtype).T for weight in choice.weights], dim=1)
    lost = _squares(target - y)
    # A token counts for 1 at most, or a few that are lost either way would decide.
    shares = lost / (lost + _squares(whole)).clamp_(min=1e-300)
    return (shares * evidence.importance[judges].square()).sum().item()


def _peaks(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float64).square_()
