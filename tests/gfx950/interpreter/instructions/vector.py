"""The vector ALU: one 32-bit or 64-bit result for each lane."""

import operator

import numpy as np

from ..errors import Unsupported
from ..wave import MASK32
from .cross_lane import DPP, apply_dpp
from .formats import F, S, U, from_bf16, from_f16, to_bf16, to_f16, to_integer
from .registry import handles


def low16(x):
    """Zero-extends uint32 and sign-extends int32, as do `low24` and `bit_field`."""
    return x << 16 >> 16


def low24(x):
    return x << 8 >> 8


def bit_field(x, offset, width):
    unused = 32 - (width & 31)
    return np.where(unused == 32, 0, x >> (offset & 31) << (unused & 31) >> (unused & 31))


def permute_bytes(high, low, selectors):
    """Selectors 0-7 pick a byte of high:low, 8-11 spread a sign, 12 is 0x00, the rest are 0xFF."""
    source, result = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
    for shift in 0, 8, 16, 24:
        pick = selectors >> shift & 255
        byte = source >> (8 * pick & 63) & 255
        if pick.max() > 7:
            sign = (source >> (16 * pick + 15 & 63) & 1) * 255
            byte = np.where(pick < 8, byte, np.where(pick < 12, sign, (pick > 12) * U(255)))
        result |= byte.astype(U) << shift
    return result


def reverse_bits(x):
    bits = np.unpackbits(x.byteswap().view(np.uint8), axis=-1)
    return np.packbits(bits, axis=-1, bitorder="little").view(U)


def count_bits(x):
    return sum(x >> bit & 1 for bit in range(32))


def fma(a, b, c):
    return (a.astype(float) * b + c).astype(F)


def of_three(function):
    return lambda a, b, c: function(function(a, b), c)


def median(a, b, c):
    return np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c))


