"""Scaled conversions to and from FP4 and FP8. Of the fp32 scale, only the exponent counts."""

import numpy as np

from ..errors import Unsupported
from ..wave import POISON_WORD
from .formats import E2M1_PAIRS, E4M3, E4M3_FNUZ, E8M0, F, U, from_bf16, to_bf16, to_fp4, to_fp8
from .registry import handles
from .vector import sources


def _two_bf16(pair):
    return from_bf16(pair), from_bf16(pair >> 16)


def _two_f32(low, high):
    return low.view(F), high.view(F)


@handles("v_cvt_scalef32_pk_fp4_bf16", "op_sel", unpack=_two_bf16, encode=to_fp4, bits=4)
@handles("v_cvt_scalef32_pk_fp4_f32", "op_sel", unpack=_two_f32, encode=to_fp4, bits=4)
@handles("v_cvt_scalef32_pk_fp8_bf16", "op_sel", unpack=_two_bf16, encode=to_fp8, bits=8)
@handles("v_cvt_scalef32_pk_fp8_f32", "op_sel", unpack=_two_f32, encode=to_fp8, bits=8)
def narrow(wave, ins, unpack, encode, bits):
    """Divides a pair by the scale, writes the part that op_sel names and keeps the rest.

    No source says what a scale that is not a normal number gives, so it gives poison.
    """
    *values, scale = sources(wave, ins)
    op_sel = ins.modifiers.get("op_sel", (0, 0, 0, 0))
    if any(op_sel[:2]):
        raise Unsupported("op_sel on a source")
    exponent = scale >> 23 & 255
    low, high = (encode(value / E8M0[exponent]) for value in unpack(*values))
    pair = np.where(exponent % 255 == 0, U(POISON_WORD), low | high << bits)
    shift = 16 * op_sel[-1] + (8 * op_sel[2] if bits == 4 else 0)
    mask = U((1 << 2 * bits) - 1 << shift)
    destination = ins.operands[0]
    wave.set_vectors(destination, wave.vector(destination) & ~mask | pair << shift & mask)


@handles("v_cvt_scalef32_pk_bf16_fp4", "op_sel")
def widen(wave, ins):
    """Multiplies the two values in the byte that op_sel[1:0] names by the scale."""
    packed, scale = sources(wave, ins)
    op_sel = ins.modifiers.get("op_sel", (0, 0))
    values = E2M1_PAIRS[packed >> 8 * (op_sel[0] + 2 * op_sel[1]) & 255]
    halves = to_bf16((values * E8M0[scale >> 23 & 255][..., None]).astype(F))
    wave.set_vectors(ins.operands[0], halves[..., 0] | halves[..., 1] << 16)


@handles("v_cvt_pk_f32_fp8", "src0_sel")
def widen_fp8(wave, ins):
    (pair,) = sources(wave, ins)
    values = (E4M3_FNUZ if wave.arch == "gfx942" else E4M3).astype(F)
    wave.set_vectors(ins.operands[0], values[np.stack([pair, pair >> 8]) & 255].view(U))
