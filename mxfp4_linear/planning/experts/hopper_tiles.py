"""What a tile means for experts on Hopper, and what it takes of a multiprocessor."""

from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.problem import Plan, power_of_two

_LEAST_HEIGHT, _MOST_HEIGHTS = 16, 3
_PREFETCH_BYTES = 8 << 20


def heights(tile: Plan) -> tuple[int, ...]:
    """Of the grouped kernel's loops."""
    halved = (tile.block_m >> level for level in range(_MOST_HEIGHTS))
    return tuple(height for height in halved if height >= _LEAST_HEIGHT)


def slots(projection: Projection) -> int:
    """Among how many of a token's slots an unsorted kernel divides its warps."""
    return 1 if projection.is_first else power_of_two(projection.routing.top_k)


def loader_registers(tile: Plan) -> int:
    """A thread that gathers x holds the addresses of an eighth of the tile's rows."""
    shares_multiprocessor = tile.block_m <= 32 and tile.warps <= 8
    return 40 if shares_multiprocessor else 64 if tile.block_m <= 64 else 80


def ring_registers(projection: Projection, tile: Plan) -> tiles.RingRegisters:
    return tiles.ring_registers(projection.dense, tile, loader_registers(tile))


def resident(projection: Projection, tile: Plan) -> int:
    """Programs that fit on one multiprocessor at once."""
    return tiles.resident(projection.dense, tile, loader_registers(tile))


def prefetch(projection: Projection, tile: Plan) -> int:
    """How many tiles of each strip the grouped kernel's programs ask L2 for before they start."""
    rows = tiles.MULTIPROCESSORS * resident(projection, tile) * tile.block_n
    return 0 if projection.is_first else int(_PREFETCH_BYTES / (rows * 64 * tiles.BYTES_PER_WEIGHT))
