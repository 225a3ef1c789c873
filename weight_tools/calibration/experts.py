"""Calibrates routed experts, each on the tokens that both halves of the batch send to it.

An expert sees a small share of the text. So its moments lean on a prior, as far as its tokens are
few: that of the whole layer's input for the first projection, and white noise for the second.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weight_tools.calibration.choice import Evidence, Fitted, choose, relative_error, values
from weight_tools.calibration.inputs import magnitude, prepare
from weight_tools.calibration.sample import Sample
from weight_tools.calibration.sites import RoutedExperts, Visit
from weight_tools.codec import require_finite
from weight_tools.convert.recipe import Recipe

_PRIOR_ROWS = 1 << 14


class _Tokens(NamedTuple):
    """An expert's rows: first those of the unquantized half, then those of the other."""

    exact: int  # how many the first are
    in_exact: Tensor  # where the tokens that both have stand among the first
    in_drifted: Tensor  # and among the others
    fitted: int  # of those tokens, as are the next two
    judges: Tensor
    importance: Tensor


class ExpertsFit:
    """`importance` is each token's, as [tokens, 1]. `fitted` may hold earlier results."""

    def __init__(
        self,
        experts: RoutedExperts,
        sample: Sample,
        importance: Tensor,
        recipe: Recipe,
        fitted: dict[str, Fitted],
    ) -> None:
        self._experts, self._sample, self._importance = experts, sample, importance
        self._fitted, self._rounded = fitted, 0
        self._activations = recipe.activations_for(is_fitted=True, any_fitted=True)
        matrix = recipe.experts_transform()
        self._transform = None if matrix is None else matrix.to(importance.device)

    def outputs(
        self, notify: Callable[[str], None], x: Tensor, visits: Sequence[Visit]
    ) -> list[Tensor]:
        """What each expert gives for its rows of `x`."""
        require_finite(x, f"the input of {self._experts.name}")
        outputs = list(self._run(x, visits))
        if self._rounded:
            notify(
                f"{self._experts.name}: {self._rounded} of {2 * len(visits)} projections are left "
                "uncalibrated: too few tokens reach them, or that does better on held-out tokens"
            )
        return outputs

    def _run(self, x: Tensor, visits: Sequence[Visit]) -> Iterator[Tensor]:
        rows = prepare(x[:: -(-len(x) // _PRIOR_ROWS)], self._transform, "bf16").float()
        rows /= magnitude(rows)
        prior = rows.T @ rows
        for (*ups, down), visit in zip(self._experts.names, visits, strict=True):
            tokens = self._match(visit)
            inner = self._experts.activate(self._project(ups, x[visit.rows], tokens, prior))
            white = torch.eye(inner.shape[1], device=x.device)
            yield self._project([down], inner, tokens, white)[0]

    def _match(self, visit: Visit) -> _Tokens:
        count = len(self._importance)
        exact, drifted = visit.tokens[visit.tokens < count], visit.tokens[visit.tokens >= count]
        in_drifted = torch.isin(drifted - count, exact).nonzero()[:, 0]
        both = drifted[in_drifted] - count
        judges = torch.isin(both, self._sample.judges.to(both.device)).nonzero()[:, 0]
        # An expert's error reaches the output times the router's weight.
        weights = visit.weights[len(exact) :][in_drifted, None].abs()
        return _Tokens(
            len(exact),
            torch.searchsorted(exact, both),
            in_drifted,
            int((both < self._sample.fitted).sum()),
            judges,
            self._importance[both] * weights.to(self._importance.dtype),
        )

    def _project(
        self, names: Sequence[str], x: Tensor, tokens: _Tokens, prior: Tensor
    ) -> list[Tensor]:
        linears = [self._experts.linears[name] for name in names]
        exact, drifted = x[: tokens.exact], x[tokens.exact :]
        wanted = [exact @ linear.weight.T for linear in linears]
        if is_new := names[0] not in self._fitted:
            for name, linear in zip(names, linears, strict=True):
                require_finite(linear.weight, name)
            evidence = Evidence(
                exact[tokens.in_exact],
                drifted[tokens.in_drifted],
                [y[tokens.in_exact] for y in wanted],
                tokens.fitted,
                tokens.judges,
                tokens.importance,
                tokens.importance,
                prior=prior,
                damping=self._sample.damping,
            )
            own = [linear.weight for linear in linears]
            choice = choose(own, evidence, self._activations, [self._transform])
            self._rounded += not choice.is_calibrated
        weights = choice.weights if is_new else [self._fitted[name].weight for name in names]
        inputs, outputs = prepare(drifted, self._transform, self._activations), []
        for name, linear, weight, y in zip(names, linears, weights, wanted, strict=True):
            matrix = values(weight, x.dtype)
            got = inputs @ matrix.T
            if is_new:
                pair = y[tokens.in_exact[tokens.judges]], got[tokens.in_drifted[tokens.judges]]
                if not len(tokens.judges):  # on white noise, as for a layer that is only rounded
                    pair = prepare(linear.weight, self._transform, "bf16"), matrix
                self._fitted[name] = Fitted(weight, self._transform, relative_error(*pair))
            both = torch.cat((y, got))
            outputs.append(both if linear.bias is None else both + linear.bias)
        return outputs
