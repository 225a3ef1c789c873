"""The codec's steps as Triton functions, in plain arithmetic that any GPU has.

They give the bits of `weight_tools.codec`. Blocks are fp32, 32 long on the last axis.
"""

import triton
import triton.language as tl

from weight_tools import codec

EVEN_CARRY = tl.constexpr(codec.MXFP4_CARRY["even"])
MXFP4_TOP_EXPONENT = tl.constexpr(codec.MXFP4_TOP_EXPONENT)
MXFP8_CARRY = tl.constexpr(codec.MXFP8_CARRY)
MXFP8_TOP_EXPONENT = tl.constexpr(codec.MXFP8_TOP_EXPONENT)
MIN_SCALE = tl.constexpr(codec.MIN_SCALE)
MAX_SCALE = tl.constexpr(codec.MAX_SCALE)
NAN_SCALE = tl.constexpr(codec.NAN_SCALE)
EXPONENT_BITS = tl.constexpr(codec.EXPONENT_BITS)


@triton.jit
def scale_for(amax, FORMAT: tl.constexpr):
    """The scale byte, as int32, for a block whose largest magnitude has the fp32 bits `amax`."""
    if FORMAT == "mxfp4":
        scales = ((amax + EVEN_CARRY) >> 23) - MXFP4_TOP_EXPONENT
    else:
        scales = ((amax + MXFP8_CARRY) >> 23) - MXFP8_TOP_EXPONENT
    scales = tl.minimum(tl.maximum(scales, MIN_SCALE), MAX_SCALE)
    return tl.where(amax >= EXPONENT_BITS, NAN_SCALE, scales)


@triton.jit
def normalize(blocks, FORMAT: tl.constexpr):
    """Blocks divided by their scales, and the scale bytes as int32 [..., 1]."""
    magnitudes = blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scales = scale_for(tl.max(magnitudes, axis=-1, keep_dims=True), FORMAT)
    return blocks * ((254 - scales) << 23).to(tl.float32, bitcast=True), scales


@triton.jit
def scale_value(scales):
    """The fp32 number for an int32 scale byte. Byte 0 is a subnormal, and 255 a NaN."""
    is_special = (scales == 0) | (scales == NAN_SCALE)
    return (scales << 23 | tl.where(is_special, 0x400000, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _pivot(magnitudes, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr):
    """A power of two whose last place is a small format's step: adding it rounds to even."""
    binade = magnitudes.to(tl.int32, bitcast=True) & EXPONENT_BITS
    binade = tl.maximum(binade, (127 + MIN_EXPONENT) << 23)
    return (binade + ((23 - MANTISSA_BITS) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def encode_e2m1(scaled):
    """The int32 E2M1 codes of normalized values."""
    magnitudes = tl.minimum(tl.abs(scaled), 6.0)
    bits = (magnitudes + _pivot(magnitudes, 1, 0)).to(tl.int32, bitcast=True)
    # The low bits count steps, and each binade above 1 skips two codes.
    codes = (bits + (bits >> 22) - 2 * (127 + 22)) & 7
    return codes | (scaled.to(tl.int32, bitcast=True) >> 28) & 8


@triton.jit
def decode_e2m1(codes):
    """The fp32 values of int32 codes; bits above the fourth are ignored."""
    magnitudes = codes & 7
    # From code 2 up a code is exponent and mantissa; code 1 is the subnormal, 0.5.
    bits = tl.where(magnitudes < 2, magnitudes * (126 << 23), (magnitudes + 252) << 22)
    return (bits | (codes & 8) << 28).to(tl.float32, bitcast=True)


@triton.jit
def round_elements(scaled, FORMAT: tl.constexpr):
    """The nearest E2M1 ("mxfp4") or E4M3 ("mxfp8") value to each normalized value."""
    if FORMAT == "mxfp4":
        magnitudes = tl.minimum(tl.abs(scaled), 6.0)
        pivot = _pivot(magnitudes, 1, 0)
    else:
        magnitudes = tl.abs(scaled)
        pivot = _pivot(magnitudes, 3, -6)
    rounded = ((magnitudes + pivot) - pivot).to(tl.int32, bitcast=True)
    sign = scaled.to(tl.int32, bitcast=True) >> 31 << 31
    return (rounded | sign).to(tl.float32, bitcast=True)


@triton.jit
def round_activations(x, ACTIVATIONS: tl.constexpr):
    """The values that [rows, columns] take in "mxfp4" or "mxfp8", which bf16 holds exactly.

    "bf16" leaves x as it is.
    """
    if ACTIVATIONS != "bf16":
        blocks = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 32, 32)
        scaled, scales = normalize(blocks, ACTIVATIONS)
        x = (round_elements(scaled, ACTIVATIONS) * scale_value(scales)).reshape(x.shape)
    return x


@triton.jit
def split_bf16(x):
    """fp32 -> (its leading 8 bits as bf16, the rest). fp16 has two such terms, fp32 three."""
    leading = x.to(tl.int32, bitcast=True) >> 16
    rest = x - (leading << 16).to(tl.float32, bitcast=True)
    return leading.to(tl.int16).to(tl.bfloat16, bitcast=True), rest
