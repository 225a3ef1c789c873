"""Reading `weight_tools.layouts.aiter` inside a kernel. Quantized activations share its scales."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.mx import decode_e2m1, scale_value
from mxfp4_linear.kernels.slots import rows_of_tile
from weight_tools.layouts import aiter

N_MULTIPLE = tl.constexpr(aiter.N_MULTIPLE)
K_MULTIPLE = tl.constexpr(aiter.K_MULTIPLE)


@triton.constexpr_function
def padded_n(n):
    return n + -n % N_MULTIPLE.value


@triton.constexpr_function
def padded_k(k):
    return k + -k % K_MULTIPLE.value


@triton.constexpr_function
def _cache_hint(stream):
    """What is read only once would push the activations out of the cache."""
    return ".cg" if stream else ""


@triton.jit
def scale_offsets(rows, blocks, K: tl.constexpr):
    """They lie as [row // 32, block // 8, block % 4, row % 16, block % 8 // 4, row % 32 // 16]."""
    of_row = (rows >> 5) * padded_k(K) + (rows & 15) * 4 + (rows >> 4 & 1)
    return of_row + ((blocks >> 3) * 256 + (blocks & 3) * 64 + (blocks >> 2 & 1) * 2)


@triton.jit
def load_scales(
    scales_ptr,
    tile,
    k,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BK: tl.constexpr,
    STREAM: tl.constexpr = False,
    SLOTS: tl.constexpr = 1,
):
    """uint8 [ROWS, BK / 32] from column `k` on. Rows are padded to 256, so none needs a mask."""
    if ROWS % 32 == 0 and BK % 256 == 0:
        scales_ptr, slabs = rows_of_tile(scales_ptr, tile, ROWS // 32, SLOTS)
        offsets = slabs * padded_k(K) + tl.arange(0, BK)[None, :]
        scales = tl.load(scales_ptr + k + offsets, cache_modifier=_cache_hint(STREAM))
        scales = scales.reshape(ROWS // 32, BK // 256, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    else:
        scales_ptr, rows = rows_of_tile(scales_ptr, tile, ROWS, SLOTS)
        blocks = (k >> 5) + tl.arange(0, BK // 32)
        scales = tl.load(scales_ptr + scale_offsets(rows, blocks[None, :], K))
    return scales.reshape(ROWS, BK // 32)


@triton.jit
def load_codes(
    codes_ptr,
    tile_n,
    k,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STREAM: tl.constexpr = False,
    SLOTS: tl.constexpr = 1,
):
    """uint8 [BN, BK / 2] from column `k` on. They lie as [row // 16, block, row % 16, byte]."""
    codes_ptr, slabs = rows_of_tile(codes_ptr, tile_n, BN // 16, SLOTS)
    pointers = codes_ptr + 8 * k + (slabs * (8 * padded_k(K)) + tl.arange(0, 8 * BK)[None, :])
    if padded_n(N) % (BN // SLOTS) == 0:
        codes = tl.load(pointers, cache_modifier=_cache_hint(STREAM))
    else:
        codes = tl.load(pointers, slabs < padded_n(N) // 16, cache_modifier=_cache_hint(STREAM))
    return codes.reshape(BN // 16, BK // 32, 16, 16).permute(0, 2, 1, 3).reshape(BN, BK // 2)


@triton.jit
def read_tile(
    codes_ptr,
    scales_ptr,
    tile_n,
    tile_k,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """The fp32 values [BN, BK] of a tile."""
    codes = load_codes(codes_ptr, tile_n, tile_k * BK, N, K, BN, BK).to(tl.int32)
    scales = load_scales(scales_ptr, tile_n, tile_k * BK, K, BN, BK).to(tl.int32)
    values = tl.join(decode_e2m1(codes), decode_e2m1(codes >> 4)).reshape(BN, BK // 32, 32)
    return (values * scale_value(scales)[:, :, None]).reshape(BN, BK)
