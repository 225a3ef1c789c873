"""Reading weights in `weight_tools.layouts.hopper`, whose tiles are numbered row by row.

A thread decodes exactly the values that it multiplies. That is cheap only while Triton keeps them
in registers: after an edit, look for SHFL, PRMT or STS in the SASS of a GEMM's loop.
"""

import triton
import triton.language as tl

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


@triton.jit
def strips_of(tile_n, offsets, N: tl.constexpr, BN: tl.constexpr):
    """Strips of 16 rows within a program's BN. Those past N repeat the last one."""
    strips = tile_n * (BN // 16) + offsets
    return strips if N % BN == 0 else tl.minimum(strips, (N - 1) // 16)


@triton.jit
def load_tiles(codes_ptr, scales_ptr, tiles, inside):
    """Decode an [R, C] grid of tiles to bf16 [16 R, 64 C], zero where `inside` is given and false.

    The reshapes, joins and the permute only name what each thread already holds.
    """
    R: tl.constexpr = tiles.shape[0]
    C: tl.constexpr = tiles.shape[1]
    code_ptrs = codes_ptr + tiles[:, :, None] * 128 + tl.arange(0, 128)
    scale_ptrs = scales_ptr + tiles[:, :, None] * 8 + tl.arange(0, 8)
    if inside is None:
        codes, scales = tl.load(code_ptrs), tl.load(scale_ptrs)
    else:
        codes = tl.load(code_ptrs, inside[:, :, None], 0)
        scales = tl.load(scale_ptrs, inside[:, :, None], 0)
    scales = scales.to(tl.uint32, bitcast=True)
    scales = tl.join(scales, scales >> 8 | scales << 24) & 0x7F807F80
    # Axes: tile row, tile column, group, thread, scale block, fragment in the block.
    codes = codes.reshape(R, C, 8, 4, 2, 2)
    scales = scales.reshape(R, C, 8, 1, 2, 1)
    a0, a1, b0, b1, c0, c1, d0, d1 = tl.inline_asm_elementwise(
        _DECODE, "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [codes, scales],
        dtype=(tl.bfloat16,) * 8, is_pure=True, pack=1,
    )  # fmt: skip
    # Three more axes: half of the register, row half, column half.
    left = tl.join(tl.join(a0, a1), tl.join(b0, b1))
    right = tl.join(tl.join(c0, c1), tl.join(d0, d1))
    return tl.join(left, right).permute(0, 7, 2, 1, 4, 5, 8, 3, 6).reshape(R * 16, C * 64)


@triton.jit
def output_factor(scales_ptr, N: tl.constexpr, K: tl.constexpr):
    """The power of two that the layout took out of the scales."""
    excess = tl.load(scales_ptr + (N + 15) // 16 * ((K + 63) // 64) * 8)
    return ((excess + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def prefetch_strips(
    codes_ptr, scales_ptr, tile_n, first_step, steps,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Ask L2 for `steps` tiles of each of a program's strips, from `first_step` of K on.

    L2 is coherent, so this is safe even while an earlier kernel is still running.
    """
    STEPS: tl.constexpr = (K + 63) // 64
    WARPS: tl.constexpr = tl.extra.cuda.num_warps()
    # One element for each thread. A warp issues its lanes' requests in turn, so spread them.
    threads = tl.arange(0, 32 * WARPS)
    requests = threads % 32 * WARPS + threads // 32
    strips, is_codes = tile_n * (BN // 16) + requests // 2, requests % 2 == 0
    words = tl.where(is_codes, 128, 8)
    wanted = (requests < BN // 8) & (strips * 16 < N)
    sizes = tl.where(wanted, tl.minimum(steps, STEPS - first_step) * words * 4, 0)
    starts = tl.where(is_codes, codes_ptr, scales_ptr) + (strips * STEPS + first_step) * words
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [starts, sizes], tl.int32, is_pure=False, pack=1)


@triton.jit
def read_hopper_tile(
    codes_ptr, scales_ptr, tile_n, tile_k,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """fp32 [BN, BK], for the dequantizing kernel."""
    STEPS: tl.constexpr = (K + 63) // 64
    steps = tl.minimum(tile_k * (BK // 64) + tl.arange(0, BK // 64), STEPS - 1)
    tiles = strips_of(tile_n, tl.arange(0, BN // 16), N, BN)[:, None] * STEPS + steps
    values = load_tiles(codes_ptr, scales_ptr, tiles, None)
    return values.to(tl.float32) * output_factor(scales_ptr, N, K)
