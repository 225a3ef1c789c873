"""What `bench` times beside the layer. An adapter raises ImportError if its library is absent."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from weight_tools.codec import MXFP4Tensor


class Variant(NamedTuple):
    """One way to compute the product: `run(weights)`, with weights in its own layout."""

    weights: tuple[Tensor, ...]
    run: Callable[[tuple[Tensor, ...]], Tensor]


# adapter(x, weight) yields each setting worth trying; the fastest one counts.
Adapter = Callable[[Tensor, MXFP4Tensor], Iterator[Variant]]
