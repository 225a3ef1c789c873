"""Timing the plans that the cost model ranks best, and keeping the winners in a table."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock

from mxfp4_linear import backends, planning
from mxfp4_linear.planning import Plan, Problem, devices, tables
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.tables import Entry, Table
from mxfp4_linear.tools.shapes import Shape
from mxfp4_linear.tools.trials import Outcome, Trials
from weight_tools.codec import ACTIVATIONS
from weight_tools.durable import write_whole
from weight_tools.progress import Progress, silent

_FINALISTS = 3
_PLANS_PER_TILE = 2
_MAX_JOBS = 16  # each holds a context on the GPU


@dataclass
class Tuned:
    shape: Shape
    trials: dict[Plan, Outcome] = field(default_factory=dict)  # the cost model's choice first

    def ranking(self) -> list[Plan]:
        """The plans that were not rejected, fastest first."""
        times = {plan: time for plan, (time, _) in self.trials.items() if time is not None}
        return sorted(times, key=times.__getitem__)

    @property
    def plan(self) -> Plan | None:
        return next(iter(self.ranking()), None)


def tune(
    shapes: Iterable[Shape],
    output: str | os.PathLike[str],
    device: torch.device | str = "cuda",
    activations: str = "auto",
    candidates: int = 12,
    jobs: int | None = None,
    progress: Progress = silent,
    worker_setup: Callable[[], None] | None = None,
) -> list[Tuned]:
    """Add to the table at `output` each shape that it lacks, as soon as that shape is timed.

    An entry covers its M and the smaller ones of the same bucket.
    """
    device, output = torch.device(device), Path(output)
    family = backends.detect(device)
    if family.name == "cpu":
        raise ValueError("the CPU kernel has nothing to tune: run this on a GPU")
    activations = devices.resolve_activations(activations, family)
    known = _update(output, family, None).entries
    unavailable = backends.backend_of(family).unavailable(device, activations)
    problems = {
        shape: Problem(*shape, activations, unavailable=unavailable)
        for shape in sorted(set(shapes), key=lambda shape: (shape.n, shape.k, shape.m))
        if not any(_covers(entry, shape, activations) for entry in known)
    }
    if not problems:
        return []
    shortlists = {shape: shortlist(each, family, candidates) for shape, each in problems.items()}
    results: list[Tuned] = []
    with Trials(device, jobs or min(os.cpu_count() or 1, _MAX_JOBS), worker_setup) as trials:
        for shape, plans in shortlists.items():
            for plan in plans:
                trials.compile_soon(problems[shape], plan)
        progress("tuning", 0, len(problems))
        for shape, plans in shortlists.items():
            result = _race(trials, shape, problems[shape], plans)
            if result.plan:
                _update(output, family, _entry(result, result.plan, family, activations))
            results.append(result)
            progress("tuning", len(results), len(problems))
    return results


def shortlist(problem: Problem, family: Family, count: int) -> list[Plan]:
    """The model's choice, then its best of every kind, then its next best on varied tiles."""
    cost = planning.planner(family).cost
    ranking = [plan for plan in planning.ranked(problem, family) if cost(problem, plan) < math.inf]
    tiles: Counter[tuple[object, ...]] = Counter()
    varied = []
    for plan in ranking:
        tile = plan.path, plan.block_m, plan.block_n, plan.block_k, plan.warps, plan.fused
        tiles[tile] += 1
        if tiles[tile] <= _PLANS_PER_TILE:
            varied.append(plan)
    return [*dict.fromkeys([*planning.best_of_each_kind(ranking), *varied])][:count]


def _race(trials: Trials, shape: Shape, problem: Problem, plans: list[Plan]) -> Tuned:
    result = Tuned(shape, {plan: trials.time(problem, plan, replays=3) for plan in plans})
    # Again, so that one lucky reading does not win. The first plan met a GPU that was still idle.
    ranking = result.ranking()
    for plan in ranking:
        if plan == plans[0] or plan in ranking[:_FINALISTS]:
            result.trials[plan] = trials.time(problem, plan, replays=15)
    return result


def _entry(result: Tuned, plan: Plan, family: Family, activations: str) -> Entry:
    m, n, k = result.shape
    first = 1 + max((top for top in planning.BUCKETS if top < m), default=0)
    return Entry.model_validate({
        "n": n, "k": k, "m": (first, m), "plan": plan, "evidence": "timed",
        "activations": ACTIVATIONS if family.has_one_gemm else (activations,),
        "microseconds": round(result.trials[plan].microseconds or 0, 2),
    })  # fmt: skip


def _covers(entry: Entry, shape: Shape, activations: str) -> bool:
    return (entry.n, entry.k) == (shape.n, shape.k) and entry.covers(shape.m, activations)


def _update(path: Path, family: Family, entry: Entry | None) -> Table:
    """Read, extend and replace the table under a lock, so that other runs lose nothing."""
    path = path.resolve()
    with FileLock(path.with_name(f".{path.name}.lock")):
        empty = Table(format_version=tables.FORMAT_VERSION, device=family.name, entries=[])
        table = tables.read_table(path) if path.exists() else empty
        if table.device != family.name:
            raise ValueError(
                f"{path} is tuned for {table.device}, and this device is {family.name}: "
                "name another file with --output"
            )
        if entry:
            same = entry.n, entry.k, entry.m, entry.activations
            others = [e for e in table.entries if (e.n, e.k, e.m, e.activations) != same]
            table = table.model_copy(update={"entries": [*others, entry]})
            write_whole(path, table.to_json().encode(), path.with_name(f".{path.name}.draft"))
    return table
