"""The tiles that experts can take on Hopper."""

from mxfp4_linear.planning.experts import hopper_model
from mxfp4_linear.planning.experts.hopper_tiles import resident, slots
from mxfp4_linear.planning.experts_problem import GROUPED, PAIRS, Projection
from mxfp4_linear.planning.hopper import suits_fp8
from mxfp4_linear.planning.hopper.tiles import DECODE, FP8, PIPELINE
from mxfp4_linear.planning.problem import Plan
from mxfp4_linear.planning.staging import bf16_terms

# Compilers have got such kernels wrong for some tiles, so only these may run, from a user's table
# too: the GPU tests check every one. Each is (block_n, block_k, warps).
_UNSORTED = (16, 128, 4), (16, 128, 8), (16, 256, 4), (16, 256, 8)
_UNSORTED_SECOND = (32, 128, 4), (32, 128, 8), (64, 64, 8), (16, 128, 16), (32, 64, 16)
_SORTED = {
    16: ((64, 128, 4), (64, 256, 4), (128, 128, 8), (256, 128, 16)),
    32: ((64, 256, 4), (128, 128, 8), (256, 128, 16)),
    64: ((128, 128, 8), (192, 128, 12), (256, 128, 16)),
    128: ((128, 128, 8), (192, 128, 12), (256, 64, 8)),
}
_STAGES = 4


def _unsorted(*shapes: tuple[int, int, int]) -> tuple[Plan, ...]:
    """One row is real, so a tile has only as many as a warp's copy of x spans."""
    return tuple(Plan(DECODE, 256 // k, n, k, warps=warps, stages=2) for n, k, warps in shapes)


PAIR_TILES, TOKEN_TILES = _unsorted(*_UNSORTED), _unsorted(*_UNSORTED, *_UNSORTED_SECOND)
GROUPED_TILES = tuple(
    Plan(PIPELINE, block_m, n, k, warps=warps, stages=_STAGES)
    for block_m, shapes in _SORTED.items()
    for n, k, warps in shapes
)
FP8_TILES = (Plan(FP8, 128, 128, 128, warps=8, stages=_STAGES),)


class HopperPlanner:
    def __init__(self) -> None:
        self.paths = {PAIRS: 0.0, GROUPED: 0.0}  # the fit puts the sort and the sum in the GEMMs

    def tiles(self, projection: Projection, path: str) -> list[Plan]:
        dense = projection.dense
        if path == PAIRS:
            known = PAIR_TILES if projection.is_first else TOKEN_TILES
            plans = [t for t in known if projection.suits_pairs and t.warps >= slots(projection)]
        else:
            # Every tile sums K in one order, except that bf16 terms take turns step by step.
            is_free = not dense.batch_invariant or bf16_terms(dense) == 1
            plans = [tile for tile in GROUPED_TILES if is_free or tile.block_k == 128]
            # Small programs in both kernels were timed up to 37% slower than in the first alone.
            plans = [tile for tile in plans if projection.is_first or tile.warps > 4]
            plans += FP8_TILES if suits_fp8(dense) else ()
        return [p for p in plans if p.path not in dense.unavailable and resident(projection, p)]

    def cost(self, projection: Projection, path: str, tile: Plan) -> float:
        rates = hopper_model.RATES[hopper_model.kernel_of(projection, tile)]
        return hopper_model.modelled(hopper_model.work_of(projection, tile), rates)


PLANNER = HopperPlanner()
