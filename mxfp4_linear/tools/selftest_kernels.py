"""Each tile, producer and transform of a GPU family, on operands with one exact answer."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.backends.packed import Signature
from mxfp4_linear.backends.probes.experts import ExpertsProbe
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.ops import fused
from mxfp4_linear.planning import Plan, Problem, names
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts import varied_plans
from mxfp4_linear.planning.experts_problem import (
    GROUPED,
    PAIRS,
    ExpertsPlan,
    ExpertsProblem,
    Routing,
)

_BLOCKS = 32, 64, 128  # of a transform
_STEPS = 5  # of K for each warp: enough to go round every main loop
_EXPERTS_TOKENS = {PAIRS: 5, GROUPED: 230}  # so many fill an expert's tallest tile


class Check(NamedTuple):
    name: str  # as `mxfp4_linear.disable` takes it, where it can
    shape: tuple[int, ...]
    fault: Callable[[], str | None]


def checks(family: Family, device: torch.device, activations: str) -> list[Check]:
    """Of all that is available on a GPU."""
    unavailable = backends.backend_of(family).unavailable(device, activations)
    usual = Problem(19, 96, 640, activations, bias_dtype="bfloat16", unavailable=unavailable)
    return [check for kind in _KINDS for check in kind(usual, family, device)]


def _tiles(usual: Problem, family: Family, device: torch.device) -> Iterator[Check]:
    for tile, is_fused in itertools.product(planning.planner(family).every_tile(), (False, True)):
        plan = replace(tile, fused=is_fused)
        allowed = (p for p in _problems_for(plan, usual) if planning.allows(p, plan, family))
        if problem := next(allowed, None):
            yield Check(plan.name, _shape(problem), partial(_fault, problem, plan, family, device))


def _problems_for(tile: Plan, usual: Problem) -> Iterator[Problem]:
    """With a whole tile and a partial one in each direction, or else with what the tile takes."""
    k = _STEPS * tile.block_k * max(tile.warps, 1) + 64
    rows = tile.block_m + tile.block_m // 3 + 1, max(tile.block_m - 3, 1)
    for m, n in itertools.product(rows, (tile.block_n + 40, 2 * tile.block_n)):
        yield replace(usual, m=m, n=n, k=k)


def _transforms(usual: Problem, family: Family, device: torch.device) -> Iterator[Check]:
    for size, per_block in itertools.product(_BLOCKS, (False, True)):
        problem = replace(usual, transform_block=size)
        plan, matrices = planning.choose(problem, family), _matrices(problem, per_block, device)
        name = f"a transform of {size}{' for each block' * per_block}"
        yield Check(name, _shape(problem), partial(_fault, problem, plan, family, device, matrices))


def _producers(usual: Problem, family: Family, device: torch.device) -> Iterator[Check]:
    for kind, size in itertools.product(names.PRODUCERS, (0, _BLOCKS[0])):
        problem, name = replace(usual, transform_block=size), names.of_producer(kind)
        if name not in usual.unavailable:
            fault = partial(_producer_fault, problem, kind, family, device)
            yield Check(name + ", with a transform" * bool(size), _shape(problem), fault)


def _experts(usual: Problem, family: Family, device: torch.device) -> Iterator[Check]:
    for path, m in _EXPERTS_TOKENS.items():
        routing, sizes = Routing(top_k=2, experts=3, named=3), (544, 296)
        problem = ExpertsProblem(
            m, routing, *sizes, usual.activations, unavailable=usual.unavailable
        )
        for plan in (each for each in varied_plans(problem, family) if each.path == path):
            up, down = problem.up.names(path, plan.up), problem.down.names(path, plan.down)
            shape = m, routing.experts, routing.top_k, *sizes
            fault = partial(_experts_fault, problem, plan, family, device)
            yield Check(f"{up[0]}, {down[0]}", shape, fault)


_KINDS = _tiles, _transforms, _producers, _experts


def _fault(
    problem: Problem,
    plan: Plan,
    family: Family,
    device: torch.device,
    matrices: Signature | None = None,
) -> str | None:
    return LinearProbe(problem, family, device, matrices).fault(problem, plan)


def _producer_fault(
    problem: Problem, kind: str, family: Family, device: torch.device
) -> str | None:
    matrices = _matrices(problem, False, device) if problem.transform_block else None
    of_norm = None if kind == fused.SILU_MUL else torch.bfloat16
    operands = of_norm, of_norm, of_norm if kind == "layer_norm" else None
    return fused.producer_fault(problem, family, device, kind, matrices, operands)


def _experts_fault(
    problem: ExpertsProblem, plan: ExpertsPlan, family: Family, device: torch.device
) -> str | None:
    return ExpertsProbe(problem, family, device).fault(problem, plan)


def _matrices(problem: Problem, per_block: bool, device: torch.device) -> Signature:
    size = problem.transform_block
    shape = (problem.k // size, size, size) if per_block else (size, size)
    return torch.Size(shape), torch.bfloat16, device


def _shape(problem: Problem) -> tuple[int, int, int]:
    return problem.m, problem.n, problem.k
