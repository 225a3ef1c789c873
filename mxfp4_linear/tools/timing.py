"""Timing a product as serving meets it: weights cold, activations warm, no host in the way."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Weights = TypeVar("Weights")

# Caches that torch does not report: the MI300 and MI350 series' Infinity Cache, and a CPU's L3.
_AMD_CACHE_BYTES, _CPU_CACHE_BYTES = 256 << 20, 64 << 20
_MAX_COPIES = 1024
_WARM_UP_REPLAYS = 3


def cold_copies(weights: Weights, size: int, device: torch.device) -> list[Weights]:
    return [weights, *(copy.deepcopy(weights) for _ in range(copies_needed(size, device) - 1))]


def copies_needed(size: int, device: torch.device) -> int:
    """So many copies of `size` bytes that each has left the cache when its turn comes again."""
    if device.type == "cpu":
        cache = _CPU_CACHE_BYTES
    elif torch.version.hip:
        cache = _AMD_CACHE_BYTES
    else:
        cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(max(-(-4 * cache // size), 2), _MAX_COPIES)


class Replay:
    """`run` on each of `copies` in turn: a captured graph on a GPU, a loop on the CPU.

    In a model a call follows some other kernel, which it cannot overlap as it would its own kind.
    So unless `back_to_back`, a small torch kernel runs before each, and its time is taken off.
    """

    def __init__(
        self,
        run: Callable[[Any], Tensor],
        copies: Sequence[Any],
        least_calls: int = 24,
        back_to_back: bool = False,
    ) -> None:
        self.run, self.calls = run, [*copies] * -(-least_calls // len(copies))
        self.result = run(copies[0])  # compiles, which cannot happen during capture
        self.graph = torch.cuda.CUDAGraph() if self.result.is_cuda else None
        is_interrupted = self.graph and not back_to_back
        self._other = _other_kernel(self.result.device) if is_interrupted else _NO_KERNEL
        if self.graph:
            with torch.cuda.graph(self.graph):
                self._call_all()

    def microseconds(self, replays: int = 25) -> float:
        """The median time of one call. Afterwards `result` holds what the last call gave."""
        self.result.fill_(float("nan") if self.result.is_floating_point() else -1)
        seconds = graph_seconds(self.graph, replays) if self.graph else self._cpu_seconds()
        return seconds * 1e6 / len(self.calls) - self._other.microseconds

    def _call_all(self) -> None:
        for weights in self.calls:
            self._other.run()
            self.result = self.run(weights)

    def _cpu_seconds(self) -> float:
        start = time.perf_counter()
        self._call_all()
        return time.perf_counter() - start


class _OtherKernel(NamedTuple):
    run: Callable[[], object]
    microseconds: float


_NO_KERNEL = _OtherKernel(lambda: None, 0.0)


@functools.cache
def _other_kernel(device: torch.device) -> _OtherKernel:
    with torch.inference_mode(False):
        values = torch.zeros(4096, dtype=torch.bfloat16, device=device)
    alone = Replay(torch.neg_, [values], least_calls=256, back_to_back=True)
    return _OtherKernel(values.neg_, min(alone.microseconds() for _ in range(5)))


def graph_seconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    """The median time of a replay."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UP_REPLAYS + replays)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    spans = zip(marks[_WARM_UP_REPLAYS - 1 :], marks[_WARM_UP_REPLAYS:], strict=False)
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3


def host_microseconds(call: Callable[[], Any], calls: int = 200) -> float:
    """What one eager call costs the CPU, while the GPU's queue has room."""
    turns = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        turns.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(turns)
