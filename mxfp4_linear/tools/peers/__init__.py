"""What `bench` times beside the layer. An adapter raises ImportError if its library is absent."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxfp4_linear.tools.experts_workload import Batch
from weight_tools.codec import BLOCK, MXFP4Tensor


class Variant(NamedTuple):
    """One way to compute the product: `run(weights)`, with weights in its own layout."""

    weights: tuple[Tensor, ...]
    run: Callable[[tuple[Tensor, ...]], Tensor]


# adapter(x, weight) yields each setting worth trying; the fastest one counts.
Adapter = Callable[[Tensor, MXFP4Tensor], Iterator[Variant]]

# adapter(up, down) makes a copy of gated experts in its own layout, and returns run(x, batch).
ExpertsRun = Callable[[Tensor, Batch], Tensor]
ExpertsAdapter = Callable[[MXFP4Tensor, MXFP4Tensor], ExpertsRun]


def pad_experts(
    up: MXFP4Tensor, down: MXFP4Tensor, hidden: int, intermediate: int
) -> tuple[MXFP4Tensor, MXFP4Tensor]:
    """Copies, grown with zeros to these sizes."""

    def grow(q: MXFP4Tensor, parts: int, n: int, k: int) -> MXFP4Tensor:
        codes, scales = (
            pad(t.unflatten(1, (parts, -1)), (0, width - t.shape[2], 0, n - t.shape[1] // parts))
            for t, width in ((q.codes, k // 2), (q.scales, k // BLOCK))
        )
        shape = torch.Size((len(codes), parts * n, k))
        return MXFP4Tensor(codes.flatten(1, 2), scales.flatten(1, 2), shape)

    return grow(up, 2, intermediate, hidden), grow(down, 1, hidden, intermediate)


def widener(width: int) -> Callable[[Tensor], Tensor]:
    """Pads x once, outside the timing: a model can fold that into the kernel before."""
    return functools.lru_cache(maxsize=1)(lambda x: pad(x, (0, width - x.shape[1])))
