"""A packed weight back to numbers, through the tile reader of its layout."""

import triton
import triton.language as tl

_kernels: dict[object, object] = {}


def dequantize_kernel_for(read_tile):
    """read_tile(codes_ptr, scales_ptr, tile_n, tile_k, N, K, BN, BK) gives a tile's values.

    It is captured, not passed: Triton 3.6 fails on a function argument once a compile hook is set.
    """

    @triton.jit
    def dequantize_kernel(
        codes_ptr,
        scales_ptr,
        w_ptr,
        N: tl.constexpr,
        K: tl.constexpr,
        BN: tl.constexpr,
        BK: tl.constexpr,
    ):
        """w [N, K] = the weight. A program owns a [BN, BK] tile."""
        TILES_K: tl.constexpr = (K + BK - 1) // BK
        tile_n, tile_k = tl.program_id(0) // TILES_K, tl.program_id(0) % TILES_K
        values = read_tile(codes_ptr, scales_ptr, tile_n, tile_k, N, K, BN, BK)
        rows, columns = tl.arange(0, BN)[:, None], tile_k * BK + tl.arange(0, BK)[None, :]
        inside = (tile_n * BN + rows < N) & (columns < K)
        tl.store(w_ptr + tile_n.to(tl.int64) * (BN * K) + (rows * K + columns), values, inside)

    return _kernels.setdefault(read_tile.fn, dequantize_kernel)
