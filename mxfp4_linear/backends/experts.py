"""The launches of routed experts on any GPU: (sort), up, down, (weighted sum).

Each call allocates its own scratch, so streams and captured graphs share nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.backends.base import ExpertsRunner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.backends.memory import allocator
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight, Route
from mxfp4_linear.backends.steps import launch_options
from mxfp4_linear.kernels import routing
from mxfp4_linear.kernels.experts import Kernels, Strides
from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.experts_problem import (
    FEW_PAIRS,
    GROUPED,
    ExpertsPlan,
    ExpertsProblem,
    Projection,
    slots_in_tile,
)
from mxfp4_linear.planning.problem import ceil_div, power_of_two
from weight_tools.codec import BLOCK, MXFP4Tensor, block_count
from weight_tools.layouts import Layout

# project(x, weight, out, *schedule) stages x if need be, and fills `out`. The schedule is the table
# of tiles; or else the ids and the expert map, and for the second projection the router's weights.
Project = Callable[..., None]

_SORT_BLOCK, _SORT_WARPS = 2048, 8
# Counts are a product of at least 16 by 16, whose operands must fit in shared memory.
_LEAST_COUNTS, _MOST_COUNTED_AT_ONCE = 256, 512
_MIX_BLOCK = 1024


def runner(
    problem: ExpertsProblem,
    plan: ExpertsPlan,
    projector: Callable[[Projection, str, Plan], Project],
    pdl: bool = False,
) -> ExpertsRunner:
    up, down = (
        projector(problem.up, plan.path, plan.up),
        projector(problem.down, plan.path, plan.down),
    )
    dtype = getattr(torch, problem.dtype)
    new_inner = allocator((problem.pairs, problem.intermediate), dtype)
    new_rows = allocator((problem.pairs, problem.hidden), dtype)
    sort = _sorter(problem, plan.up.block_m, pdl) if plan.path == GROUPED else None
    weigh_input, mix = _mixer(problem, pdl), _mixer(problem, pdl)

    def run(x: Tensor, route: Route, experts: PackedExperts, out: Tensor) -> None:
        ids, expert_map = route.ids, route.expert_map
        weights: Tensor | None = route.weights
        if problem.weights_on_input:
            x, unweighted = new_rows(x), x
            weigh_input(ids, expert_map, weights, unweighted, x)
            weights = None
        inner = new_inner(x)
        if sort is None:
            up(x, experts.up, inner, ids, expert_map)
            down(inner, experts.down, out, ids, expert_map, weights)
        else:
            table, rows = sort(ids, expert_map), new_rows(x)
            up(x, experts.up, inner, table)
            down(inner, experts.down, rows, table)
            mix(ids, expert_map, weights, rows, out)

    return run


def _sorter(
    problem: ExpertsProblem, block_m: int, pdl: bool
) -> Callable[[Tensor, Tensor | None], Tensor]:
    experts, pairs, header = problem.routing.experts, problem.pairs, routing.HEADER.value
    new_counts = allocator((experts,), torch.int32)
    new_table = allocator(
        (header + problem.up.most_tiles(block_m) * (header + block_m),), torch.int32
    )
    shared = {"ROUTING": problem.routing, "num_warps": _SORT_WARPS, **launch_options(pdl)}
    count = Kernel(routing.count_kernel, (experts,), BLOCK=_SORT_BLOCK, **shared)
    shared |= {"BM": block_m, "COUNTS": max(power_of_two(experts), _LEAST_COUNTS)}
    block = FEW_PAIRS if pairs <= FEW_PAIRS and experts <= _MOST_COUNTED_AT_ONCE else _SORT_BLOCK
    place = Kernel(routing.place_kernel, (experts,), BLOCK=block, **shared)

    def sort(ids: Tensor, expert_map: Tensor | None) -> Tensor:
        counts, table = None, new_table(ids)
        if block != FEW_PAIRS:
            count(ids, expert_map, counts := new_counts(ids), pairs)
        place(ids, expert_map, counts, table, pairs)
        return table

    return sort


def _mixer(problem: ExpertsProblem, pdl: bool) -> Kernel:
    grid = (problem.m * ceil_div(problem.hidden, _MIX_BLOCK),)
    sizes = {"WIDTH": problem.hidden, "ROUTING": problem.routing, "BLOCK": _MIX_BLOCK}
    return Kernel(routing.mix_kernel, grid, **sizes, **launch_options(pdl))


def gemm_kernel(
    kernels: Kernels, layout: Layout, projection: Projection, path: str, tile: Plan, **options: Any
) -> Kernel:
    """The one of `kernels` that `projection` takes on `path`. `options` include its FORM."""
    n, k = projection.dense.n, projection.dense.k
    options |= {"N": n, "K": k, "STRIDES": strides(layout.shuffle, n, k)}
    options |= {"BM": tile.block_m, "BN": tile.block_n, "BK": tile.block_k}
    options |= {"num_warps": tile.warps, "num_stages": tile.stages}
    ending = {"F": projection.features, "NONLINEARITY": projection.nonlinearity}
    if path == GROUPED:
        grid = (projection.most_tiles(tile.block_m) * ceil_div(n, tile.block_n),)
        return Kernel(
            kernels.grouped, grid, PAIRS_PER_ROW=projection.pairs_per_row, **ending, **options
        )
    if projection.is_first:
        grid = (projection.pairs * ceil_div(n, tile.block_n),)
        return Kernel(kernels.pair, grid, ROUTING=projection.routing, **ending, **options)
    slots = slots_in_tile(projection, tile)
    grid = (projection.tokens * ceil_div(n, tile.block_n // slots),)
    return Kernel(kernels.token, grid, ROUTING=projection.routing, SLOTS=slots, **options)


def operands(weight: PackedWeight, out: Tensor) -> tuple[Tensor | None, ...]:
    """What every kernel of the experts takes between x and its schedule."""
    return weight.codes, weight.scales, weight.bias, out


@functools.cache
def strides(shuffle: Callable[[MXFP4Tensor], tuple[Tensor, Tensor]], n: int, k: int) -> Strides:
    rows = torch.empty(n, block_count(k), BLOCK // 2, dtype=torch.uint8, device="meta")
    codes, scales = shuffle(MXFP4Tensor(rows.flatten(1), rows[..., 0], torch.Size((n, k))))
    return Strides(codes.numel(), scales.numel())
