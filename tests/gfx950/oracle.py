"""The numerical contract in float64. It shares no code with the package or the interpreter."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# (significant bits, exponent of the smallest step)
FORMATS = {
    "e2m1": (2, -1),
    "e4m3": (4, -9),
    "bfloat16": (8, -133),
    "float16": (11, -24),
    "float32": (24, -149),
}


def round_to(name, x):
    """To nearest even, with no upper limit."""
    bits, smallest = FORMATS[name]
    step = np.maximum(np.frexp(x)[1] - bits, smallest)
    return np.ldexp(np.rint(np.ldexp(x, -step)), step)


def quantize(x, activations):
    """[M, K] -> the elements [M, blocks, 32] and the exponents of their scales [M, blocks, 1]."""
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    amax = np.abs(blocks).max(-1, keepdims=True)
    half_mantissa, exponent = np.frexp(amax)
    if activations == "mxfp4":
        power = exponent - 1 - 2 + (2 * half_mantissa >= 1.75)
    else:
        power = exponent - 1 - 8 + (2 * half_mantissa > 1.75)
    power = np.where(amax == 0, -126, power.clip(-126, 125))
    scaled = np.ldexp(blocks, -power)
    if activations == "mxfp4":
        return round_to("e2m1", scaled).clip(-6, 6), power
    return round_to("e4m3", scaled), power


def round_activations(x, activations):
    if activations == "bf16":
        return x
    return np.ldexp(*quantize(x, activations)).reshape(len(x), -1)[:, : x.shape[1]]


def transform(x, matrices, dtype):
    size = matrices.shape[-1]
    blocks = x.reshape(len(x), -1, size).swapaxes(0, 1) @ matrices.swapaxes(-1, -2)
    return round_to(dtype, round_to("float32", blocks.swapaxes(0, 1).reshape(x.shape)))


def decode_e2m1(packed):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return np.concatenate([E2M1, -E2M1])[codes]


def dequantize(codes, scales):
    return decode_e2m1(codes) * np.exp2(scales - 127.0).repeat(32, axis=1)


def code_offsets(rows, width):
    """Where aiter keeps each byte of a [rows, width] matrix of codes."""
    row, byte = np.indices((rows, width))
    return row // 16 * 16 * width + byte // 16 * 256 + row % 16 * 16 + byte % 16


def scale_offsets(rows, blocks):
    """Likewise for scales. `blocks` is a multiple of 8."""
    row, block = np.indices((rows, blocks))
    word = row // 32 * 32 * blocks + block // 8 * 256 + block % 4 * 64 + row % 16 * 4
    return word + block % 8 // 4 * 2 + row % 32 // 16
