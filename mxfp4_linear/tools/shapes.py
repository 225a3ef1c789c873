"""The products that `bench` and `tune` work on."""

from collections.abc import Iterable
from typing import NamedTuple

from weight_tools.codec import require_weight_shape

MAX_TOKENS = 2**20


class Shape(NamedTuple):
    m: int
    n: int
    k: int


# From GPU MODE's amd-mxfp4-mm contest.
REFERENCE_SHAPES = (
    Shape(4, 2880, 512), Shape(16, 2112, 7168), Shape(32, 4096, 512), Shape(32, 2880, 512),
    Shape(64, 7168, 2048), Shape(256, 3072, 1536),
)  # fmt: skip


def parse_shape(text: str) -> Shape:
    sizes = text.lower().replace("x", " ").replace(",", " ").split()
    if len(sizes) != 3 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"a shape is three whole numbers M,N,K, as in 16,4096,4096; not {text!r}")
    shape = Shape(*map(int, sizes))
    require_weight_shape(shape.n, shape.k)
    if not 1 <= shape.m <= MAX_TOKENS:
        raise ValueError(f"M must be from 1 to {MAX_TOKENS:,}, not {shape.m}")
    return shape


def model_shapes(model: str, family: str, tp: int, token_counts: Iterable[int]) -> list[Shape]:
    """Each dense layer that vLLM would build on one of `tp` ranks, at each token count."""
    from mxfp4_linear.tools.check import check  # imports transformers

    preflight = check(model, family, tp)
    if not preflight.ok:
        raise ValueError(f"{model} would not load at --tp {tp}: {preflight.problems[0]}")
    weights = dict.fromkeys((layer.n, layer.k) for layer in preflight.layers if layer.count == 1)
    counts = sorted(set(token_counts))
    return [Shape(m, n, k) for n, k in weights for m in counts]
