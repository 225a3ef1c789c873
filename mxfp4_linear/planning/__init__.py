"""(M, N, K, device) -> Plan: the tables first, then the device's cost model. Needs no GPU."""

import functools
import importlib
from dataclasses import replace

from mxfp4_linear.notices import warn_once
from mxfp4_linear.planning import tables
from mxfp4_linear.planning.devices import Family, family_named, resolve_activations
from mxfp4_linear.planning.problem import NoPath, Plan, Planner, Problem

__all__ = ["Plan", "Problem", "plan"]

# The cost model plans for the top of M's bucket, so that a shape has few kernels to compile.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)


def plan(
    m: int,
    n: int,
    k: int,
    device: str = "mi355x",
    activations: str = "auto",
    *,
    dtype: str = "bfloat16",
    bias: bool = False,
    transform_block: int = 0,
    batch_invariant: bool = False,
    unavailable: tuple[str, ...] = (),
    compute_units: int = 0,
) -> Plan:
    """The plan that a layer of [n, k] weights follows for `m` tokens on `device`.

    `unavailable` names paths to do without, such as "aiter_asm" where aiter is not installed.
    `compute_units` is for an AMD GPU that is partitioned, or has fewer than the usual.
    """
    family = family_named(device)
    dtype = str(dtype).removeprefix("torch.")
    problem = Problem(
        m,
        n,
        k,
        resolve_activations(activations, family),
        dtype,
        dtype if bias else None,
        transform_block,
        batch_invariant,
        frozenset(unavailable),
        compute_units,
    )
    return choose(problem, family)


def choose(problem: Problem, family: Family) -> Plan:
    """The one place where a path is chosen."""
    problem = replace(problem, m=max(problem.m, 1))
    for entry in _entries(problem, family):
        if entry.covers(problem.m, problem.activations):
            if allows(problem, entry.plan, family):
                return entry.planned()
            if not planner(family).allows(_plainest(problem), entry.plan):
                warn_once(
                    f"ignoring the tuned entry for N={entry.n}, K={entry.k}, M={entry.m}: "
                    f"{family.name} cannot run {entry.plan}"
                )
    cheapest = _cheapest(replace(problem, m=bucket(problem.m, buckets(family))), family)
    # What needs no compiling, a planner may fit to M in steps of its REFINED_ROWS.
    refine = getattr(planner(family), "refine", None)
    return refine(problem, cheapest) if refine else cheapest


def allows(problem: Problem, plan: Plan, family: Family) -> bool:
    return not problem.withholds(plan) and planner(family).allows(problem, plan)


def ranked(problem: Problem, family: Family) -> list[Plan]:
    """Every plan that the cost model considers, cheapest first."""
    model = planner(family)
    allowed = [p for p in dict.fromkeys(model.candidates(problem)) if allows(problem, p, family)]
    if not allowed:
        raise NoPath(f"{family.name} has no path left for {problem}")
    return sorted(allowed, key=lambda candidate: model.cost(problem, candidate))


def best_of_each_kind(ranking: list[Plan]) -> list[Plan]:
    """The first plan of each path, whole and split, fused and apart."""
    kinds: dict[tuple[str, bool, bool], Plan] = {}
    for each in ranking:
        kinds.setdefault((each.path, each.split_k > 1, each.fused), each)
    return [*kinds.values()]


def distinct_plans(problem: Problem, family: Family) -> dict[Plan, int]:
    """Each plan that 1 to `problem.m` tokens can get, with the least M that gets it."""
    starts = {1, *(top + 1 for top in buckets(family))}
    starts |= {m for entry in _entries(problem, family) for m in (entry.m[0], entry.m[1] + 1)}
    if rows := getattr(planner(family), "REFINED_ROWS", None):
        starts |= {*range(1, problem.m + 1, rows)}
    plans: dict[Plan, int] = {}
    for m in sorted(start for start in starts if start <= problem.m):
        plans.setdefault(choose(replace(problem, m=m), family), m)
    return plans


def bucket(m: int, tops: tuple[int, ...] = BUCKETS) -> int:
    return next((top for top in tops if m <= top), tops[-1])


@functools.cache
def buckets(family: Family) -> tuple[int, ...]:
    """Of a linear layer. A planner whose tiles fit M more closely adds its own."""
    return tuple(sorted({*BUCKETS, *getattr(planner(family), "MORE_BUCKETS", ())}))


def planner(family: Family) -> Planner:
    return importlib.import_module(f"{__name__}.{family.module}")


@functools.lru_cache(maxsize=16384)
def _cheapest(problem: Problem, family: Family) -> Plan:
    """Of a bucket. It keeps the next one's plan unless its own gains more than the model errs.

    Otherwise fewer tokens would often take longer than more.
    """
    model, own = planner(family), ranked(problem, family)[0]
    most_tokens, least_gain = getattr(model, "CLOSE_BUCKETS", (0, 1))
    if problem.m >= most_tokens:
        return own
    kept = _cheapest(replace(problem, m=bucket(problem.m + 1, buckets(family))), family)
    if not allows(problem, kept, family):
        return own
    return own if model.cost(problem, kept) > least_gain * model.cost(problem, own) else kept


def _entries(problem: Problem, family: Family) -> list[tables.Entry]:
    """The shipped tables are for whole GPUs."""
    return tables.in_force().entries(family, problem.n, problem.k, not problem.compute_units)


def _plainest(problem: Problem) -> Problem:
    return Problem(problem.m, problem.n, problem.k, problem.activations)
