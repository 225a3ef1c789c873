"""Plans for routed experts: the tables first, then the device's cost model. Needs no GPU."""

import functools
from dataclasses import replace

from mxfp4_linear.notices import warn_once
from mxfp4_linear.planning import BUCKETS, bucket, tables
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts import amd, cpu, hopper, portable
from mxfp4_linear.planning.experts_problem import (
    FEW_PAIRS,
    GROUPED,
    ExpertsPlan,
    ExpertsPlanner,
    ExpertsProblem,
    Projection,
)
from mxfp4_linear.planning.problem import NoPath, Plan

PLANNERS: dict[str, ExpertsPlanner] = {
    "sm90": hopper.PLANNER,
    "gfx950": amd.MI355X_PLANNER,
    "gfx942": amd.MI300X_PLANNER,
    "cpu": cpu.PLANNER,
    "portable": portable.PLANNER,
}


def choose(problem: ExpertsProblem, family: Family) -> ExpertsPlan:
    """The one place where the experts' path is chosen."""
    problem = replace(problem, m=max(problem.m, 1))
    for entry in tables.in_force().experts_entries(family, problem):
        if entry.covers(problem.m, problem.activations):
            if allows(problem, entry.plan, family):
                return entry.planned()
            if not allows(_plainest(problem), entry.plan, family):
                warn_once(f"ignoring a tuned entry for experts: {family.name} cannot run {entry}")
    return _cheapest(replace(problem, m=bucket(problem.m)), family)


def allows(problem: ExpertsProblem, plan: ExpertsPlan, family: Family) -> bool:
    """Whether `plan`, which may come from a user's table, solves `problem` correctly."""
    return (
        plan.path in PLANNERS[family.name].paths
        and _can_follow(plan.path, plan.up, plan.down)
        and plan.up in _tiles(problem.up, plan.path, family)
        and plan.down in _tiles(problem.down, plan.path, family)
    )


def costs(problem: ExpertsProblem, family: Family) -> dict[ExpertsPlan, float]:
    """Every plan that is allowed with its modelled microseconds, best first."""
    planner = PLANNERS[family.name]

    def by_tile(projection: Projection, path: str) -> dict[Plan, float]:
        tiles = _tiles(projection, path, family)
        return {tile: planner.cost(projection, path, tile) for tile in tiles}

    found: dict[ExpertsPlan, float] = {}
    for path, fixed in planner.paths.items():
        ups, downs = by_tile(problem.up, path), by_tile(problem.down, path)
        found |= {
            ExpertsPlan(path, up, down): fixed + ups[up] + downs[down]
            for up in ups
            for down in downs
            if _can_follow(path, up, down)
        }
    if not found:
        raise NoPath(f"{family.name} has no path left for {problem}")
    # One token gains nothing from a sort, whatever a model that was never timed may say.
    order = sorted(found, key=lambda plan: (problem.m == 1 and plan.path == GROUPED, found[plan]))
    return {plan: found[plan] for plan in order}


def best_of_each_path(problem: ExpertsProblem, family: Family) -> list[ExpertsPlan]:
    best: dict[str, ExpertsPlan] = {}
    for plan in costs(problem, family):
        best.setdefault(plan.path, plan)
    return [*best.values()]


def varied_plans(problem: ExpertsProblem, family: Family) -> list[ExpertsPlan]:
    """The best of each path, and then each next plan that has a tile not met so far."""
    plans = dict.fromkeys(best_of_each_path(problem, family))
    for plan in costs(problem, family):
        same_path = [other for other in plans if other.path == plan.path]
        if all(plan.up != o.up for o in same_path) or all(plan.down != o.down for o in same_path):
            plans[plan] = None
    return [*plans]


def distinct_calls(problem: ExpertsProblem, family: Family) -> list[int]:
    """Token counts that between them need every kernel that 1 to `problem.m` tokens can."""
    entries = tables.in_force().experts_entries(family, problem)
    few = FEW_PAIRS // problem.routing.top_k
    starts = {1, few + 1, *(top + 1 for top in BUCKETS)}
    starts |= {m for entry in entries for m in (entry.m[0], entry.m[1] + 1)}
    least: dict[tuple[ExpertsPlan, bool], int] = {}
    for m in sorted(start for start in starts if start <= problem.m):
        least.setdefault((choose(replace(problem, m=m), family), m <= few), m)
    return [*least.values()]


def _tiles(projection: Projection, path: str, family: Family) -> list[Plan]:
    tiles = PLANNERS[family.name].tiles(projection, path)
    return [tile for tile in tiles if not projection.withholds(path, tile)]


def _can_follow(path: str, up: Plan, down: Plan) -> bool:
    return path != GROUPED or up.block_m == down.block_m


@functools.lru_cache(maxsize=4096)
def _cheapest(problem: ExpertsProblem, family: Family) -> ExpertsPlan:
    return next(iter(costs(problem, family)))


def _plainest(problem: ExpertsProblem) -> ExpertsProblem:
    sizes = problem.m, problem.routing, problem.hidden, problem.intermediate
    return ExpertsProblem(*sizes, problem.activations, nonlinearity=problem.nonlinearity)
