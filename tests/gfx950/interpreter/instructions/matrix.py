"""The matrix cores: D = A @ B.T + C on square tiles, summed in float64 and rounded once.

With tiles of S rows, lane l holds the (l // S)-th run of consecutive elements of row l % S.
"""

import numpy as np

from ..errors import Unsupported
from .formats import E2M1_PAIRS, E4M3, E8M0, F, U, from_bf16
from .registry import handles

FP8, FP4 = 0, 4  # values of cbsz and blgp


def _rows(elements, size):
    """[workgroups, 64, run] -> [workgroups, size, K]"""
    groups = len(elements)
    return elements.reshape(groups, 64 // size, size, -1).swapaxes(1, 2).reshape(groups, size, -1)


def _accumulate(wave, ins, a, b):
    """Each lane holds column l % S: four rows in four registers, then the next lanes' four."""
    groups, size, _ = a.shape
    product = (a @ b.swapaxes(1, 2)).reshape(groups, -1, 64 // size, 4, size)
    result = product.transpose(1, 3, 0, 2, 4).reshape(-1, groups, 64)
    result = result + wave.vectors(ins.operands[3]).view(F)
    wave.set_vectors(ins.operands[0], result.astype(F).view(U), lanes=True)  # MFMA ignores EXEC


def multiply(wave, ins, size, decode):
    a, b = (_rows(decode(wave.vector_bytes(o)).astype(float), size) for o in ins.operands[1:3])
    _accumulate(wave, ins, a, b)


DECODERS = {
    "bf16": lambda data: from_bf16(data.view(np.uint16)),
    "f16": lambda data: data.view(np.float16),
    "f32": lambda data: data.view(F),
}
for size, depths in (16, (16, 32)), (32, (8, 16)):
    for depth, name in [(d, n) for d in depths for n in ("bf16", "f16")] + [(64 // size, "f32")]:
        opcode = f"v_mfma_f32_{size}x{size}x{depth}_{name}"
        handles(opcode, size=size, decode=DECODERS[name])(multiply)


def _scaled_operand(wave, data, element_format, scale, scale_byte):
    if scale.kind not in ("v", "s"):
        raise Unsupported("MFMA with a constant scale")
    raw = wave.vector_bytes(data)
    if element_format == FP4:
        values = _rows(E2M1_PAIRS.take(raw, axis=0), 16)
    elif element_format == FP8:  # a lane holds 16 elements from each half of K
        halves = [_rows(E4M3.take(half), 16) for half in np.split(raw, 2, axis=2)]
        values = np.concatenate(halves, axis=2)
    else:
        raise Unsupported("MFMA on a format other than FP4 and E4M3")
    scales = _rows(E8M0[wave.vector(scale) >> 8 * scale_byte & 255], 16)
    return (values.reshape(-1, 16, 4, 32) * scales[..., None]).reshape(-1, 16, 128)


@handles("v_mfma_scale_f32_16x16x128_f8f6f4", "op_sel op_sel_hi cbsz blgp")
def multiply_scaled(wave, ins):
    """Lane l holds the scale of block l // 16 of row l % 16, in the byte that op_sel names."""
    get = ins.modifiers.get
    low, high = get("op_sel", (0, 0)), ins.modifiers["op_sel_hi"]
    a, b = (
        _scaled_operand(
            wave, ins.operands[1 + i], get(name, FP8), ins.operands[4 + i], low[i] + 2 * high[i]
        )
        for i, name in enumerate(("cbsz", "blgp"))
    )
    _accumulate(wave, ins, a, b)
