"""Mixed precision: which sites hurt most for their size, and so get more bits."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from weight_tools.calibration.inputs import prepare
from weight_tools.calibration.sites import DecoderLayer, Site
from weight_tools.calibration.wush import choose_transform
from weight_tools.codec import dequantize, quantize
from weight_tools.transforms import transform_weight


def harm(
    layer: DecoderLayer, site: Site, exact: Tensor, transform: str, activations: str, weights: bool
) -> float:
    """The relative squared change of the layer's `exact` output when only `site` is rounded.

    Its inputs are rounded to `activations`, and its `weights` too if asked.
    """

    def rounded(name: str, x: Tensor) -> Tensor:
        rows, linear = x.reshape(-1, x.shape[-1]), layer.linears[name]
        matrices = choose_transform(transform, layer.weight(site), rows)
        weight = linear.weight if matrices is None else transform_weight(linear.weight, matrices)
        if weights:
            weight = dequantize(quantize(weight), weight.dtype)
        y = nn.functional.linear(prepare(rows, matrices, activations), weight, linear.bias)
        return y.view(*x.shape[:-1], -1)

    with layer.overriding({name: partial(rounded, name) for name in site.names}):
        change = (layer.run() - exact).float().square().sum(-1)
    return (change / exact.float().square().sum(-1).clamp_(min=1e-12)).mean().item()


def most_sensitive(harms: Mapping[Site, float], budget: float) -> set[Site]:
    """The sites with the most harm for each multiply-add that fit in `budget` multiply-adds."""
    chosen = set()
    for site in sorted(harms, key=lambda site: -harms[site] / site.weights):
        if site.weights <= budget:
            chosen.add(site)
            budget -= site.weights
    return chosen
