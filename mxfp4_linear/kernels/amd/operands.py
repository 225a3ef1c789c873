"""Where gfx950's two main loops find their operands, and how they load weights.

x is (values, scales). It comes in one of three forms, whose rows have `FORM.row_bytes`:

- Its activations are "bf16": bf16 [terms, M, width], whose terms add up to x (see kernels.staging).
- There are scales: quantized beforehand (see `quantize`).
- Otherwise bf16 as the user gave it, to be quantized in registers.

A load that is masked out moves nothing and gives zeros, which add nothing to a sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from mxfp4_linear.kernels.amd.layout import padded_k, padded_n, scale_offsets
from mxfp4_linear.kernels.amd.registers import by_lane, bytes_of, index
from mxfp4_linear.kernels.routing import pairs_of


class Form(NamedTuple):
    """Of x."""

    activations: str
    row_bytes: int
    terms: int


class Tile(NamedTuple):
    """What one program multiplies in a step, and how many steps' loads it keeps in flight."""

    m: int
    n: int
    k: int
    stages: int


@gluon.jit
def as_words(pointer):
    return pointer.to(gl.pointer_type(gl.int32), bitcast=True)


@gluon.jit
def rows_at(rows, places):
    """The rows of x at `places` of a tile. Places past its end repeat a row that exists.

    `rows` is (None, the first, the last); or for sorted pairs, (a record of `kernels.routing`, its
    number of pairs, how many pairs share a row).
    """
    if rows[0] is None:
        return gl.minimum(rows[1] + places, rows[2])
    else:
        return gl.maximum(pairs_of(rows[0], places, rows[1]), 0) // rows[2]


@gluon.jit
def scale_words(rows, lanes, K: gl.constexpr):
    """Which word holds these lanes' scales for the first two chunks of `rows`, and at what bit."""
    offsets = scale_offsets(rows, lanes % 64 // 16, K)
    return offsets >> 2, (offsets & 1) * 8


@gluon.jit
def piece_offsets(pieces, groups, IS_BF16: gl.constexpr):
    """In words along a row, for a lane of one of a wave's four groups of 16."""
    if IS_BF16:
        return pieces // 4 * 64 + groups * 16 + pieces % 4 * 4
    else:
        return pieces * 16 + groups * 4


@gluon.jit
def locate_weights(matrix, first_strip, N: gl.constexpr, K: gl.constexpr):
    """A wave's codes and scales as words, and how many strips the weight has from there on."""
    codes = as_words(matrix[0]) + first_strip * (2 * padded_k(K))
    scales = as_words(matrix[1]) + (first_strip >> 1) * (padded_k(K) // 4)
    return codes, scales, padded_n(N) // 16 - first_strip


@gluon.jit
def load_codes(
    weights,
    chunk,
    end,
    K: gl.constexpr,
    STRIPS: gl.constexpr,
    CHUNKS: gl.constexpr,
    PARTIAL: gl.constexpr,
    CACHE: gl.constexpr,
):
    """From `chunk` on, and zero from `end` on if that is given. A PARTIAL tile may lack strips.

    Codes lie in memory as the lanes hold them, so each load of a wave takes 1 KiB in one run.
    """
    CODES: gl.constexpr = by_lane(gl.num_warps(), 4, 4)
    strips, chunks = index(STRIPS, 1, CODES), index(CHUNKS, 2, CODES)
    offsets = index(64 * gl.num_warps(), 0, CODES) % 64 * 4 + index(4, 3, CODES) + chunks * 256
    offsets += strips * (2 * padded_k(K))
    inside = chunks >= 0 if end is None else chunks < end - chunk
    if PARTIAL:
        inside &= strips < weights[2]
    return cdna4.buffer_load(weights[0] + chunk * 256, offsets, inside, cache=CACHE)


@gluon.jit
def load_scale_words(
    weights,
    chunk,
    end,
    K: gl.constexpr,
    STRIPS: gl.constexpr,
    CHUNKS: gl.constexpr,
    CACHE: gl.constexpr,
):
    """Those of `load_codes`. A word serves two strips and two chunks. No tile lacks any."""
    SCALES: gl.constexpr = by_lane(gl.num_warps(), 3)
    pairs = index((CHUNKS + 1) // 2, 2, SCALES)
    offsets = index(64 * gl.num_warps(), 0, SCALES) % 64 + pairs * 64
    offsets += index((STRIPS + 1) // 2, 1, SCALES) * (padded_k(K) // 4)
    inside = None if end is None else 2 * pairs < end - chunk
    return cdna4.buffer_load(weights[1] + (chunk >> 1) * 64, offsets, inside, cache=CACHE)


@gluon.jit
def unpack_scales(words, first_strip, chunk, STRIPS: gl.constexpr, CHUNKS: gl.constexpr):
    """A byte for each strip and chunk that `load_scale_words` was asked for."""
    LANES: gl.constexpr = words.shape[0]
    if STRIPS == 1:
        words >>= (first_strip & 1) * 8
        return gl.join(words, words >> 16).to(gl.uint8).reshape(LANES, 1, CHUNKS)
    elif CHUNKS == 1:
        words >>= (chunk & 1) * 16
        return gl.join(words, words >> 8).to(gl.uint8).reshape(LANES, STRIPS, 1)
    else:
        return bytes_of(words).permute(0, 1, 4, 2, 3).reshape(LANES, STRIPS, CHUNKS)
