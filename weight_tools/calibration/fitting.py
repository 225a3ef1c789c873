"""Quantizes one decoder layer so that it makes up for all the error that came before it.

The layer runs once, on a batch whose first half comes from the unquantized model and whose second
half, the same text, comes from the model as quantized so far. Each site is fitted at the moment it
is called: a regression from its quantized inputs to its unquantized outputs, then GPTQ. A site
that stays unquantized gets the regression alone: without it, it can do worse than a quantized one.
Tokens that the fit has not seen then judge it against plain rounding, and the better one stays.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from weight_tools.calibration.gptq import gptq
from weight_tools.calibration.inputs import magnitude, prepare
from weight_tools.calibration.regression import Regression
from weight_tools.calibration.sample import Sample
from weight_tools.calibration.sites import DecoderLayer, Site
from weight_tools.calibration.wush import choose_transform
from weight_tools.codec import MXFP4Tensor, dequantize, quantize, require_finite
from weight_tools.transforms import transform_weight

_SINK_EMPHASIS = 4

Weight = MXFP4Tensor | Tensor


@dataclass(frozen=True)
class Fitted:
    weight: Weight
    transform: Tensor | None
    error: float  # of the output on held-out tokens, relative, with all rounding so far in it


class LayerFit:
    """`activations` has None for sites to leave unquantized. `fitted` may hold earlier results."""

    def __init__(
        self,
        layer: DecoderLayer,
        sample: Sample,
        activations: Mapping[Site, str | None],
        transform: str,
        fitted: dict[str, Fitted],
        notify: Callable[[str], None],
    ) -> None:
        self._seen, self._judges = slice(sample.fitted), sample.judges.to(layer.hidden.device)
        self._notify = notify
        self._layer, self._activations = layer, activations
        self._transform, self._fitted = transform, fitted
        self._residual = layer.hidden.reshape(2, -1, layer.hidden.shape[-1])
        self._outputs: dict[str, Tensor] = {}

    def run(self) -> dict[str, Fitted]:
        calls = {n: partial(self._call, site, n) for site in self._activations for n in site.names}
        with self._layer.overriding(calls):
            self._layer.run()
        return self._fitted

    def _call(self, site: Site, name: str, x: Tensor) -> Tensor:
        if name not in self._outputs:
            self._outputs |= self._run_site(site, x.reshape(2, -1, x.shape[-1]))
        y = self._outputs.pop(name)
        if site.writes_residual:
            self._residual = self._residual + y
        return y.view(*x.shape[:-1], -1)

    def _run_site(self, site: Site, x: Tensor) -> dict[str, Tensor]:
        """The outputs [2, tokens, N] of the site's linears, for both halves."""
        activations = self._activations[site]
        linears = [self._layer.linears[name] for name in site.names]
        outputs = [x.new_empty(2, x.shape[1], linear.out_features) for linear in linears]
        for linear, y in zip(linears, outputs, strict=True):
            torch.mm(x[0], linear.weight.T, out=y[0])
        if known := self._fitted.get(site.names[0]):
            transform, weights = known.transform, [self._fitted[n].weight for n in site.names]
            inputs = prepare(x[1], transform, activations or "bf16")
        else:
            transform, weights, inputs = self._choose(site, x, [y[0] for y in outputs])
        for name, linear, weight, y in zip(site.names, linears, weights, outputs, strict=True):
            torch.mm(inputs, _values(weight, x.dtype).T, out=y[1])
            if not known:
                self._fitted[name] = Fitted(weight, transform, _relative_error(y[:, self._judges]))
            if linear.bias is not None:
                y += linear.bias
        return dict(zip(site.names, outputs, strict=True))

    def _choose(
        self, site: Site, x: Tensor, wanted: Sequence[Tensor]
    ) -> tuple[Tensor | None, list[Weight], Tensor]:
        """The site's transform and weights, and the inputs that those multiply."""
        require_finite(x, f"the input of {site.names[0]}")
        activations = self._activations[site]
        kind, rounding = (self._transform, activations) if activations else ("none", "bf16")
        sinks, emphasis = self._emphasis(wanted[0] if site.writes_residual else None)
        transform = choose_transform(kind, self._layer.weight(site), x[1, self._seen])
        inputs = prepare(x[1], transform, rounding)
        fitted = self._fit(site, x[0], inputs, transform, wanted, emphasis)
        own = [self._layer.linears[name].weight for name in site.names]
        plain: list[Weight] = [quantize(weight) if activations else weight for weight in own]

        judges = self._judges
        target = whole = torch.cat([y[judges] for y in wanted], dim=1).float()
        if site.writes_residual:
            whole = target + self._residual[0, judges]
            target = whole - self._residual[1, judges]

        def loss(rows: Tensor, weights: Sequence[Weight]) -> float:
            y = torch.cat([rows @ _values(weight, rows.dtype).T for weight in weights], dim=1)
            lost = _squares(target - y)
            # A token counts for 1 at most, or a few that are lost either way would decide.
            shares = lost / (lost + _squares(whole)).clamp_(min=1e-300)
            return (shares * sinks[judges].square()).sum().item()

        if loss(inputs[judges], fitted) <= loss(prepare(x[1, judges], None, rounding), plain):
            return transform, fitted, inputs
        self._notify(
            f"{', '.join(site.names)}: left uncalibrated, which does better on held-out tokens"
        )
        return None, plain, prepare(x[1], None, rounding)

    def _fit(
        self,
        site: Site,
        exact: Tensor,
        inputs: Tensor,
        transform: Tensor | None,
        wanted: Sequence[Tensor],
        emphasis: Tensor,
    ) -> list[Weight]:
        """Weights that give on `inputs` what the site's own give on `exact`, which is `wanted`."""
        weight = self._layer.weight(site).float()
        if transform is not None:
            weight = transform_weight(weight, transform)
        regression, narrow = Regression(weight), weight.to(inputs.dtype)
        # One factor on every token leaves the solution as it is, and its sums within fp32.
        factors = emphasis / magnitude(torch.maximum(_peaks(inputs), _peaks(exact)) * emphasis)
        by_token = inputs, exact, factors, *self._residual, *wanted
        for half in range(2):
            parts = (tensor[self._seen].tensor_split(2)[half].split(2048) for tensor in by_token)
            for x, exact_x, factor, clean, drifted, *targets in zip(*parts, strict=True):
                miss = torch.cat(targets, dim=1) - x @ narrow.T
                if site.writes_residual:  # aim at the residual stream itself
                    miss += clean - drifted
                exact_x = prepare(exact_x, transform, "bf16")
                regression.add(half, x * factor, exact_x.mul_(factor), miss.mul_(factor))
        change, moment = regression.solve()
        heights = [target.shape[1] for target in wanted]
        if self._activations[site] is None:
            return list((weight + change).to(inputs.dtype).split(heights))
        q = gptq(weight + change, moment)
        return [
            MXFP4Tensor(codes, scales, torch.Size((len(codes), weight.shape[1])))
            for codes, scales in zip(q.codes.split(heights), q.scales.split(heights), strict=True)
        ]

    def _emphasis(self, added: Tensor | None) -> tuple[Tensor, Tensor]:
        """The factors [tokens, 1] on each token's relative and absolute error.

        Attention sinks, which are first tokens and those with huge residuals, are few but every
        other token reads them. Where `added` goes to the residual stream, errors count relative
        to that, as norms see them.
        """
        residual = self._residual[0] if added is None else self._residual[0] + added
        size = (residual / magnitude(residual)).norm(dim=1, keepdim=True).clamp_(min=1e-12)
        size = size / size.median()
        emphasis = size.clamp(1, _SINK_EMPHASIS)
        emphasis[:: self._layer.hidden.shape[1]] = _SINK_EMPHASIS
        return emphasis, emphasis if added is None else emphasis / size


def _values(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) else dequantize(weight, dtype)


def _peaks(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float64).square_()


def _relative_error(y: Tensor) -> float:
    total = _squares(y[0]).sum().item()
    return (_squares(y[0] - y[1]).sum().item() / total) ** 0.5 if total else 0.0
