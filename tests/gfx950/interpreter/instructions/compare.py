"""Vector comparisons, which write a bit for each lane."""

import numpy as np

from .formats import F, S, from_f16
from .registry import COMPARISONS, handles
from .vector import SDWA, low16, sources


def compare(wave, ins, read, relation, half=False):
    wave.set_lane_mask(ins.operands[0], relation(*map(read, sources(wave, ins, half))))


def compare64(wave, ins, dtype, relation):
    a, b = (wave.vector64(operand).view(dtype) for operand in ins.operands[1:])
    wave.set_lane_mask(ins.operands[0], relation(a, b))


INTEGER_READERS = {
    "u32": lambda x: x,
    "i32": lambda x: x.view(S),
    "u16": low16,
    "i16": lambda x: low16(x.view(S)),
}
for name, relation in COMPARISONS.items():
    for suffix, read in INTEGER_READERS.items():
        handles(f"v_cmp_{name}_{suffix}", SDWA, read=read, relation=relation)(compare)
    handles(f"v_cmp_{name}_i64", dtype=np.int64, relation=relation)(compare64)
    handles(f"v_cmp_{name}_u64", dtype=np.uint64, relation=relation)(compare64)

# With a NaN, these are false and their negations true.
ORDERED = {name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")}
ORDERED |= {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a <= b) | (a > b)}
for name, relation in ORDERED.items():
    negation = "u" if name == "o" else f"n{name}"
    for label, holds in (name, relation), (negation, lambda a, b, r=relation: ~r(a, b)):
        handles(f"v_cmp_{label}_f32", SDWA, read=lambda x: x.view(F), relation=holds)(compare)
        handles(f"v_cmp_{label}_f16", SDWA, read=from_f16, relation=holds, half=True)(compare)


@handles("v_cmp_class_f32")
def classify(wave, ins):
    """Mask bits: signalling and quiet NaN, then infinity, normal, denormal and zero from - to +."""
    word, mask = sources(wave, ins)
    rank = np.searchsorted([1, 0x00800000, 0x7F800000], word & 0x7FFFFFFF, side="right")
    bit = np.where(np.isnan(word.view(F)), word >> 22 & 1, np.where(word >> 31, 5 - rank, 6 + rank))
    wave.set_lane_mask(ins.operands[0], mask >> bit & 1 == 1)
