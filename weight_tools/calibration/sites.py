"""What calibration sees of a model: decoder layers, and their linears grouped by input."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from weight_tools.codec import require_finite
from weight_tools.model.servers import fuse


class Visit(NamedTuple):
    """What reaches one routed expert."""

    tokens: Tensor  # rising, and counted through the whole batch
    rows: Tensor  # of the experts' input
    weights: Tensor  # the router's


@dataclass(frozen=True)
class RoutedExperts:
    name: str
    linears: Mapping[str, nn.Linear]  # by their checkpoint names
    names: Sequence[Sequence[str]]  # for each expert: the linears that read its input, then down
    activate: Callable[[Sequence[Tensor]], Tensor]  # from the outputs of those first linears
    module: nn.Module  # its `outputs(x, visits)` is what each expert gives for its visit

    @contextmanager
    def overriding(
        self, outputs: Callable[[Tensor, Sequence[Visit]], Iterable[Tensor]]
    ) -> Iterator[None]:
        vars(self.module)["outputs"] = outputs
        try:
            yield
        finally:
            del vars(self.module)["outputs"]


@dataclass(frozen=True)
class DecoderLayer:
    index: int
    linears: Mapping[str, nn.Linear]  # those to quantize, by their checkpoint names
    hidden: Tensor  # its input, [windows, tokens, width]
    run: Callable[[], Tensor]  # its output; the latest goes on to the next layer
    experts: Sequence[RoutedExperts] = ()  # those to quantize

    @contextmanager
    def overriding(self, forwards: Mapping[str, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        """Call these functions in place of the linears that they are named after."""
        for name, forward in forwards.items():
            vars(self.linears[name])["forward"] = forward
        try:
            yield
        finally:
            for name in forwards:
                del vars(self.linears[name])["forward"]

    def plain(self, name: str, x: Tensor) -> Tensor:
        """The unquantized output of one linear."""
        return nn.functional.linear(x, self.linears[name].weight, self.linears[name].bias)

    def weight(self, site: "Site") -> Tensor:
        return torch.cat([self.linears[name].weight for name in site.names])


class Model(Protocol):
    def __len__(self) -> int:
        """The number of decoder layers."""

    def sweep(self, tokens: Tensor, visit: Callable[[DecoderLayer], None]) -> None:
        """Run windows of `tokens`, handing each layer to `visit`, which must run it."""


@dataclass(frozen=True)
class Site:
    """Linears that read one tensor, and so share a transform and a precision."""

    names: tuple[str, ...]
    weights: int  # also its multiply-adds for each token
    writes_residual: bool  # its output is added, as it is, to the residual stream


def find_sites(layer: DecoderLayer) -> list[Site]:
    """Watch one run of `layer`. Linears that it does not call exactly once belong to no site."""
    return list(site_inputs(layer))


def site_inputs(layer: DecoderLayer) -> dict[Site, Tensor]:
    """The sites of `find_sites`, each with what it read."""
    calls: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def watch(name: str, x: Tensor) -> Tensor:
        require_finite(layer.linears[name].weight, name)
        require_finite(x, f"the input of {name}")
        y = layer.plain(name, x)
        calls.setdefault(name, []).append((x, y.clone()))
        return y

    hidden = layer.hidden.clone()
    with layer.overriding({name: partial(watch, name) for name in layer.linears}):
        added = layer.run().float() - hidden
    groups: dict[int, list[str]] = {}
    inputs: dict[str, int] = {}
    layer_of = {name: fused for fused, parts in fuse(layer.linears).items() for name in parts}
    for name, [(x, _), *again] in calls.items():
        if not again and x.shape[:-1].numel() == hidden.shape[:-1].numel():
            # A fused layer's parts go together even where the model hands them views.
            groups.setdefault(inputs.setdefault(layer_of[name], id(x)), []).append(name)
    alone = {names[0]: calls[names[0]][0][1] for names in groups.values() if len(names) == 1}
    writers = _summands(added, {n: y for n, y in alone.items() if y.shape == added.shape})
    sites = [
        Site(tuple(names), sum(layer.linears[n].weight.numel() for n in names), names[0] in writers)
        for names in groups.values()
    ]
    return {site: calls[site.names[0]][0][0] for site in sites}


def _summands(total: Tensor, outputs: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The one or two `outputs` that make up `total`; none if norms or factors come between."""
    for names in (*itertools.combinations(outputs, 2), *itertools.combinations(outputs, 1)):
        left = total - sum(outputs[name].float() for name in names)
        if (left.norm(dim=-1) / total.norm(dim=-1)).median() < 0.1:
            return names
    return ()
