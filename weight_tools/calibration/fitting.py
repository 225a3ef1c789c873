"""Quantizes one decoder layer so that it makes up for all the error that came before it.

The layer runs once, on a batch whose first half comes from the unquantized model and whose second
half, the same text, comes from the model as quantized so far. Each site is fitted at the moment it
is called: a regression from its quantized inputs to its unquantized outputs, then GPTQ. A site
that stays unquantized gets the regression alone: without it, it can do worse than a quantized one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from weight_tools.calibration.gptq import gptq
from weight_tools.calibration.inputs import choose_transform, pieces, prepare
from weight_tools.calibration.regression import Regression
from weight_tools.calibration.sites import DecoderLayer, Site
from weight_tools.codec import MXFP4Tensor, dequantize, require_finite
from weight_tools.transforms import transform_weight

_SINK_EMPHASIS = 4


@dataclass(frozen=True)
class Fitted:
    weight: MXFP4Tensor | Tensor
    transform: Tensor | None
    error: float  # of the output, relative, with the error of earlier layers in it


class LayerFit:
    """`activations` has None for sites to leave unquantized. `fitted` may hold earlier results."""

    def __init__(
        self,
        layer: DecoderLayer,
        activations: Mapping[Site, str | None],
        transform: str,
        fitted: dict[str, Fitted],
    ) -> None:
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
            transform = known.transform
        else:
            require_finite(x, f"the input of {site.names[0]}")
            kind = self._transform if activations else "none"
            transform = choose_transform(kind, self._layer.weight(site), x[1])
        inputs = prepare(x[1], transform, activations or "bf16")
        if known:
            weights = [self._fitted[name].weight for name in site.names]
        else:
            weights = self._fit(site, x[0], inputs, transform, [y[0] for y in outputs])
        for name, linear, weight, y in zip(site.names, linears, weights, outputs, strict=True):
            values = weight if isinstance(weight, Tensor) else dequantize(weight, x.dtype)
            torch.mm(inputs, values.T, out=y[1])
            if not known:
                self._fitted[name] = Fitted(weight, transform, _relative_error(y))
            if linear.bias is not None:
                y += linear.bias
        return dict(zip(site.names, outputs, strict=True))

    def _fit(
        self, site: Site, exact: Tensor, inputs: Tensor, transform: Tensor | None,
        wanted: Sequence[Tensor],
    ) -> list[MXFP4Tensor | Tensor]:  # fmt: skip
        """Weights that give on `inputs` what the site's own give on `exact`, which is `wanted`."""
        weight = self._layer.weight(site).float()
        if transform is not None:
            weight = transform_weight(weight, transform)
        regression, narrow = Regression(weight), weight.to(inputs.dtype)
        emphasis = self._emphasis(wanted[0] if site.writes_residual else None)
        by_token = inputs, exact, emphasis, *self._residual, *wanted
        for half in range(2):
            parts = (tensor.tensor_split(2)[half].split(2048) for tensor in by_token)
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

    def _emphasis(self, added: Tensor | None) -> Tensor:
        """The factor [tokens, 1] on each token's error, where `added` goes to the residual stream.

        Attention sinks, which are first tokens and those with huge residuals, are few but every
        other token reads them. Errors in the residual count relative to it, as norms see them.
        """
        residual = self._residual[0] if added is None else self._residual[0] + added
        size = residual.norm(dim=1, keepdim=True).clamp_(min=1e-6)
        size = size / size.median()
        emphasis = size.clamp(1, _SINK_EMPHASIS)
        emphasis[:: self._layer.hidden.shape[1]] = _SINK_EMPHASIS
        return emphasis if added is None else emphasis / size


def _relative_error(y: Tensor) -> float:
    lost = total = 0.0
    for exact, rounded in zip(pieces(y[0]), pieces(y[1]), strict=True):
        lost += (exact - rounded).float().norm().item() ** 2
        total += exact.float().norm().item() ** 2
    return (lost / total) ** 0.5 if total else 0.0
