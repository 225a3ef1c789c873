"""Whole calls on our own GEMM kernels: which kernel a plan means, its splits, and its cost."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from mxfp4_linear.planning.amd import cost, decode, generic, prefill
from mxfp4_linear.planning.amd.chips import DECODE, GENERIC, PREFILL, Chip
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div

MAX_SPLIT = 32
_MAX_PARTIALS = 2**24
_ADD_PARTIAL = 0.03


class Kernel(Protocol):
    """The planning module of one."""

    def allows(self, problem: Problem, plan: Plan, chip: Chip, /) -> bool: ...
    def suits(self, problem: Problem, tile: Plan, /) -> bool: ...
    def most_parts(self, problem: Problem, tile: Plan, /) -> int: ...
    def program(self, problem: Problem, plan: Plan, chip: Chip, /) -> cost.Program: ...


def is_generic(plan: Plan, chip: Chip) -> bool:
    return plan.path == GENERIC or not chip.has_scaled_cores


def kernel_of(plan: Plan, chip: Chip) -> Kernel:
    if is_generic(plan, chip):
        return generic
    return decode if plan.path == DECODE else prefill


def tiles(chip: Chip) -> tuple[Plan, ...]:
    return (
        (*decode.TILES, *prefill.TILES, *generic.STAND_INS)
        if chip.has_scaled_cores
        else generic.TILES
    )


def allows(problem: Problem, plan: Plan, chip: Chip) -> bool:
    if plan.tile not in tiles(chip) or problem.withholds(plan):
        return False
    if plan.split_k != 1:
        has_room = plan.split_k * problem.m * problem.n <= _MAX_PARTIALS
        most = min(MAX_SPLIT, ceil_div(problem.k, plan.block_k))
        if problem.batch_invariant or not has_room or not 1 < plan.split_k <= most:
            return False
    if plan.path == GENERIC and problem.batch_invariant:  # it sums in another order than the rest
        others = (tile for tile in tiles(chip) if tile.path != GENERIC)
        if any(allows(problem, tile, chip) for tile in others):
            return False
    return kernel_of(plan, chip).allows(problem, plan, chip)


def usable_tiles(problem: Problem, chip: Chip, is_wanted: Callable[[Plan], bool]) -> list[Plan]:
    """Fused and apart. The stand-ins come only if no other tile is left."""
    forms = (replace(tile, fused=fused) for tile in tiles(chip) for fused in (False, True))
    usable = [plan for plan in forms if is_wanted(plan) and allows(problem, plan, chip)]
    return [plan for plan in usable if plan.path != GENERIC] or usable


def candidates(problem: Problem, chip: Chip) -> Iterator[Plan]:
    usable = usable_tiles(problem, chip, lambda tile: True)
    suitable = [tile for tile in usable if kernel_of(tile, chip).suits(problem, tile)]
    for tile in usable if problem.batch_invariant else suitable or usable:
        yield from (replace(tile, split_k=parts) for parts in _splits(problem, tile, chip))


def programs(problem: Problem, plan: Plan) -> int:
    return ceil_div(problem.m, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.split_k


def time(problem: Problem, plan: Plan, chip: Chip) -> float:
    """Modelled microseconds, with every launch."""
    program, outputs = kernel_of(plan, chip).program(problem, plan, chip), problem.m * problem.n
    working = cost.working_time(problem, plan, chip, program, programs(problem, plan))
    # Decode streams its weights past the caches, again for each row of tiles.
    is_cached = not generic.streams(plan) if is_generic(plan, chip) else plan.path == PREFILL
    passes = 1 if is_cached else 1 + cost.REREAD_SHARE * (ceil_div(problem.m, plan.block_m) - 1)
    fetching = cost.memory_time(passes * cost.weight_bytes(problem) + 2 * outputs, chip)
    total = (
        cost.staging_time(problem, plan, chip) + cost.LAUNCH + cost.overlapped(fetching, working)
    )
    if plan.split_k > 1:
        total += cost.LAUNCH + cost.memory_time(4 * plan.split_k * outputs, chip)
        total += _ADD_PARTIAL * plan.split_k
    return total


def _splits(problem: Problem, tile: Plan, chip: Chip) -> list[int]:
    """No split, and the fewest that give a part the steps it has when they fill the chip."""
    most = kernel_of(tile, chip).most_parts(problem, tile)
    # A loop of one stage waits for its loads, so a unit needs several of those.
    room = chip.units(problem) * (4 if tile.stages == 1 else 1)
    filling = min(room // programs(problem, tile), MAX_SPLIT)
    splits = {filling, filling // 2, filling // 4} - {0}
    return sorted({1, *(ceil_div(most, ceil_div(most, split)) for split in splits)})
