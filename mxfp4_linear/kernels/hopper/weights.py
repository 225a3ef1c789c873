"""Reading weights in `weight_tools.layouts.hopper`, whose tiles are numbered row by row.

A thread decodes exactly the values that it multiplies: eight weights in nine integer operations
and four multiplications.
"""

import triton
import triton.language as tl

# Work goes through all of N for this many tokens at a time. The programs that run at once then
# share the fewest bytes of x and weights, and L2 keeps them.
_BAND_TOKENS = tl.constexpr(1024)

# $8: a word of codes. $9: two bf16 scales, for the fragment's top and bottom row.
_DECODE = tl.constexpr("""{
    .reg .b32 a, b, c, d, m, top, bottom;
    .reg .b16 lo, hi;
    mov.b32 {lo, hi}, $9;
    mov.b32 top, {lo, lo};
    mov.b32 bottom, {hi, hi};
    shl.b32 a, $8, 6;
    shl.b32 b, $8, 2;
    shf.r.wrap.b32 c, $8, $8, 4;
    shr.b32 m, $8, 8;
    and.b32 a, a, 0x81C081C0;
    and.b32 b, b, 0x81C081C0;
    and.b32 c, c, 0x81C081C0;
    and.b32 d, $8, 0x81808180;
    and.b32 m, m, 0x00400040;
    or.b32 d, d, m;
    mul.bf16x2 a, a, top;
    mul.bf16x2 b, b, bottom;
    mul.bf16x2 c, c, top;
    mul.bf16x2 d, d, bottom;
    mov.b32 {$0, $1}, a;
    mov.b32 {$2, $3}, b;
    mov.b32 {$4, $5}, c;
    mov.b32 {$6, $7}, d;
}""")

_PREFETCH = tl.constexpr("""{
    .reg .pred wanted;
    setp.gt.s32 wanted, $2, 0;
    @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
    mov.b32 $0, 0;
}""")


@triton.constexpr_function
def scale_rows(n, k):
    """With the trailer."""
    strips, k_tiles = (n + 15) // 16, (k + 63) // 64
    return strips + (strips + k_tiles) // k_tiles


