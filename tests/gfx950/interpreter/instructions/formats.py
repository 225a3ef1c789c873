"""The hardware's number formats, to and from their bits."""

import numpy as np

U, S, F = np.uint32, np.int32, np.float32

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E2M1_PAIRS = np.stack([np.tile(E2M1, 16), np.repeat(E2M1, 16)], axis=1)  # byte -> low, high nibble
E8M0 = np.append(np.exp2(np.arange(255.0) - 127), np.nan)
_CODES = np.arange(127)
_E4M3_FINITE = np.where(_CODES < 8, _CODES / 2**9, (8 + _CODES % 8) * np.exp2(_CODES // 8 - 10.0))
E4M3 = np.concatenate([_E4M3_FINITE, [np.nan], -_E4M3_FINITE, [np.nan]])
# gfx942's variant: the bias is one higher, and the only NaN takes the place of -0.
E4M3_FNUZ = np.concatenate([_E4M3_FINITE, [480, np.nan], -_E4M3_FINITE[1:], [-480]]) / 2


def from_bf16(bits):
    """The low half of each word."""
    return (bits.astype(U) << 16).view(F)


def to_bf16(x):
    bits = x.view(U)
    return np.where(np.isnan(x), U(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def from_f16(bits):
    """The low half of each word."""
    return bits.astype(np.uint16).view(np.float16).astype(F)


def to_f16(x):
    return x.astype(np.float16).view(np.uint16).astype(U)


def to_fp4(x):
    """To nearest even, saturating at 6. No source says what NaN gives, so it gives poison."""
    magnitude = np.abs(x)
    # The spacing is 0.5 below 2, 1 below 4, and 2 from there on.
    steps = np.minimum(np.minimum(2 * magnitude, magnitude + 2), magnitude / 2 + 4)
    codes = np.fmin(np.rint(steps), 7).astype(U) | np.signbit(x).astype(U) << 3
    return np.where(np.isnan(x), U(15), codes)


def to_fp8(x):
    """E4M3 to nearest even. What rounds past 448 gives NaN."""
    exponent = np.maximum(np.frexp(np.fmax(np.abs(x), 2.0**-9))[1], -5)
    steps = np.rint(np.ldexp(np.abs(x), 4 - exponent)) + 8 * (exponent + 5)
    return np.fmin(steps, 127).astype(U) | np.signbit(x).astype(U) << 7


def to_integer(x, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(x.astype(float)).clip(limits.min, limits.max).astype(dtype)
