"""What a wave of gfx950 holds in its registers, and how its matrix cores multiply that.

A matrix instruction takes 16 rows of x and 16 rows of weights, a *strip*, over a *chunk* of 128
inputs. Lane l holds a part of row l % 16. For codes and scales, that is block l // 16 of the chunk.

Tensors here have a lane on their first axis, and hold whole int32 words, so that the compiler does
not take them apart while their loads are in flight. A *piece* is the four words of one load.

    weights   codes [waves * 64, strips, chunks, 4]    scales [waves * 64, strips, chunks]
    x         words [64, tiles of 16 rows, pieces, 4]  scales [64, tiles, chunks]

Triton takes x for the same in all waves. It need not be: each wave multiplies its own copy. So x
must never change layout through LDS, and every conversion here is asserted to be free.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import AMDMFMALayout, cdna4

from mxfp4_linear.kernels.amd import intrinsics
from mxfp4_linear.kernels.mx import scale_for


@gluon.constexpr_function
def pieces_in_chunk(activations):
    return {"mxfp4": 1, "mxfp8": 2, "bf16": 4}[activations]


@gluon.constexpr_function
def by_lane(waves, rank, words=1):
    rest = [1] * (rank - 1)
    order = [*reversed(range(rank))]
    return gl.BlockedLayout([*rest, words], [64, *rest], [waves, *rest], order)


@gluon.constexpr_function
def by_row(columns, waves, run):
    """For [any, columns] on its way to memory: a lane holds `run` neighbours."""
    return gl.BlockedLayout([1, run], [64 * run // columns, columns // run], [waves, 1], [1, 0])


@gluon.constexpr_function
def _along(layout, axis):
    for other in reversed(range(len(layout.order))):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def index(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """0 to SIZE along one axis of a blocked layout. It broadcasts along the others."""
    values = gl.arange(0, SIZE, _along(LAYOUT, AXIS))
    for other in gl.static_range(len(LAYOUT.order)):
        if other != AXIS:
            values = gl.expand_dims(values, other)
    return values


@gluon.jit
def relabel(values, LAYOUT: gl.constexpr):
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@gluon.jit
def zero_sums(TILES: gl.constexpr, STRIPS: gl.constexpr):
    """fp32 [16 * TILES, waves * 16 * STRIPS]. Each wave has a run of the columns."""
    WAVES: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = AMDMFMALayout(4, [16, 16, 128], True, [1, WAVES], 32, [TILES, STRIPS])
    return gl.zeros([16 * TILES, WAVES * 16 * STRIPS], gl.float32, SUMS)


@gluon.jit
def _join_four(a, b, c, d):
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.jit
def _split_four(words):
    even, odd = words.reshape(words.shape[0], words.shape[1], words.shape[2], 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@gluon.jit
def bytes_of(words):
    return _join_four(words, words >> 8, words >> 16, words >> 24).to(gl.uint8)


@gluon.jit
def _halves(words):
    return gl.join(words, words >> 16).to(gl.uint16).to(gl.bfloat16, bitcast=True)


@gluon.jit
def _scale_operand(scales, OPERAND: gl.constexpr):
    WAVES: gl.constexpr = scales.shape[0] // 64
    ROWS: gl.constexpr = WAVES * scales.shape[1] * 16
    BLOCKS: gl.constexpr = 4 * scales.shape[2]
    scales = scales.reshape(WAVES, 4, 16, scales.shape[1], scales.shape[2])
    scales = scales.permute(0, 3, 2, 4, 1).reshape(ROWS, BLOCKS)
    return relabel(scales, cdna4.get_mfma_scale_layout(OPERAND, [ROWS, BLOCKS]))


@gluon.constexpr_function
def _sums_of_bf16(sums):
    return AMDMFMALayout(4, [16, 16, 32], True, sums.warps_per_cta, 32, sums.tiles_per_warp)


@gluon.jit
def _factors(codes, scales):
    """Each word's scale as an fp32."""
    scales = (scales.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    scales = relabel(scales, gl.SliceLayout(3, codes.type.layout))[:, :, :, None]
    return gl.broadcast(scales, codes)[0]


@gluon.jit
def _widened(codes, factors, sums):
    SUMS: gl.constexpr = sums.type.layout
    WAVES: gl.constexpr = codes.shape[0] // 64
    STRIPS: gl.constexpr = codes.shape[1]
    WORDS: gl.constexpr = codes.shape[2] * codes.shape[3]
    pairs = _join_four(
        intrinsics.widen(codes, factors, 0),
        intrinsics.widen(codes, factors, 1),
        intrinsics.widen(codes, factors, 2),
        intrinsics.widen(codes, factors, 3),
    )
    # Each word of codes is one instruction's, so piece j of x holds inputs 8j to 8j + 7.
    w = _halves(pairs).reshape(WAVES, 4, 16, STRIPS, WORDS, 8).permute(4, 1, 5, 0, 3, 2)
    w = w.reshape(32 * WORDS, WAVES * STRIPS * 16)
    return (relabel(w, gl.DotOperandLayout(1, _sums_of_bf16(SUMS), 8)),)


@gluon.jit
def weight_operand(codes, scales, sums, ACTIVATIONS: gl.constexpr):
    """Weights as `multiply` takes them. Beside bf16 they are widened, here."""
    SUMS: gl.constexpr = sums.type.layout
    WAVES: gl.constexpr = codes.shape[0] // 64
    STRIPS: gl.constexpr = codes.shape[1]
    CHUNKS: gl.constexpr = codes.shape[2]
    if ACTIVATIONS == "bf16":
        return _widened(codes, _factors(codes, scales), sums)
    else:
        OPERAND: gl.constexpr = gl.DotOperandLayout(1, SUMS, 16)
        w = bytes_of(codes).reshape(WAVES, 4, 16, STRIPS, CHUNKS, 16).permute(4, 1, 5, 0, 3, 2)
        w = w.reshape(64 * CHUNKS, WAVES * STRIPS * 16)
        return relabel(w, OPERAND), _scale_operand(scales, OPERAND)


@gluon.jit
def multiply(x, x_scales, weights, sums, ACTIVATIONS: gl.constexpr):
    """sums + x @ weights.T"""
    SUMS: gl.constexpr = sums.type.layout
    TILES: gl.constexpr = x.shape[1]
    PIECES: gl.constexpr = x.shape[2]
    RUN: gl.constexpr = 8 if ACTIVATIONS == "bf16" else 16
    x = _halves(x) if ACTIVATIONS == "bf16" else bytes_of(x)
    x = x.reshape(4, 16, TILES, PIECES, RUN).permute(2, 1, 3, 0, 4)
    x = x.reshape(16 * TILES, 4 * RUN * PIECES)
    if ACTIVATIONS == "bf16":
        x = relabel(x, gl.DotOperandLayout(0, _sums_of_bf16(SUMS), 8))
        return relabel(cdna4.mfma(x, weights[0], relabel(sums, _sums_of_bf16(SUMS))), SUMS)
    else:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 16)
        ELEMENT: gl.constexpr = "e2m1" if ACTIVATIONS == "mxfp4" else "e4m3"
        x, x_scales = relabel(x, OPERAND), _scale_operand(x_scales, OPERAND)
        return cdna4.mfma_scaled(x, x_scales, ELEMENT, weights[0], weights[1], "e2m1", sums)