# opcode: (type the sources are read as, result of any 32-bit type)
ALU = {
    "v_mov_b32": (U, lambda a: a),
    "v_accvgpr_read_b32": (U, lambda a: a),
    "v_accvgpr_write_b32": (U, lambda a: a),
    "v_accvgpr_mov_b32": (U, lambda a: a),
    "v_bcnt_u32_b32": (U, lambda a, b: count_bits(a) + b),
    "v_not_b32": (U, operator.invert),
    "v_and_b32": (U, operator.and_),
    "v_or_b32": (U, operator.or_),
    "v_xor_b32": (U, operator.xor),
    "v_or3_b32": (U, of_three(operator.or_)),
    "v_and_or_b32": (U, lambda a, b, c: a & b | c),
    "v_bfi_b32": (U, lambda a, b, c: a & b | ~a & c),
    "v_bfe_u32": (U, bit_field),
    "v_bfe_i32": (S, bit_field),
    "v_bfrev_b32": (U, reverse_bits),
    "v_perm_b32": (U, permute_bytes),
    "v_alignbit_b32": (U, lambda a, b, n: ((a.astype(np.uint64) << 32 | b) >> (n & 31)).astype(U)),
    "v_lshlrev_b32": (U, lambda n, a: a << (n & 31)),
    "v_lshrrev_b32": (U, lambda n, a: a >> (n & 31)),
    "v_ashrrev_i32": (S, lambda n, a: a >> (n & 31)),
    "v_lshl_or_b32": (U, lambda a, n, c: a << (n & 31) | c),
    "v_lshl_add_u32": (U, lambda a, n, c: (a << (n & 31)) + c),
    "v_add_lshl_u32": (U, lambda a, b, n: (a + b) << (n & 31)),
    "v_xad_u32": (U, lambda a, b, c: (a ^ b) + c),
    "v_add_u32": (U, operator.add),
    "v_add_i32": (U, operator.add),
    "v_add3_u32": (U, of_three(operator.add)),
    "v_subrev_u32": (U, lambda a, b: b - a),
    "v_mul_lo_u32": (U, operator.mul),
    "v_mul_hi_u32": (U, lambda a, b: (a.astype(np.uint64) * b >> 32).astype(U)),
    "v_mul_hi_i32": (S, lambda a, b: (a.astype(np.int64) * b >> 32).astype(U)),
    "v_mul_u32_u24": (U, lambda a, b: low24(a) * low24(b)),
    "v_mul_i32_i24": (S, lambda a, b: low24(a) * low24(b)),
    "v_mad_u32_u24": (U, lambda a, b, c: low24(a) * low24(b) + c),
    "v_mad_i32_i24": (S, lambda a, b, c: low24(a) * low24(b) + c),
    # The two-source 16-bit instructions clear the upper half of their destination.
    "v_add_u16": (U, lambda a, b: low16(a + b)),
    "v_sub_u16": (U, lambda a, b: low16(a - b)),
    "v_mul_lo_u16": (U, lambda a, b: low16(a * b)),
    "v_min_u16": (U, lambda a, b: np.minimum(low16(a), low16(b))),
    "v_max_u16": (U, lambda a, b: np.maximum(low16(a), low16(b))),
    "v_lshlrev_b16": (U, lambda n, a: low16(a << (n & 15))),
    "v_lshrrev_b16": (U, lambda n, a: low16(a) >> (n & 15)),
    "v_ashrrev_i16": (S, lambda n, a: low16(a) >> (n & 15) & 0xFFFF),
    "v_add_f32": (F, operator.add),
    "v_sub_f32": (F, operator.sub),
    "v_subrev_f32": (F, lambda a, b: b - a),
    "v_mul_f32": (F, operator.mul),
    "v_fma_f32": (F, fma),
    "v_fmamk_f32": (F, fma),
    "v_fmaak_f32": (F, fma),
    "v_div_fmas_f32": (F, fma),
    # It ends the compiler's sequence for a correctly rounded quotient, which is taken as a whole.
    "v_div_fixup_f32": (F, lambda estimate, divisor, dividend: dividend / divisor),
    "v_maximum3_f32": (F, of_three(np.maximum)),
    "v_minimum3_f32": (F, of_three(np.minimum)),
    "v_floor_f32": (F, np.floor),
    "v_trunc_f32": (F, np.trunc),
    "v_rndne_f32": (F, np.rint),
    "v_ldexp_f32": (F, lambda a, n: np.ldexp(a, n.view(S))),
    # The GPU approximates these and flushes their denormals; numpy does neither.
    "v_rcp_f32": (F, np.reciprocal),
    "v_rcp_iflag_f32": (F, np.reciprocal),
    "v_sqrt_f32": (F, np.sqrt),
    "v_rsq_f32": (F, lambda a: (a.astype(float) ** -0.5).astype(F)),
    "v_log_f32": (F, lambda a: np.log2(a, dtype=float).astype(F)),
    "v_exp_f32": (F, lambda a: np.exp2(a, dtype=float).astype(F)),
    "v_cvt_f32_u32": (U, lambda a: a.astype(F)),
    "v_cvt_f32_i32": (S, lambda a: a.astype(F)),
    "v_cvt_f32_ubyte0": (U, lambda a: (a & 255).astype(F)),
    "v_cvt_u32_f32": (F, lambda a: to_integer(a, U)),
    "v_cvt_i32_f32": (F, lambda a: to_integer(a, S)),
    "v_cvt_f16_f32": (F, to_f16),
    "v_cvt_pk_f16_f32": (F, lambda a, b: to_f16(a) | to_f16(b) << 16),
    "v_cvt_pk_bf16_f32": (F, lambda a, b: to_bf16(a) | to_bf16(b) << 16),
}
for suffix, dtype in ("u32", U), ("i32", S), ("f32", F):
    for name, function in ("min", np.fmin), ("max", np.fmax):
        ALU[f"v_{name}_{suffix}"] = dtype, function
        ALU[f"v_{name}3_{suffix}"] = dtype, of_three(function)
    ALU[f"v_med3_{suffix}"] = dtype, median
# The same, for sources that are 16-bit floats in the low half of a register.
HALF_ALU = {
    "v_cvt_f32_f16": from_f16,
    "v_cvt_f32_bf16": from_bf16,
    "v_add_f16": lambda a, b: to_f16(from_f16(a) + from_f16(b)),
    "v_pack_b32_f16": lambda a, b: low16(a) | b << 16,
}

# SDWA reads and writes parts of a register. Name: (offset, width).
SDWA_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)}
SDWA_PARTS |= {f"BYTE_{i}": (8 * i, 8) for i in range(4)}
SDWA = "src0_sel src1_sel dst_sel dst_unused"


def source(wave, ins, index, half=False):
    """Source `index` after SDWA's selection. With `half`, signs and constants are fp16's."""
    operand = ins.operands[1 + index]
    if not operand.sign and ins.encoding != "sdwa" and not half:
        return wave.vector(operand)
    word = wave.vector(operand._replace(sign=""))
    if half and operand.kind == "float":
        word = to_f16(word.view(F))
    offset, width = SDWA_PARTS[ins.modifiers.get(f"src{index}_sel", "DWORD")]
    word = word.view(S) if operand.sign == "sext" else word
    word = (word << (32 - offset - width) >> (32 - width)).view(U)
    sign_bit = U(0x8000 if half else 0x80000000)
    word = word & ~sign_bit if "|" in operand.sign else word
    return word ^ sign_bit if "-" in operand.sign else word


