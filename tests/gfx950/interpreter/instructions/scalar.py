"""The scalar ALU. Sources arrive as int64, unsigned where they are 32 bits wide."""

import operator

import numpy as np

from ..assembly import EXEC
from ..wave import MASK32
from .registry import COMPARISONS, handles


def signed(value, bits=32):
    return value << (64 - bits) >> (64 - bits)


def nonzero(result, bits, *sources):
    return result << (64 - bits) != 0


def carry(result, *_):
    return result >> 32 != 0


def overflow(result, *_):
    return result != signed(result)


def picked_first(result, bits, first, second):
    return result & MASK32 != second


def bit_field(value, control):
    return value >> (control & 31) & ((1 << (control >> 16 & 127)) - 1)


def reverse_bits(value):
    return sum((value >> bit & 1) << (31 - bit) for bit in range(32))


def shift_right64(value, count):
    return (value.view(np.uint64) >> (count & 63).view(np.uint64)).view(np.int64)


BITWISE = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nor": lambda a, b: ~(a | b),
    "not": operator.invert,
}
# opcode: (result, rule for SCC or None to leave it)
ALU = {
    "s_mov_b32": (lambda a: a, None),
    "s_mov_b64": (lambda a: a, None),
    "s_movk_i32": (lambda k: signed(k, 16), None),
    "s_sext_i32_i8": (lambda a: signed(a, 8), None),
    "s_sext_i32_i16": (lambda a: signed(a, 16), None),
    "s_brev_b32": (reverse_bits, None),
    "s_abs_i32": (lambda a: abs(signed(a)), nonzero),
    "s_add_u32": (operator.add, carry),
    "s_sub_u32": (operator.sub, carry),
    "s_add_i32": (lambda a, b: signed(a) + signed(b), overflow),
    "s_sub_i32": (lambda a, b: signed(a) - signed(b), overflow),
    "s_mul_i32": (operator.mul, None),
    "s_mul_hi_u32": (lambda a, b: a * b >> 32, None),
    "s_mul_hi_i32": (lambda a, b: signed(a) * signed(b) >> 32, None),
    "s_min_i32": (lambda a, b: np.minimum(signed(a), signed(b)), picked_first),
    "s_max_i32": (lambda a, b: np.maximum(signed(a), signed(b)), picked_first),
    "s_min_u32": (np.minimum, picked_first),
    "s_max_u32": (np.maximum, picked_first),
    "s_lshl_b32": (lambda a, b: a << (b & 31), nonzero),
    "s_lshl_b64": (lambda a, b: a << (b & 63), nonzero),
    "s_lshr_b32": (lambda a, b: a >> (b & 31), nonzero),
    "s_lshr_b64": (shift_right64, nonzero),
    "s_ashr_i32": (lambda a, b: signed(a) >> (b & 31), nonzero),
    "s_ashr_i64": (lambda a, b: a >> (b & 63), nonzero),
    "s_bfe_u32": (bit_field, nonzero),
    "s_bfe_i32": (lambda a, b: signed(bit_field(signed(a), b), b >> 16 & 127), nonzero),
    "s_pack_ll_b32_b16": (lambda a, b: a & 0xFFFF | b << 16, None),
    **{f"s_lshl{n}_add_u32": (lambda a, b, n=n: (a << n) + b, carry) for n in (1, 2, 3, 4)},
    **{f"s_{name}_b{n}": (f, nonzero) for name, f in BITWISE.items() for n in (32, 64)},
}
# The same, where the destination is also the first source.
ALU_IN_PLACE = {
    "s_addk_i32": (lambda d, k: signed(d) + signed(k, 16), overflow),
    "s_mulk_i32": (lambda d, k: d * signed(k, 16), None),
    "s_bitset0_b32": (lambda d, bit: d & ~(1 << (bit & 31)), None),
    "s_bitset1_b32": (lambda d, bit: d | 1 << (bit & 31), None),
}


def alu(wave, ins, compute, scc, first_source):
    bits = 32 * ins.operands[0].count
    sources = [wave.scalar(operand, bits) for operand in ins.operands[first_source:]]
    result = compute(*sources)
    wave.set_scalar(ins.operands[0], result)
    if scc:
        wave.scc = scc(result, bits, *sources)


for table, first_source in (ALU, 1), (ALU_IN_PLACE, 0):
    for opcode, (compute, scc) in table.items():
        handles(opcode, compute=compute, scc=scc, first_source=first_source)(alu)


@handles("s_addc_u32", sign=1)
@handles("s_subb_u32", sign=-1)
def add_with_carry(wave, ins, sign):
    destination, a, b = ins.operands
    result = wave.scalar(a) + sign * (wave.scalar(b) + wave.scc)
    wave.set_scalar(destination, result)
    wave.scc = carry(result)


@handles("s_cselect_b32")
@handles("s_cselect_b64")
def select(wave, ins):
    destination, a, b = ins.operands
    wave.set_scalar(destination, np.where(wave.scc, wave.scalar(a, 64), wave.scalar(b, 64)))


@handles("s_and_saveexec_b64", combine=BITWISE["and"])
@handles("s_or_saveexec_b64", combine=BITWISE["or"])
@handles("s_andn2_saveexec_b64", combine=BITWISE["andn2"])
def save_exec(wave, ins, combine):
    old = wave.scalar(EXEC)
    new = combine(wave.scalar(ins.operands[1], 64), old)
    wave.set_scalar(ins.operands[0], old)
    wave.set_scalar(EXEC, new)
    wave.scc = new != 0


def compare(wave, ins, relation, is_signed, bits):
    a, b = (wave.scalar(operand) for operand in ins.operands)
    wave.scc = relation(signed(a), signed(b, bits)) if is_signed else relation(a, b)


for name, relation in COMPARISONS.items():
    for stem, bits in ("s_cmp", 32), ("s_cmpk", 16):
        handles(f"{stem}_{name}_i32", relation=relation, is_signed=True, bits=bits)(compare)
        handles(f"{stem}_{name}_u32", relation=relation, is_signed=False, bits=bits)(compare)


@handles("s_cmp_eq_u64", relation=operator.eq)
@handles("s_cmp_lg_u64", relation=operator.ne)
def compare64(wave, ins, relation):
    wave.scc = relation(*(wave.scalar(operand, 64) for operand in ins.operands))


@handles("s_bitcmp0_b32", wanted=0)
@handles("s_bitcmp1_b32", wanted=1)
def compare_bit(wave, ins, wanted):
    value, bit = map(wave.scalar, ins.operands)
    wave.scc = value >> (bit & 31) & 1 == wanted
