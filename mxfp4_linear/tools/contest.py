"""Contenders on one shape, timed in turns and checked after each."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from mxfp4_linear.notices import info_once
from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.experts_problem import ExpertsPlan
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.timing import Replay

OURS, BF16, READ_FLOOR = "mxfp4_linear", "bf16", "read_floor"

Check = Callable[[Tensor], None]


@dataclass
class Row:
    shape: Shape | ExpertsShape
    activations: str
    plan: Plan | ExpertsPlan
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


class Contest:
    def __init__(self, row: Row) -> None:
        self._row = row
        self._contenders: dict[str, tuple[Replay, Check]] = {}

    def add(self, name: str, replay: Replay, check: Check = lambda y: None) -> None:
        self._contenders[name] = replay, check

    def add_peer(self, name: str, prepare: Callable[[], Replay], check: Check) -> None:
        """Unless it is not installed, fails or is wrong."""
        try:
            replay = prepare()
            replay.microseconds(replays=1)
            check(replay.result)
            self.add(name, replay, check)
        except ImportError as error:
            info_once(f"{name} is left out: {error}")
        except Exception as error:  # another library may refuse a shape in any way it likes
            self._row.failures[name] = f"{type(error).__name__}: {error}"

    def run(self, turns: int, replays: int, eager_call: Callable[[], Tensor]) -> Row:
        row, names = self._row, list(self._contenders)
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(turns):
            # In random order, as each contender inherits the heat of the one before it.
            for name in random.sample(names, len(names)):
                replay, check = self._contenders[name]
                times[name].append(replay.microseconds(replays))
                check(replay.result)
        row.microseconds = {name: statistics.median(each) for name, each in times.items()}
        row.spread = {name: max(each) / min(each) for name, each in times.items()}
        if self._contenders[OURS][0].graph and row.microseconds[OURS] < 100:
            row.host_microseconds = timing.host_microseconds(eager_call)
        return row
