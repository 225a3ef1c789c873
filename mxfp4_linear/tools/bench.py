"""The layer timed beside bf16, the read floor, and other libraries' MXFP4 kernels."""

import gc
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import backends, planning
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.bench_experts import ExpertsBench
from mxfp4_linear.tools.contest import BF16, OURS, READ_FLOOR, Contest, Row
from mxfp4_linear.tools.peers import Adapter, cuda, limits, rocm
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.timing import Replay
from mxfp4_linear.tools.workload import Mismatch, Tokens, Workload

# On the worst row of a peer's result. Rounding to bf16 alone gives about 0.002, and
# rounding x to E4M3 under a scale that is no power of two, as Humming does, 0.04.
_PEER_TOLERANCE, _E4M3_TOLERANCE = 0.01, 0.06
_MANY_TOKENS = 512  # beyond, a few calls are long enough to time
_PEERS = {"sm90": cuda, "portable": cuda, "gfx950": rocm}


def bench(
    shapes: Iterable[Shape | ExpertsShape],
    device: torch.device | str = "cuda",
    activations: str = "auto",
    turns: int = 5,
    replays: int = 25,
) -> Iterator[Row]:
    """A row for each shape. Raises Mismatch if the layer's own result is wrong."""
    for _, same_weights in itertools.groupby(shapes, lambda shape: shape[1:]):
        gc.collect()  # the copies of the weights before can fill most of a GPU
        yield from _rows([*same_weights], device, activations, turns, replays)


def _rows(
    shapes: list[Any], device: torch.device | str, activations: str, turns: int, replays: int
) -> Iterator[Row]:
    first = shapes[0]
    if isinstance(first, ExpertsShape):
        row_of: Callable[..., Row] = ExpertsBench(first, device, activations).row
    else:
        row_of = partial(_linear_row, Workload(first.n, first.k, device, activations))
    for shape in shapes:
        with torch.inference_mode(), torch.cuda.device_of(torch.empty(0, device=device)):
            row = row_of(shape, turns, replays)
        yield row


def mean_gain(rows: Iterable[Row]) -> float | None:
    """The geometric mean of the best peer's time over ours."""
    gains = [row.gain for row in rows if row.gain]
    return statistics.geometric_mean(gains) if gains else None


def _linear_row(workload: Workload, shape: Shape, turns: int, replays: int) -> Row:
    tokens, layer = workload.tokens(shape.m), workload.layer
    contest = Contest(
        Row(shape, layer.activations, planning.choose(tokens.problem, workload.family))
    )
    copies = timing.cold_copies(layer, layer.codes.nbytes + layer.scales.nbytes, workload.device)
    contest.add(
        OURS, Replay(lambda each: each(tokens.x), copies, _least_calls(tokens)), tokens.check
    )
    contest.add(BF16, _fastest(limits.bf16, tokens))
    contest.add(READ_FLOOR, _fastest(limits.read_floor, tokens))
    for name, adapter in _peers(workload).items():
        contest.add_peer(name, partial(_fastest, adapter, tokens), lambda y: _check_rows(y, tokens))
    return contest.run(turns, replays, lambda: layer(tokens.x))


def _peers(workload: Workload) -> dict[str, Adapter]:
    """Those that compute the same thing on this device."""
    module = _PEERS.get(backends.detect(workload.device).name)
    return module.ADAPTERS.get(workload.layer.activations, {}) if module else {}


def _fastest(adapter: Adapter, tokens: Tokens) -> Replay:
    def replays() -> Iterator[Replay]:
        for weights, run in adapter(tokens.x, tokens.workload.weight):
            size = sum(tensor.nbytes for tensor in weights)
            yield Replay(
                run, timing.cold_copies(weights, size, tokens.x.device), _least_calls(tokens)
            )

    return min(replays(), key=lambda replay: replay.microseconds(replays=3))


def _least_calls(tokens: Tokens) -> int:
    return 24 if len(tokens.x) <= _MANY_TOKENS else 4


def _check_rows(y: Tensor, tokens: Tokens) -> None:
    expected, _ = tokens.expectation
    error = ((y.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    is_e4m3 = tokens.workload.layer.activations == "mxfp8"
    if not error < (_E4M3_TOLERANCE if is_e4m3 else _PEER_TOLERANCE):
        raise Mismatch(f"its worst row has a relative error of {error:.3g}")
