"""A packed weight back to numbers, through the tile reader of its layout."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_tile"])
def dequantize_kernel(
    codes_ptr, scales_ptr, w_ptr, first_tile,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, READ_TILE: tl.constexpr,
):  # fmt: skip
    """w = rows of the [N, K] weight from `first_tile * BN` on. A program owns a [BN, BK] tile.

    READ_TILE(codes_ptr, scales_ptr, tile_n, tile_k, N, K, BN, BK) gives that tile's values.
    """
    TILES_K: tl.constexpr = (K + BK - 1) // BK
    tile_n, tile_k = tl.program_id(0) // TILES_K, tl.program_id(0) % TILES_K
    values = READ_TILE(codes_ptr, scales_ptr, first_tile + tile_n, tile_k, N, K, BN, BK)
    rows, columns = tl.arange(0, BN)[:, None], tile_k * BK + tl.arange(0, BK)[None, :]
    inside = ((first_tile + tile_n) * BN + rows < N) & (columns < K)
    tl.store(w_ptr + tile_n.to(tl.int64) * (BN * K) + (rows * K + columns), values, inside)
