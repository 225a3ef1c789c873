"""The order in which programs take the tiles of a large GEMM."""

import triton
import triton.language as tl

DIES = tl.constexpr(8)
GROUP_M = tl.constexpr(4)


@triton.jit
def cached_order(M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Programs are dealt to the dies in turn, and each die has an L2 cache of its own.

    So a die gets a run of consecutive tiles, which go down GROUP_M rows of tiles before moving on.
    """
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    tiles_m = tl.cdiv(M, BM)
    tiles = tiles_m * TILES_N
    program = tl.program_id(1) * TILES_N + tl.program_id(0)
    die = program % DIES
    tile = die * (tiles // DIES) + tl.minimum(die, tiles % DIES) + program // DIES
    first_m, in_group = tile // (GROUP_M * TILES_N) * GROUP_M, tile % (GROUP_M * TILES_N)
    height = tl.minimum(tiles_m - first_m, GROUP_M)
    return first_m + in_group % height, in_group // height