@gluon.jit
def _quarters(values, RUN: gl.constexpr):
    """A lane's values for each row, cut into four in order: each is [lanes, rows, any, RUN]."""
    LANES: gl.constexpr = values.shape[0]
    ROWS: gl.constexpr = values.shape[1]
    COUNT: gl.constexpr = values.shape[2] // RUN
    values = values.reshape(LANES, ROWS, 2, 2, COUNT, RUN).permute(0, 1, 4, 5, 3, 2)
    first, second = values.split()
    a, b = first.split()
    c, d = second.split()
    return a, b, c, d


@gluon.jit
def widen_and_multiply(terms, codes, scales, sums):
    """For bf16 terms of x. Widened all at once, a step's weights would not fit in the registers."""
    words, factors = _quarters(codes, 1), _quarters(_factors(codes, scales), 1)
    for quarter in gl.static_range(4):
        w = _widened(intrinsics.from_here(words[quarter]), factors[quarter], sums)
        for term in gl.static_range(len(terms)):
            sums = multiply(_quarters(terms[term], 4)[quarter], None, w, sums, "bf16")
        intrinsics.keep_order()
    return sums


@gluon.jit
def quantize(x, ACTIVATIONS: gl.constexpr):
    """x as bf16 -> its words and scales. Each lane holds whole blocks, and converts its own."""
    TILES: gl.constexpr = x.shape[1]
    CHUNKS: gl.constexpr = x.shape[2] // 4
    WAVES: gl.constexpr = gl.num_warps()
    pairs = _split_four(x)
    # Magnitudes order like their bits. The larger lands in the upper half, and reads as an fp32.
    amax = pairs[0] & 0x7FFF7FFF
    for i in gl.static_range(1, 4):
        amax = intrinsics.larger_halves(amax, pairs[i] & 0x7FFF7FFF)
    amax = relabel(amax.reshape(64, TILES, CHUNKS, 4), by_lane(WAVES, 4, 4))
    amax = gl.reduce(amax, 3, intrinsics.larger_halves)
    scales = scale_for(gl.maximum(amax >> 16 << 16, amax << 16), ACTIVATIONS)
    factors = (scales << 23).to(gl.float32, bitcast=True)[:, :, :, None]
    factors = factors.broadcast_to(64, TILES, CHUNKS, 4).reshape(64, TILES, 4 * CHUNKS)
    PAIRS: gl.constexpr = pairs[0].type.layout
    factors = relabel(factors, PAIRS)
    if ACTIVATIONS == "mxfp4":
        words = intrinsics.to_fp4(pairs[0], pairs[1], pairs[2], pairs[3], factors)
    else:
        low = intrinsics.to_fp8(pairs[0], pairs[1], factors)
        high = intrinsics.to_fp8(pairs[2], pairs[3], factors)
        halves = gl.join(low, high).reshape(64, TILES * CHUNKS, 2, 4).permute(0, 1, 3, 2)
        # For FP8 the cores want each block spread over two lanes.
        first, second = halves.split()
        first, second = intrinsics.interleave(first, second)
        words = gl.join(first, second).permute(0, 1, 3, 2)
    words = words.reshape(64, TILES, pieces_in_chunk(ACTIVATIONS) * CHUNKS, 4)
    return words, scales.to(gl.uint8)
