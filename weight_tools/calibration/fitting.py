"""Quantizes one decoder layer so that it makes up for all the error that came before it.

The layer runs once, on a batch whose first half comes from the unquantized model and whose second
half, the same text, comes from the model as quantized so far. Each site is fitted at the moment it
is called.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from weight_tools.calibration.choice import Choice, Evidence, Fitted, choose, relative_error, values
from weight_tools.calibration.experts import ExpertsFit
from weight_tools.calibration.inputs import magnitude, prepare
from weight_tools.calibration.sample import Sample
from weight_tools.calibration.sites import DecoderLayer, Site
from weight_tools.calibration.wush import choose_transform
from weight_tools.codec import require_finite
from weight_tools.convert.recipe import Recipe

_SINK_EMPHASIS = 4


class LayerFit:
    """`activations` has None for sites to leave unquantized. `fitted` may hold earlier results."""

    def __init__(
        self,
        layer: DecoderLayer,
        sample: Sample,
        activations: Mapping[Site, str | None],
        recipe: Recipe,
        fitted: dict[str, Fitted],
        notify: Callable[[str], None],
    ) -> None:
        self._sample, self._judges = sample, sample.judges.to(layer.hidden.device)
        self._notify = notify
        self._layer, self._activations = layer, activations
        self._recipe, self._fitted = recipe, fitted
        self._residual = layer.hidden.reshape(2, -1, layer.hidden.shape[-1])
        self._outputs: dict[str, Tensor] = {}

    def run(self) -> dict[str, Fitted]:
        calls = {n: partial(self._call, site, n) for site in self._activations for n in site.names}
        with self._layer.overriding(calls), ExitStack() as stack:
            for experts in self._layer.experts:
                importance = self._emphasis(None)[0]
                fit = ExpertsFit(experts, self._sample, importance, self._recipe, self._fitted)
                stack.enter_context(experts.overriding(partial(fit.outputs, self._notify)))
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
            transform, weights, inputs, _ = self._choose(site, x, [y[0] for y in outputs])
        for name, linear, weight, y in zip(site.names, linears, weights, outputs, strict=True):
            torch.mm(inputs, values(weight, x.dtype).T, out=y[1])
            if not known:
                self._fitted[name] = Fitted(weight, transform, relative_error(*y[:, self._judges]))
            if linear.bias is not None:
                y += linear.bias
        return dict(zip(site.names, outputs, strict=True))

    def _choose(self, site: Site, x: Tensor, wanted: Sequence[Tensor]) -> Choice:
        require_finite(x, f"the input of {site.names[0]}")
        activations, seen = self._activations[site], self._sample.fitted
        kind = self._recipe.transform if activations else "none"
        transform = choose_transform(kind, self._layer.weight(site), x[1, :seen])
        factors = self._emphasis(wanted[0] if site.writes_residual else None)
        residual = self._residual if site.writes_residual else None
        tokens = x[0], x[1], wanted, seen, self._judges
        evidence = Evidence(*tokens, *factors, residual, damping=self._sample.damping)
        own = [self._layer.linears[name].weight for name in site.names]
        transforms = [None] if transform is None else [transform, None]
        choice = choose(own, evidence, activations, transforms)
        if not choice.is_calibrated:
            self._notify(
                f"{', '.join(site.names)}: left uncalibrated, which does better on held-out tokens"
            )
        return choice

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