def sources(wave, ins, half=False):
    return [source(wave, ins, index, half) for index in range(len(ins.operands) - 1)]


def write_result(wave, ins, result, lanes=None):
    destination = ins.operands[0]
    if ins.encoding == "sdwa":
        offset, width = SDWA_PARTS[ins.modifiers["dst_sel"]]
        mask = U((1 << width) - 1 << offset)
        result = result << offset & mask
        if ins.modifiers["dst_unused"] == "UNUSED_PRESERVE":
            result |= wave.vector(destination) & ~mask
        elif ins.modifiers["dst_unused"] != "UNUSED_PAD":
            raise Unsupported(ins.modifiers["dst_unused"])
    wave.set_vectors(destination, result, lanes)


def alu(wave, ins, dtype, compute, half=False):
    words, lanes = sources(wave, ins, half), None
    if ins.encoding == "dpp":
        words[0], lanes = apply_dpp(wave, ins.modifiers, words[0])
    write_result(wave, ins, compute(*(word.view(dtype) for word in words)).view(U), lanes)


for opcode, (dtype, compute) in ALU.items():
    handles(opcode, f"{SDWA} {DPP}", dtype=dtype, compute=compute)(alu)
for opcode, compute in HALF_ALU.items():
    handles(opcode, SDWA, dtype=U, compute=compute, half=True)(alu)


@handles("v_sub_u32", f"{SDWA} {DPP} clamp")
def subtract(wave, ins):
    saturating = "clamp" in ins.modifiers
    alu(wave, ins, U, lambda a, b: a - (np.minimum(a, b) if saturating else b))


@handles("v_div_scale_f32")
def scale_for_division(wave, ins):
    """It guards the estimate against overflow, and v_div_fixup_f32 here has no use for that."""
    destination, was_scaled, value = ins.operands[:3]
    wave.set_vectors(destination, wave.vector(value))
    wave.set_lane_mask(was_scaled, False)


@handles("v_fmac_f32")
def accumulate(wave, ins):
    alu(wave, ins, F, lambda a, b: fma(a, b, wave.vector(ins.operands[0]).view(F)))


@handles("v_cndmask_b32", SDWA)
def select(wave, ins):
    chosen = np.where(wave.lane_mask(ins.operands[3]), source(wave, ins, 1), source(wave, ins, 0))
    write_result(wave, ins, chosen)


@handles("v_bitop3_b32", "bitop3", mask=MASK32)
@handles("v_bitop3_b16", "bitop3", mask=0xFFFF)
def truth_table(wave, ins, mask):
    a, b, c = sources(wave, ins)
    result = np.zeros_like(a)
    for row in range(8):
        if ins.modifiers.get("bitop3", 0) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    destination = ins.operands[0]
    wave.set_vectors(destination, result & mask | wave.vector(destination) & ~U(mask))


@handles("v_mov_b64", compute=lambda a: a)
@handles("v_lshlrev_b64", compute=lambda n, a: a << (n & 63))
@handles("v_lshrrev_b64", compute=lambda n, a: a >> (n & 63))
@handles("v_lshl_add_u64", compute=lambda a, n, c: (a << (n & 7)) + c)
def alu64(wave, ins, compute):
    wave.set_vector64(ins.operands[0], compute(*map(wave.vector64, ins.operands[1:])))


@handles("v_mad_u64_u32", dtype=U)
@handles("v_mad_i64_i32", dtype=S)
def multiply_add64(wave, ins, dtype):
    destination, carry_out, a, b, c = ins.operands
    product = wave.vector(a).view(dtype).astype(np.int64) * wave.vector(b).view(dtype)
    result = product.view(np.uint64) + wave.vector64(c)
    wave.set_vector64(destination, result)
    wave.set_lane_mask(carry_out, result < product.view(np.uint64))


@handles("v_add_co_u32", sign=1)
@handles("v_addc_co_u32", sign=1)
@handles("v_sub_co_u32", sign=-1)
@handles("v_subb_co_u32", sign=-1)
def add_with_carry(wave, ins, sign):
    destination, carry_out, a, b, *carry_in = ins.operands
    term = wave.vector(b).astype(np.int64) + sum(map(wave.lane_mask, carry_in))
    result = wave.vector(a) + sign * term
    wave.set_vectors(destination, result.astype(U))
    wave.set_lane_mask(carry_out, result >> 32 != 0)
