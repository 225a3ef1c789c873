"""The layer timed beside bf16, the read floor, and other libraries' MXFP4 kernels."""

import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mxfp4_linear import backends, planning
from mxfp4_linear.notices import info_once
from mxfp4_linear.planning import Plan
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.peers import Adapter, cuda, limits, rocm
from mxfp4_linear.tools.shapes import Shape
from mxfp4_linear.tools.timing import Replay
from mxfp4_linear.tools.workload import Mismatch, Tokens, Workload

OURS, BF16, READ_FLOOR = "mxfp4_linear", "bf16", "read_floor"
# On the worst row of a peer's result. Rounding to bf16 alone gives about 0.002.
_PEER_TOLERANCE = 0.01
_PEERS = {"sm90": cuda, "portable": cuda, "gfx950": rocm}


@dataclass
class Row:
    shape: Shape
    activations: str
    plan: Plan
    microseconds: dict[str, float] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)  # slowest turn over fastest
    failures: dict[str, str] = field(default_factory=dict)  # peers that failed, and how
    host_microseconds: float | None = None

    @property
    def peer(self) -> str | None:
        """The fastest of the other libraries."""
        peers = self.microseconds.keys() - {OURS, BF16, READ_FLOOR}
        return min(peers, key=self.microseconds.__getitem__, default=None)

    @property
    def gain(self) -> float | None:
        return self.microseconds[self.peer] / self.microseconds[OURS] if self.peer else None


def bench(
    shapes: Iterable[Shape],
    device: torch.device | str = "cuda",
    activations: str = "auto",
    turns: int = 5,
    replays: int = 25,
) -> Iterator[Row]:
    """A row for each shape. Raises Mismatch if the layer's own result is wrong."""
    workload = None
    for shape in shapes:
        if workload is None or workload.weight.shape != (shape.n, shape.k):
            workload = Workload(shape.n, shape.k, device, activations)
        with torch.inference_mode(), torch.cuda.device_of(workload.layer.codes):
            row = _bench_shape(shape, workload.tokens(shape.m), turns, replays)
        yield row


def mean_gain(rows: Iterable[Row]) -> float | None:
    """The geometric mean of the best peer's time over ours."""
    gains = [row.gain for row in rows if row.gain]
    return statistics.geometric_mean(gains) if gains else None


def _bench_shape(shape: Shape, tokens: Tokens, turns: int, replays: int) -> Row:
    workload, layer = tokens.workload, tokens.workload.layer
    row = Row(shape, layer.activations, planning.choose(tokens.problem, workload.family))
    copies = timing.cold_copies(layer, layer.codes.nbytes + layer.scales.nbytes, workload.device)
    contenders: dict[str, tuple[Replay, Callable[[Tensor], None]]] = {
        OURS: (Replay(lambda each: each(tokens.x), copies), tokens.check),
        BF16: (_fastest(limits.bf16, tokens), lambda y: None),
        READ_FLOOR: (_fastest(limits.read_floor, tokens), lambda y: None),
    }
    for name, adapter in _peers(workload).items():
        try:
            replay = _fastest(adapter, tokens)
            _check_rows(replay.result, tokens)
            contenders[name] = replay, lambda y: _check_rows(y, tokens)
        except ImportError as error:
            info_once(f"{name} is left out: {error}")
        except Exception as error:  # another library may refuse a shape in any way it likes
            row.failures[name] = f"{type(error).__name__}: {error}"

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        # In random order, as each contender inherits the heat of the one before it.
        for name in random.sample(list(contenders), len(contenders)):
            replay, check = contenders[name]
            times[name].append(replay.microseconds(replays))
            check(replay.result)
    row.microseconds = {name: statistics.median(each) for name, each in times.items()}
    row.spread = {name: max(each) / min(each) for name, each in times.items()}
    if tokens.x.is_cuda and row.microseconds[OURS] < 100:
        row.host_microseconds = timing.host_microseconds(lambda: layer(tokens.x))
    return row


def _peers(workload: Workload) -> dict[str, Adapter]:
    """Those that compute the same thing on this device."""
    module = _PEERS.get(backends.detect(workload.device).name)
    return module.ADAPTERS if module and workload.layer.activations == module.ACTIVATIONS else {}


def _fastest(adapter: Adapter, tokens: Tokens) -> Replay:
    def replays() -> Iterator[Replay]:
        for weights, run in adapter(tokens.x, tokens.workload.weight):
            size = sum(tensor.nbytes for tensor in weights)
            yield Replay(run, timing.cold_copies(weights, size, tokens.x.device))

    return min(replays(), key=lambda replay: replay.microseconds(replays=3))


def _check_rows(y: Tensor, tokens: Tokens) -> None:
    expected, _ = tokens.expectation
    error = ((y.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error < _PEER_TOLERANCE:
        raise Mismatch(f"its worst row has a relative error of {error:.3g}")
