"""Which thread holds which word of the Hopper layout, so that decoding moves nothing between them.

Tensors have a row for each strip of 16 weight rows; warps take rows in turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.weights import block_scales, decode_tiles


@gluon.constexpr_function
def code_layout(warps):
    """16 bytes of a tile for each lane."""
    return gl.BlockedLayout([1, 4], [1, 32], [warps, 1], [1, 0])


@gluon.constexpr_function
def scale_layout(rows, words, warps):
    """The four lanes of a group share a word."""

    def doublings(first, size):
        return [first << bit for bit in range((size // first).bit_length() - 1)]

    registers = [[0, word] for word in doublings(8, words)]
    registers += [[row, 0] for row in doublings(warps, rows)]
    lanes = [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]]
    by_warp = [[row, 0] for row in doublings(1, warps)]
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
