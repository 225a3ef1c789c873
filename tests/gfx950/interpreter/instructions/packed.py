"""Instructions with two results for each lane.

op_sel picks each source's half for the low result, and op_sel_hi for the high one.
"""

import operator

import numpy as np

from ..errors import Unsupported
from .formats import F, U, from_f16
from .registry import handles
from .vector import HALF_ALU, fma, source

SELECTORS = "op_sel op_sel_hi"


def _halves(ins, count):
    return ins.modifiers.get("op_sel", (0,) * count), ins.modifiers.get("op_sel_hi", (1,) * count)


@handles("v_pk_add_f32", f"{SELECTORS} neg_lo neg_hi", compute=operator.add)
@handles("v_pk_mul_f32", f"{SELECTORS} neg_lo neg_hi", compute=operator.mul)
@handles("v_pk_fma_f32", f"{SELECTORS} neg_lo neg_hi", compute=fma)
def two_floats(wave, ins, compute):
    sources = [wave.vectors(operand).view(F) for operand in ins.operands[1:]]
    results = []
    for picks, name in zip(_halves(ins, len(sources)), ("neg_lo", "neg_hi"), strict=True):
        if any(pick >= len(pair) for pick, pair in zip(picks, sources, strict=True)):
            raise Unsupported("the high half of a constant")
        negated = ins.modifiers.get(name, (0,) * len(sources))
        terms = zip(sources, picks, negated, strict=True)
        results.append(compute(*(-pair[i] if minus else pair[i] for pair, i, minus in terms)))
    wave.set_vectors(ins.operands[0], np.stack(results).view(U))


@handles("v_pk_mov_b32", "op_sel")
def two_moves(wave, ins):
    picks = zip(ins.operands[1:], ins.modifiers.get("op_sel", (0, 0)), strict=True)
    wave.set_vectors(ins.operands[0], np.stack([wave.vectors(operand)[i] for operand, i in picks]))


@handles("v_pk_add_f16", SELECTORS, compute=HALF_ALU["v_add_f16"])
@handles("v_pk_add_u16", SELECTORS, compute=operator.add)
@handles("v_pk_sub_i16", SELECTORS, compute=operator.sub)
@handles("v_pk_max_u16", SELECTORS, compute=np.maximum)
@handles("v_pk_min_u16", SELECTORS, compute=np.minimum)
@handles("v_pk_lshlrev_b16", SELECTORS, compute=lambda n, a: a << (n & 15))
@handles("v_pk_lshrrev_b16", SELECTORS, compute=lambda n, a: a >> (n & 15))
def two_shorts(wave, ins, compute):
    a, b = map(wave.vector, ins.operands[1:])
    low, high = (compute(a >> 16 * i & 0xFFFF, b >> 16 * j & 0xFFFF) for i, j in _halves(ins, 2))
    wave.set_vectors(ins.operands[0], low & 0xFFFF | high << 16)


@handles("v_fma_mix_f32", SELECTORS)
def mixed_fma(wave, ins):
    """Here op_sel_hi marks the sources that are fp16, and op_sel picks their halves."""
    terms, get = [], ins.modifiers.get
    for i, operand in enumerate(ins.operands[1:]):
        # An inline constant has the same value in either width.
        is_constant = operand.kind == "float" and not get("op_sel", (0, 0, 0))[i]
        if is_constant or not get("op_sel_hi", (0, 0, 0))[i]:
            terms.append(source(wave, ins, i).view(F))
            continue
        if operand.kind not in ("v", "s") or "|" in operand.sign:
            raise Unsupported(f"operand {operand}")
        half = from_f16(wave.vector(operand._replace(sign="")) >> 16 * get("op_sel", (0, 0, 0))[i])
        terms.append(-half if operand.sign else half)
    wave.set_vectors(ins.operands[0], fma(*terms).view(U))
