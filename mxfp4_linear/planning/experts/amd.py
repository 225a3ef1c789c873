"""Experts on AMD GPUs: the dense GEMMs' tiles and their cost model, which no measurement backs."""

from functools import partial

from mxfp4_linear.planning.amd import cost, decode, gemms, generic
from mxfp4_linear.planning.amd.chips import DECODE, MI300X, MI355X, PREFILL, Chip
from mxfp4_linear.planning.experts import load
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS, Projection, slots_in_tile
from mxfp4_linear.planning.problem import Plan, ceil_div, power_of_two

_MOST_GATHERED_ROWS = 128  # more leave no registers for their addresses
_E4M3_ROWS = 16  # that one wave can gather
_MOST_UNSORTED_ROWS = 8


class AmdPlanner:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.paths = {PAIRS: 0.0, GROUPED: 2 * (cost.LAUNCH + cost.TRIP)}

    def tiles(self, projection: Projection, path: str) -> list[Plan]:
        is_wanted = partial(self._is_wanted, projection, path)
        return gemms.usable_tiles(projection.dense, self.chip, is_wanted)

    def cost(self, projection: Projection, path: str, tile: Plan) -> float:
        dense, chip = projection.dense, self.chip
        program = gemms.kernel_of(tile, chip).program(projection.of_one(path), tile, chip)
        tiles_n, turns = ceil_div(dense.n, tile.block_n), 1
        if path == GROUPED:
            read = sum(load.tiles_by_height(projection, (tile.block_m,)).values())
            programs = read * tiles_n
        elif projection.is_first:
            read = load.pairs_here(projection)
            programs = read * tiles_n
        else:
            read, programs = load.pairs_here(projection), projection.tokens * tiles_n
            if gemms.is_generic(tile, chip):
                slots = slots_in_tile(projection, tile)
                programs *= slots
            else:
                slots = slots_in_program(projection, tile)
                program = decode.program(projection.of_one(path), tile, chip, tile.warps // slots)
            turns = ceil_div(projection.routing.top_k, slots)
        program = program._replace(trips=program.trips + 1)  # to learn its expert
        working = turns * cost.working_time(dense, tile, chip, program, max(round(programs), 1))
        reached = load.experts_reached(projection)
        passes = reached + cost.REREAD_SHARE * max(read - reached, 0)
        fetching = cost.memory_time(passes * cost.weight_bytes(dense), chip)
        return (
            cost.staging_time(dense, tile, chip) + cost.LAUNCH + cost.overlapped(fetching, working)
        )

    def _is_wanted(self, projection: Projection, path: str, tile: Plan) -> bool:
        if projection.withholds(path, tile) or (path == PAIRS and not projection.suits_pairs):
            return False
        if path == GROUPED:
            # E4M3 is as wide as bf16 in a step, and has scales to gather too.
            is_e4m3 = self.chip.multiplies(projection.dense, tile) == "mxfp8"
            is_crowded = is_e4m3 and tile.path == PREFILL and tile.block_m > _E4M3_ROWS * tile.warps
            return tile.block_m <= _MOST_GATHERED_ROWS and not is_crowded
        if gemms.is_generic(tile, self.chip):
            return generic.streams(tile) and tile.block_m == 16
        return tile.path == DECODE and tile.block_m <= _MOST_UNSORTED_ROWS


def slots_in_program(projection: Projection, tile: Plan) -> int:
    """How many of a token's slots share the waves of `kernels.amd.experts.token_kernel`."""
    return min(power_of_two(projection.routing.top_k), tile.warps)


MI355X_PLANNER, MI300X_PLANNER = AmdPlanner(MI355X), AmdPlanner(MI300X)
