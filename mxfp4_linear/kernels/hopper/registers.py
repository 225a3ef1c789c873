"""Which thread holds which word and which sum, so that decoding moves nothing between threads.

Tensors have a row for each strip of 16 weight rows; warps take rows in turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.weights import block_scales, decode_tiles

FLAT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.constexpr_function
def _doublings(first, size):
    return [first << bit for bit in range((size // first).bit_length() - 1)]


@gluon.constexpr_function
def code_layout(warps):
    """16 bytes of a tile for each lane."""
    return gl.BlockedLayout([1, 4], [1, 32], [warps, 1], [1, 0])


@gluon.constexpr_function
def scale_layout(rows, words, warps):
    """The four lanes of a group share a word."""
    registers = [[0, word] for word in _doublings(8, words)]
    registers += [[row, 0] for row in _doublings(warps, rows)]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    by_warp = [[row, 0] for row in _doublings(1, warps)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [rows, words])


@gluon.jit
def decode_words(codes, scales, WARPS: gl.constexpr):
    """codes [R, 128 C] and scales [R, 8 C], in those layouts -> bf16 [16 R, 64 C]."""
    R: gl.constexpr = scales.shape[0]
    C: gl.constexpr = scales.shape[1] // 8
    WORDS: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 2, 2], [1, 1, 8, 4, 1, 1], [WARPS, 1, 1, 1, 1, 1], [5, 4, 3, 2, 1, 0]
    )
    codes = gl.convert_layout(codes.reshape(R, C, 8, 4, 2, 2), WORDS, assert_trivial=True)
    scales = block_scales(scales.reshape(R, C, 8))
    scales = gl.convert_layout(scales, gl.SliceLayout(3, gl.SliceLayout(5, WORDS)), True)
    return decode_tiles(codes, gl.expand_dims(gl.expand_dims(scales, 3), 5))


@gluon.constexpr_function
def _strip_scale_layout(tiles):
    """`scale_layout` for one row of words, of which each of four warps takes a quarter."""
    registers = [[0, word] for word in _doublings(8, 2 * tiles)]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    by_warp = [[0, 2 * tiles], [0, 4 * tiles]]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [1, 8 * tiles])


@gluon.jit
def decode_strip(codes_buffer, scales_buffer, PRODUCT: gl.constexpr):
    """A strip's tiles in shared memory -> mma.sync's operand [4 warps, 16, their columns]."""
    C: gl.constexpr = codes_buffer.shape[1] // 4
    codes = codes_buffer.load(gl.BlockedLayout([1, C, 4], [1, 1, 32], [1, 4, 1], [2, 1, 0]))
    codes = gl.convert_layout(codes.reshape(4, 128 * C), code_layout(4), assert_trivial=True)
    scales = scales_buffer.load(_strip_scale_layout(4 * C)).reshape(4, 8 * C)
    scales = gl.convert_layout(scales, scale_layout(4, 8 * C, 4), assert_trivial=True)
    w = decode_words(codes, scales, 4).reshape(4, 16, 64 * C)
    return gl.convert_layout(w, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.constexpr_function
def _x_layout(tiles, tokens):
    registers = [[0, 0, column] for column in (1, 8, 16, 32)]
    registers += [[tile, 0, 0] for tile in _doublings(1, tiles // 4)]
    registers += [[0, token, 0] for token in _doublings(8, tokens)]
    lanes = [[0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    by_warp = [[tiles // 4, 0, 0], [tiles // 2, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [tiles, tokens, 64])


@gluon.jit
def load_x_fragments(buffer, PRODUCT: gl.constexpr):
    """x [tiles, tokens, 64] in shared memory -> the operand that goes with `decode_strip`'s."""
    TILES: gl.constexpr = buffer.shape[0]
    BM: gl.constexpr = buffer.shape[1]
    x = buffer.load(_x_layout(TILES, BM)).permute(0, 2, 1).reshape(4, 16 * TILES, BM)
    return gl.convert_layout(x, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)


@gluon.constexpr_function
def mma_layout(warps):
    """Of sums [warps, rows, tokens], as mma.sync leaves them."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def by_warp(LAYOUT: gl.constexpr):
    """The warps' numbers, as [warps, 1, 1]."""
    return gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]


@gluon.jit
def sum_over_warps(acc):
    """[warps, rows, tokens] -> [rows, tokens]. Triton's own sum across warps has bank conflicts."""
    WARPS: gl.constexpr = acc.shape[0]
    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [0, 1, 2])
    return gl.sum(gl.convert_layout(acc, GATHERED), 0)


@gluon.jit
def flat(acc):
    """Sums in the order of their registers, so that each thread moves 16 bytes at a time."""
    # Axes: 64 rows, warp, row half, group, 8 tokens, thread, token.
    acc = acc.reshape(acc.shape[0] // 64, 4, 2, 8, acc.shape[1] // 8, 4, 2)
    acc = acc.permute(0, 4, 1, 3, 5, 2, 6).reshape(acc.numel)
    return gl.convert_layout(acc, FLAT, assert_trivial=True)


@gluon.jit
def plus_flat(acc, other):
    other = other.reshape(acc.shape[0] // 64, acc.shape[1] // 8, 4, 8, 4, 2, 2)
    other = other.permute(0, 2, 5, 3, 1, 4, 6).reshape(acc.shape)
    return acc + gl.convert_layout(other, acc.type.layout, assert_trivial=True)
