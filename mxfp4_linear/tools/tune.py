"""Timing the plans that the cost model ranks best, and keeping the winners in a table."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.planning import devices
from mxfp4_linear.planning import experts as experts_planning
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts_problem import ExpertsProblem
from mxfp4_linear.planning.tables import Entry, ExpertsEntry
from mxfp4_linear.tools import table_file
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.trials import AnyPlan, AnyProblem, Outcome, Trials
from weight_tools.progress import Progress, silent

_FINALISTS = 3
_PLANS_PER_TILE = 2
_MAX_JOBS = 16  # each holds a context on the GPU


@dataclass
class Tuned:
    shape: Shape | ExpertsShape
    activations: str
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
    table = table_file.extend(output, family, [])
    known: list[Entry | ExpertsEntry] = [*table.entries, *table.experts]
    missing = [s for s in shapes if not any(_covers(entry, s, activations) for entry in known)]
    results: list[Tuned] = []
    for result in race(missing, device, activations, candidates, jobs, progress, worker_setup):
        if plan := result.plan:
            microseconds = result.trials[plan].microseconds or 0
            entry = table_file.timed_entry(result.shape, activations, plan, microseconds, family)
            table_file.extend(output, family, [entry])
        results.append(result)
    return results


def race(
    shapes: Iterable[Shape | ExpertsShape],
    device: torch.device,
    activations: str,
    candidates: int = 12,
    jobs: int | None = None,
    progress: Progress = silent,
    worker_setup: Callable[[], None] | None = None,
) -> Iterator[Tuned]:
    """Time the `shortlist` of each distinct shape."""
    family = backends.detect(device)
    backend = backends.backend_of(family)
    machine = backend.unavailable(device, activations), backend.compute_units(device)
    problems = {
        shape: shape.problem(activations, *machine)
        for shape in sorted(set(shapes), key=lambda shape: (shape[1:], shape.m))
    }
    if not problems:
        return
    shortlists = {shape: shortlist(each, family, candidates) for shape, each in problems.items()}
    with Trials(device, jobs or min(os.cpu_count() or 1, _MAX_JOBS), worker_setup) as trials:
        for shape, plans in shortlists.items():
            for plan in plans:
                trials.compile_soon(problems[shape], plan)
        progress("tuning", 0, len(problems))
        for done, (shape, plans) in enumerate(shortlists.items(), 1):
            yield _race(trials, shape, problems[shape], plans)
            progress("tuning", done, len(problems))


def shortlist(problem: AnyProblem, family: Family, count: int) -> Sequence[AnyPlan]:
    """The model's choice, then its best of every kind, then its next best on varied tiles."""
    if isinstance(problem, ExpertsProblem):
        return experts_planning.varied_plans(problem, family)[:count]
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


def _race(
    trials: Trials, shape: Shape | ExpertsShape, problem: AnyProblem, plans: Sequence[AnyPlan]
) -> Tuned:
    result = Tuned(
        shape, problem.activations, {plan: trials.time(problem, plan, replays=3) for plan in plans}
    )
    # Again, so that one lucky reading does not win. The first plan met a GPU that was still idle.
    ranking = result.ranking()
    for plan in ranking:
        if plan == plans[0] or plan in ranking[:_FINALISTS]:
            result.trials[plan] = trials.time(problem, plan, replays=15)
    return result


def _covers(entry: Entry | ExpertsEntry, shape: Shape | ExpertsShape, activations: str) -> bool:
    return entry.sizes == shape[1:] and entry.covers(shape.m, activations)
