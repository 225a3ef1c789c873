"""Decoding weights to E4M3, for the FP8 tensor cores.

Those take one scale for a whole row, its largest. A block's drop is how many exponents its own
scale lies below that. Each code is looked up by `prmt` in a table of the eight magnitudes, which at
drop 0 are 64 times the E2M1 values. Of every 16 columns the result holds 8, 0, 9, 1, ... 15, 7,
and `staging.store_e4m3` writes x in that order too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.registers import scale_layout
from mxfp4_linear.kernels.hopper.weights import trailer_of
from weight_tools.layouts import hopper

_WIDE_ROW = gl.constexpr(hopper.WIDE_ROW)
_TABLE_EXPONENT = gl.constexpr(hopper.CARRIED_EXPONENT + 6)

# $4, $5: a block's two words of codes. $6: the top row's drop in byte 0, the bottom row's in
# byte 2. $0 to $3: the top row, the bottom row, and the same 16 columns on.
# In turn: the two tables; each row's magnitudes as nibbles; the signs on top of bytes; the look-up.
# lop3 0xEA is (a & b) | c, and 0xE4 takes a where c is set, else b.
DECODE = gl.constexpr("""{
    .reg .b32 t, b, u, t0, t1, b0, b1, s0, s1, s2, s3, even, odd, even4, odd2, odd6;
    and.b32 t, $6, 0xFF;
    prmt.b32 b, $6, 0, 0x4442;
    mad.lo.u32 t0, t, 0xF7F7F800, 0x6C686000;
    mad.lo.u32 t1, t, 0xF7F7F7F8, 0x7C787470;
    mad.lo.u32 b0, b, 0xF7F7F800, 0x6C686000;
    mad.lo.u32 b1, b, 0xF7F7F7F8, 0x7C787470;

    prmt.b32 even, $4, $5, 0x6420;
    prmt.b32 odd, $4, $5, 0x7531;
    shl.b32 even4, even, 4;
    shl.b32 odd2, odd, 2;
    shl.b32 odd6, odd, 6;
    shr.b32 u, odd, 2;
    and.b32 t, even4, 0x70707070;
    lop3.b32 t, u, 0x07070707, t, 0xEA;
    lop3.b32 u, even, odd, 0x80808080, 0xE4;
    shr.b32 u, u, 6;
    and.b32 b, even, 0x70707070;
    lop3.b32 b, u, 0x03030303, b, 0xEA;
    lop3.b32 b, odd2, 0x04040404, b, 0xEA;

    prmt.b32 s0, even4, odd6, 0x5041;
    prmt.b32 s1, odd, odd2, 0x5140;
    prmt.b32 s2, even4, odd6, 0x7263;
    prmt.b32 s3, odd, odd2, 0x7362;

    prmt.b32 u, t0, t1, t;
    lop3.b32 $0, s0, 0x80808080, u, 0xEA;
    prmt.b32 u, b0, b1, b;
    lop3.b32 $1, s1, 0x80808080, u, 0xEA;
    shr.b32 t, t, 16;
    shr.b32 b, b, 16;
    prmt.b32 u, t0, t1, t;
    lop3.b32 $2, s2, 0x80808080, u, 0xEA;
    prmt.b32 u, b0, b1, b;
    lop3.b32 $3, s3, 0x80808080, u, 0xEA;
}""")


@gluon.jit
def _top_words(scales_ptr, strips, groups, N: gl.constexpr, K: gl.constexpr):
    strips = gl.minimum(strips, (N - 1) // 16)
    return gl.load(trailer_of(scales_ptr, N, K) + 8 + strips * 8 + groups).to(gl.uint32)


@gluon.jit
def load_tops(scales_ptr, first_strip, STRIPS: gl.constexpr, N: gl.constexpr, K: gl.constexpr):
    """The largest scales of a warpgroup's rows, placed as a step's words of scales are."""
    LAYOUT: gl.constexpr = scale_layout(STRIPS, 16, 4)
    strips = first_strip + gl.arange(0, STRIPS, gl.SliceLayout(1, LAYOUT))[:, None]
    groups = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] % 8
    return _top_words(scales_ptr, strips, groups, N, K)


@gluon.jit
def row_scales(scales_ptr, rows, N: gl.constexpr, K: gl.constexpr):
    """What `decode_step` leaves out of these rows."""
    words = _top_words(scales_ptr, rows // 16, rows % 8, N, K)
    tops = (words >> (rows & 8) * 2 & 0xFF).to(gl.int32)
    # A captured graph may meet new weights that its plan cannot take. NaN shows that.
    bits = gl.where(tops == _WIDE_ROW, 0x7FC00000, gl.maximum(tops - _TABLE_EXPONENT, 0) << 23)
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def with_row_scales(acc, scales_ptr, first_row, N: gl.constexpr, K: gl.constexpr):
    """Sums [rows, tokens] times those."""
    rows = first_row + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    return acc * row_scales(scales_ptr, rows, N, K)[:, None]


@gluon.jit
def decode_step(codes, scales, tops):
    """The words of two tiles in each strip, as int32 [rows, 32] with four E4M3 in each."""
    R: gl.constexpr = scales.shape[0]
    WORDS: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 2, 2], [1, 1, 8, 4, 1, 1], [4, 1, 1, 1, 1, 1], [5, 4, 3, 2, 1, 0]
    )
    codes = codes.reshape(R, 2, 8, 4, 2, 2)
    first, second = gl.split(gl.convert_layout(codes, WORDS, assert_trivial=True))
    scales = scales.to(gl.uint32)
    drops = (tops - (scales >> 7 | scales << 25)).reshape(R, 2, 8)
    drops = gl.convert_layout(
        gl.join(drops, drops >> 8), gl.SliceLayout(3, first.type.layout), True
    )
    a, b, c, d = gl.inline_asm_elementwise(
        DECODE,
        "=r,=r,=r,=r,r,r,r",
        [first, second, gl.expand_dims(drops, 3)],
        dtype=(gl.int32,) * 4,
        is_pure=True,
        pack=1,
    )
    # Axes: strip, tile, group, thread, block, row half, column half.
    return gl.join(gl.join(a, b), gl.join(c, d)).permute(0, 5, 2, 1, 4, 6, 3).reshape(16 * R, 32)


@gluon.jit
def as_operand(words, PRODUCT: gl.constexpr):
    """`decode_step`'s words as wgmma's register operand."""
    # Triton has no bitcast that changes a shape: name each word four times and keep one.
    named = gl.join(gl.join(words, words), gl.join(words, words)).reshape(words.shape[0], 128)
    named = gl.convert_layout(named, gl.DotOperandLayout(0, PRODUCT, 4), assert_trivial=True)
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [named], gl.float8e4nv, is_pure=True, pack=4
    )
