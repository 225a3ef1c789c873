"""Experts on GPUs that have no backend of their own. Nothing here was tuned."""

from dataclasses import replace

from mxfp4_linear.planning import portable
from mxfp4_linear.planning.experts import load
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS, Projection, slots_in_tile
from mxfp4_linear.planning.problem import Plan, ceil_div


class PortablePlanner:
    def __init__(self) -> None:
        self.paths = {PAIRS: 0.0, GROUPED: 9.0}

    def tiles(self, projection: Projection, path: str) -> list[Plan]:
        dense = projection.dense
        whole = [plan for plan in portable.candidates(dense) if plan.split_k == 1]
        allowed = [plan for plan in whole if portable.allows(dense, plan)]
        return allowed if path == GROUPED else allowed[:1] * projection.suits_pairs

    def cost(self, projection: Projection, path: str, tile: Plan) -> float:
        dense, turns = projection.dense, 1
        if path == GROUPED:
            row_tiles = sum(load.tiles_by_height(projection, (tile.block_m,)).values())
        elif projection.is_first:
            row_tiles = load.pairs_here(projection)
        else:
            slots = slots_in_tile(projection, tile)
            row_tiles, turns = projection.tokens * slots, ceil_div(projection.routing.top_k, slots)
        return turns * portable.cost(replace(dense, m=round(row_tiles * tile.block_m) or 1), tile)


PLANNER = PortablePlanner()
