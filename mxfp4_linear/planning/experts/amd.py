"""Experts on AMD GPUs: the dense GEMM's tiles and its cost model, which no measurement backs."""

from dataclasses import replace

from mxfp4_linear.planning.amd import cost, tiles
from mxfp4_linear.planning.amd.chips import DECODE, MI300X, MI355X, Chip, padded_k, padded_n
from mxfp4_linear.planning.experts import load
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS, Projection, slots_in_tile
from mxfp4_linear.planning.problem import Plan, ceil_div


class AmdPlanner:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.paths = {PAIRS: 0.0, GROUPED: 3 * cost.LAUNCH}

    def tiles(self, projection: Projection, path: str) -> list[Plan]:
        dense = projection.dense
        known = tiles.TILES[self.chip.multiplies(dense)]
        if path == GROUPED:
            plans = [tile for tile in known if tile.block_m >= 16 and _gathers(tile)]
        elif projection.suits_pairs:
            short = [tile for tile in known if tile.path == DECODE and tile.block_m <= 16]
            short = [
                t for t in short if projection.is_first or slots_in_tile(projection, t) <= t.block_m
            ]
            plans = [replace(tile, fused=fused) for tile in short for fused in (False, True)]
        else:
            plans = []
        return [
            plan
            for plan in plans
            if plan.path not in dense.unavailable and tiles.allows(dense, plan, self.chip)
        ]

    def cost(self, projection: Projection, path: str, tile: Plan) -> float:
        dense, turns = projection.dense, 1
        tiles_n = ceil_div(dense.n, tile.block_n)
        reached = load.experts_reached(projection)
        if path == GROUPED:
            read = sum(load.tiles_by_height(projection, (tile.block_m,)).values())
            workgroups = read * tiles_n
        elif projection.is_first:
            read = load.pairs_here(projection)
            workgroups = read * tiles_n
        else:
            read, slots = load.pairs_here(projection), slots_in_tile(projection, tile)
            workgroups = projection.tokens * ceil_div(dense.n, tile.block_n // slots)
            turns = ceil_div(projection.routing.top_k, slots)
        steps = turns * padded_k(dense) // tile.block_k
        working = cost.working_time(dense, tile, self.chip, max(round(workgroups), 1), steps)
        matrix_bytes = padded_n(dense) * padded_k(dense) * tiles.WEIGHT_BYTES
        passes = reached + cost.REREAD_SHARE * max(read - reached, 0)
        gemm = cost.overlapped(cost.pass_over(passes * matrix_bytes, self.chip), working)
        return gemm + cost.staging_time(dense, tile, self.chip)


def _gathers(tile: Plan) -> bool:
    """Whether it has registers left for the addresses of gathered rows."""
    return tile.block_m * tile.block_n <= 128 * 128


MI355X_PLANNER, MI300X_PLANNER = AmdPlanner(MI355X), AmdPlanner(MI300X)
