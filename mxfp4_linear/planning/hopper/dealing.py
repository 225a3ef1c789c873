"""How the pipeline kernel's work is dealt to its programs. `kernels.hopper.dealing` follows it."""

from typing import NamedTuple

from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.problem import Plan, Problem, ceil_div

# Handing sums over takes as long as this many columns of K, whatever the tile: where every share is
# one part of one tile, where shares cross tiles, and for each more program that a tile has.
_IN_PARTS, _ACROSS_TILES, _EACH_MORE = 650, 1100, 200
_MOST_SHARERS = 8
# Programs whose shares cross tiles are at different columns, so L2 must hold all of x.
_MOST_CACHED_BYTES = 24 << 20


class Deal(NamedTuple):
    programs: int
    columns: float  # of K, that the busiest program goes through
    tiles: int = 0  # whose steps are cut into even shares
    dealers: int = 1  # the programs that get such a share

    @property
    def sharers(self) -> int:
        """Of one tile, about."""
        return max(ceil_div(self.dealers, self.tiles), 2) if self.tiles else 1

    @property
    def crosses_tiles(self) -> bool:
        return bool(self.tiles and self.dealers % self.tiles)


def applies(problem: Problem, plan: Plan) -> bool:
    """Programs that share a multiprocessor even out their work by themselves."""
    is_free = plan.split_k == 1 and tiles.parts(plan) == 1 and not problem.batch_invariant
    return (
        plan.path in (tiles.PIPELINE, tiles.FP8) and is_free and tiles.resident(problem, plan) == 1
    )


def deal(problem: Problem, plan: Plan, processors: int = tiles.MULTIPROCESSORS) -> Deal:
    """Whole tiles in turn, unless it is faster to share those of the last round."""
    count, room = tiles.programs(problem, plan), processors * tiles.resident(problem, plan)
    steps, (rounds, rest) = tiles.steps(problem, plan), divmod(count, room)
    depth = steps * tiles.step_width(plan)
    options = [Deal(min(count, room), ceil_div(count, room) * depth)]
    if rest and applies(problem, plan):
        for parts in range(2, min(room // rest, steps, _MOST_SHARERS) + 1):
            columns = rounds * depth + ceil_div(steps, parts) * plan.block_k
            options.append(Deal(room if rounds else rest * parts, columns, rest, rest * parts))
        # With a whole round more, no tile has over two sharers.
        shared = rest + room if rounds else rest
        x_bytes = problem.m * problem.k * tiles.x_bytes(problem, plan)
        if shared * min(steps, _MOST_SHARERS) >= room and x_bytes <= _MOST_CACHED_BYTES:
            options.append(Deal(room, count * depth / room, shared, room))
    return min(options, key=_columns_with_handing_over)


def _columns_with_handing_over(option: Deal) -> float:
    if not option.tiles:
        return option.columns
    first = _ACROSS_TILES if option.crosses_tiles else _IN_PARTS
    return option.columns + first + _EACH_MORE * (option.sharers - 2)
