"""The products that `bench` and `tune` work on."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mxfp4_linear.planning.experts_problem import ExpertsProblem, Routing
from mxfp4_linear.planning.problem import Problem
from weight_tools import auto
from weight_tools.checkpoint.files import Location
from weight_tools.codec import require_weight_shape

MAX_TOKENS = 2**20


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def problem(
        self, activations: str, unavailable: frozenset[str] = frozenset(), units: int = 0
    ) -> Problem:
        return Problem(*self, activations, unavailable=unavailable, compute_units=units)


class ExpertsShape(NamedTuple):
    m: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Those of the layer."""
        return self[1:]

    def problem(
        self, activations: str, unavailable: frozenset[str] = frozenset(), units: int = 0
    ) -> ExpertsProblem:
        routing = Routing(self.top_k, self.experts, self.experts)
        sizes = self.m, routing, self.hidden, self.intermediate
        return ExpertsProblem(*sizes, activations, unavailable=unavailable, compute_units=units)


HEADINGS = {Shape: ("M", "N", "K"), ExpertsShape: ("M", "E", "top k", "H", "I")}

# From GPU MODE's amd-mxfp4-mm contest.
REFERENCE_SHAPES = (
    Shape(4, 2880, 512),
    Shape(16, 2112, 7168),
    Shape(32, 4096, 512),
    Shape(32, 2880, 512),
    Shape(64, 7168, 2048),
    Shape(256, 3072, 1536),
)


def parse_shape(text: str) -> Shape:
    shape = Shape(*_sizes(text, 3, "a shape is three whole numbers M,N,K, as in 16,4096,4096"))
    require_weight_shape(shape.n, shape.k)
    return shape


def parse_experts(text: str) -> ExpertsShape:
    form = "experts are five whole numbers M,E,TOP_K,H,I, as in 16,128,8,2048,768"
    shape = ExpertsShape(*_sizes(text, 5, form))
    shape.problem("bf16")  # checks the limits
    if shape.top_k > shape.experts:
        raise ValueError(f"a token cannot go to {shape.top_k} of {shape.experts} experts")
    return shape


def _sizes(text: str, count: int, form: str) -> list[int]:
    sizes = text.lower().replace("x", " ").replace(",", " ").split()
    if len(sizes) != count or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"{form}; not {text!r}")
    if not 1 <= int(sizes[0]) <= MAX_TOKENS:
        raise ValueError(f"M must be from 1 to {MAX_TOKENS:,}, not {sizes[0]}")
    return [*map(int, sizes)]


def requested(
    shapes: Iterable[str], experts: Iterable[str], activations: str
) -> dict[str, list[Shape | ExpertsShape]]:
    """Those that were typed, under their `activations`, as `model_shapes` groups its own."""
    found: list[Shape | ExpertsShape] = [*map(parse_shape, shapes), *map(parse_experts, experts)]
    return {auto.named(activations): found} if found else {}


def model_shapes(
    model: Location, family: str, tp: int, token_counts: Iterable[int], activations: str = "auto"
) -> dict[str, list[Shape | ExpertsShape]]:
    """Each layer that vLLM would build on one of `tp` ranks, at each token count.

    They are grouped by the activations that they would be served with.
    """
    from mxfp4_linear.tools.check import check  # imports transformers

    preflight = check(model, family, tp, activations=activations)
    if not preflight.ok:
        raise ValueError(f"{os.fspath(model)} would not load at --tp {tp}: {preflight.problems[0]}")
    groups = defaultdict[str, dict[Shape | ExpertsShape, None]](dict)
    for layer, m in itertools.product(preflight.layers, sorted(set(token_counts))):
        if not layer.top_k:
            groups[layer.activations][Shape(m, layer.n, layer.k)] = None
        elif layer.name.endswith(".down_proj"):
            sizes = layer.count, layer.top_k, layer.n, layer.k
            groups[layer.activations][ExpertsShape(m, *sizes)] = None
    return {served: list(shapes) for served, shapes in groups.items()}