@triton.jit
def strips_of(tile_n, offsets, N: tl.constexpr, BN: tl.constexpr):
    """Strips of 16 rows within a program's BN. Those past N repeat the last one."""
    strips = tile_n * (BN // 16) + offsets
    return strips if N % BN == 0 else tl.minimum(strips, (N - 1) // 16)


@triton.jit
def block_scales(words):
    """Scale words -> a new last axis with each block's two bf16 scales, top row and bottom."""
    words = words.to(tl.uint32, bitcast=True)
    return tl.join(words, words >> 8 | words << 24) & 0x7F807F80


@triton.jit
def decode_tiles(codes, scales):
    """bf16 [16 R, 64 C] from words [R, C, group, thread, block, fragment] and their scales.

    The joins, the permute and the reshape only name what each thread already holds.
    """
    a0, a1, b0, b1, c0, c1, d0, d1 = tl.inline_asm_elementwise(
        _DECODE,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r",
        [codes, scales],
        dtype=(tl.bfloat16,) * 8,
        is_pure=True,
        pack=1,
    )
    # Three more axes: half of the register, row half, column half.
    left = tl.join(tl.join(a0, a1), tl.join(b0, b1))
    right = tl.join(tl.join(c0, c1), tl.join(d0, d1))
    values = tl.join(left, right).permute(0, 7, 2, 1, 4, 5, 8, 3, 6)
    return values.reshape(codes.shape[0] * 16, codes.shape[1] * 64)


@triton.jit
def trailer_of(scales_ptr, N: tl.constexpr, K: tl.constexpr):
    """What follows a matrix's scales."""
    return scales_ptr + (N + 15) // 16 * ((K + 63) // 64) * 8


@triton.jit
def output_factor(scales_ptr, N: tl.constexpr, K: tl.constexpr):
    """The power of two that the layout took out of the scales."""
    excess = tl.load(trailer_of(scales_ptr, N, K))
    return ((excess + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def matrix_of(codes_ptr, scales_ptr, index, N: tl.constexpr, K: tl.constexpr):
    """The codes and scales of one matrix of a stack, which can be over 2 GiB."""
    STRIPS: tl.constexpr = (N + 15) // 16
    tiles = index.to(tl.int64) * ((K + 63) // 64)
    return codes_ptr + tiles * (STRIPS * 128), scales_ptr + tiles * (scale_rows(N, K) * 8)


@triton.jit
def _divided(tile, height):
    """(remainder, quotient), exact below 2^20 tiles. It takes a fifth of an integer division."""
    inverse = tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [height.to(tl.float32)], tl.float32, True, 1
    )
    quotient = ((tile.to(tl.float32) + 0.5) * inverse).to(tl.int32)
    return tile - quotient * height, quotient


@triton.jit
def in_bands(tile, height, BAND: tl.constexpr, TILES_N: tl.constexpr):
    """(tile of M, tile of N), where BAND of the `height` tiles of M go through N together."""
    tile, top = tile % (BAND * TILES_N), tile // (BAND * TILES_N) * BAND
    down, across = _divided(tile, tl.minimum(height - top, BAND))
    return top + down, across


@triton.jit
def locate(work, M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SPLIT: tl.constexpr):
    """The (tile of M, tile of N, part of K) of a numbered piece of work."""
    tile, height = work // SPLIT, tl.cdiv(M, BM)
    if BM >= 128:  # shorter tiles serve few tokens, where each instruction before a load counts
        tile_m, tile_n = in_bands(tile, height, _BAND_TOKENS // BM, (N + BN - 1) // BN)
    else:
        tile_m, tile_n = _divided(tile, height)
    return tile_m, tile_n, work % SPLIT


@triton.jit
def prefetch_strips(codes_ptr, scales_ptr, threads, first, end, first_tile, count, K: tl.constexpr):
    """Ask L2 for `count` tiles of the strips from `first` up to `end`.

    L2 is coherent, so this is safe while an earlier kernel still runs. `threads` numbers them.
    """
    K_TILES: tl.constexpr = (K + 63) // 64
    # A warp issues its lanes' requests one after another, so spread them over the warps.
    requests = threads % 32 * (threads.shape[0] // 32) + threads // 32
    strips, is_codes = first + requests // 2, requests % 2 == 0
    words = 8 + 120 * is_codes.to(tl.int32)
    sizes = tl.minimum(count, K_TILES - first_tile) * words * 4 * (strips < end).to(tl.int32)
    offsets = (strips * K_TILES + first_tile) * words
    starts = tl.where(is_codes, codes_ptr + offsets, scales_ptr + offsets)
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [starts, sizes], tl.int32, False, 1)


@triton.jit
def read_hopper_tile(
    codes_ptr,
    scales_ptr,
    tile_n,
    tile_k,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """fp32 [BN, BK], for the dequantizing kernel."""
    R: tl.constexpr = BN // 16
    C: tl.constexpr = BK // 64
    K_TILES: tl.constexpr = (K + 63) // 64
    k_tiles = tl.minimum(tile_k * C + tl.arange(0, C), K_TILES - 1)
    tiles = (strips_of(tile_n, tl.arange(0, R), N, BN)[:, None] * K_TILES + k_tiles)[:, :, None]
    codes = tl.load(codes_ptr + tiles * 128 + tl.arange(0, 128)).reshape(R, C, 8, 4, 2, 2)
    scales = block_scales(tl.load(scales_ptr + tiles * 8 + tl.arange(0, 8)))
    values = decode_tiles(codes, scales.reshape(R, C, 8, 1, 2, 1))
    return values.to(tl.float32) * output_factor(scales_ptr, N, K)
