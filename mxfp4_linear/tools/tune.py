"""Timing the plans that the cost model ranks best, and keeping the winners in a table."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from filelock import FileLock

from mxfp4_linear import backends, planning
from mxfp4_linear.planning import Plan, devices, tables
from mxfp4_linear.planning import experts as experts_planning
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.planning.tables import Entry, ExpertsEntry, Table
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.trials import AnyPlan, AnyProblem, Outcome, Trials
from weight_tools.codec import ACTIVATIONS
from weight_tools.durable import write_whole
from weight_tools.progress import Progress, silent

_FINALISTS = 3
_PLANS_PER_TILE = 2
_MAX_JOBS = 16  # each holds a context on the GPU


@dataclass
class Tuned:
    shape: Shape | ExpertsShape
    trials: dict[AnyPlan, Outcome] = field(default_factory=dict)  # the cost model's choice first

    def ranking(self) -> list[AnyPlan]:
        """The plans that were not rejected, fastest first."""
        times = {plan: time for plan, (time, _) in self.trials.items() if time is not None}
        return sorted(times, key=times.__getitem__)

    @property
    def plan(self) -> AnyPlan | None:
        return next(iter(self.ranking()), None)


def tune(
    shapes: Iterable[Shape | ExpertsShape],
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
    table = _update(output, family, None)
    known: list[Entry | ExpertsEntry] = [*table.entries, *table.experts]
    unavailable = backends.backend_of(family).unavailable(device, activations)
    problems = {
        shape: shape.problem(activations, unavailable)
        for shape in sorted(set(shapes), key=lambda shape: (shape[1:], shape.m))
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


def shortlist(problem: AnyProblem, family: Family, count: int) -> Sequence[AnyPlan]:
    """The model's choice, then its best of every kind, then its next best on varied tiles."""
    if isinstance(problem, ExpertsProblem):
        return [*_varied_experts(problem, family)][:count]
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


def _varied_experts(problem: ExpertsProblem, family: Family) -> dict[ExpertsPlan, None]:
    """The best of each path, and then each next plan that has a tile not tried so far."""
    plans = dict.fromkeys(experts_planning.best_of_each_path(problem, family))
    for plan in experts_planning.costs(problem, family):
        same_path = [other for other in plans if other.path == plan.path]
        if all(plan.up != o.up for o in same_path) or all(plan.down != o.down for o in same_path):
            plans[plan] = None
    return plans


def _race(
    trials: Trials, shape: Shape | ExpertsShape, problem: AnyProblem, plans: Sequence[AnyPlan]
) -> Tuned:
    result = Tuned(shape, {plan: trials.time(problem, plan, replays=3) for plan in plans})
    # Again, so that one lucky reading does not win. The first plan met a GPU that was still idle.
    ranking = result.ranking()
    for plan in ranking:
        if plan == plans[0] or plan in ranking[:_FINALISTS]:
            result.trials[plan] = trials.time(problem, plan, replays=15)
    return result


def _entry(result: Tuned, plan: AnyPlan, family: Family, activations: str) -> Entry | ExpertsEntry:
    m, kind = result.shape.m, Entry if isinstance(plan, Plan) else ExpertsEntry
    first = 1 + max((top for top in planning.BUCKETS if top < m), default=0)
    return kind.model_validate({
        **result.shape._asdict(), "m": (first, m), "plan": plan, "evidence": "timed",
        "activations": ACTIVATIONS if family.has_one_gemm else (activations,),
        "microseconds": round(result.trials[plan].microseconds or 0, 2),
    })  # fmt: skip


def _covers(entry: Entry | ExpertsEntry, shape: Shape | ExpertsShape, activations: str) -> bool:
    return entry.sizes == shape[1:] and entry.covers(shape.m, activations)


def _update(path: Path, family: Family, entry: Entry | ExpertsEntry | None) -> Table:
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
            section = "entries" if isinstance(entry, Entry) else "experts"
            same = entry.sizes, entry.m, entry.activations
            others = [e for e in getattr(table, section) if (e.sizes, e.m, e.activations) != same]
            table = table.model_copy(update={section: [*others, entry]})
            write_whole(path, table.to_json().encode(), path.with_name(f".{path.name}.draft"))
    return table
