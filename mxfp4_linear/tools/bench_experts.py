"""Routed experts timed beside the read floor and other libraries' MXFP4 experts."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.planning.experts import choose
from mxfp4_linear.tools.contest import BF16, OURS, READ_FLOOR, Contest, Row
from mxfp4_linear.tools.experts_workload import ExpertsWorkload, RoutedTokens
from mxfp4_linear.tools.peers import ExpertsAdapter, experts_cuda, experts_rocm, limits
from mxfp4_linear.tools.shapes import ExpertsShape
from mxfp4_linear.tools.timing import Replay

_PEERS = {"sm90": experts_cuda, "portable": experts_cuda, "gfx950": experts_rocm}


class ExpertsBench:
    """One layer of experts. Each contender's copies of it are kept from one M to the next."""

    def __init__(self, shape: ExpertsShape, device: torch.device | str, activations: str) -> None:
        self.workload = ExpertsWorkload(shape.sizes, device, activations)
        self._copies: dict[str, list[Any]] = defaultdict(list, {OURS: [self.workload.module]})

    def row(self, shape: ExpertsShape, turns: int, replays: int) -> Row:
        workload, tokens = self.workload, self.workload.tokens(shape.m)
        contest = Contest(
            Row(shape, workload.module.activations, choose(tokens.problem, workload.family))
        )
        calls = tokens.calls(self._copies[OURS], workload.copy)
        contest.add(OURS, Replay(tokens.run, calls, 1, back_to_back=True), tokens.check)
        contest.add(READ_FLOOR, self._replay(READ_FLOOR, limits.experts_read_floor, tokens))
        if not tokens.x.is_cuda:  # a loop over experts cannot be captured in a graph
            contest.add(BF16, self._replay(BF16, limits.experts_bf16, tokens))
        peers = _PEERS.get(backends.detect(workload.device).name)
        if peers and workload.module.activations == peers.ACTIVATIONS:
            check: Callable[[Tensor], None] = partial(tokens.check, tolerance=peers.TOLERANCE)
            for name, adapter in peers.ADAPTERS.items():
                contest.add_peer(name, partial(self._replay, name, adapter, tokens), check)
        return contest.run(turns, replays, partial(tokens.run, calls[0]))

    def _replay(self, name: str, adapter: ExpertsAdapter, tokens: RoutedTokens) -> Replay:
        make = partial(adapter, self.workload.up, self.workload.down)
        calls = tokens.calls(self._copies[name], make)
        for run, batch in calls[: tokens.copies_needed]:
            run(tokens.x, batch)  # each copy may prepare something, which a capture would keep
        return Replay(lambda call: call[0](tokens.x, call[1]), calls, 1, back_to_back=True)
