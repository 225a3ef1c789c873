"""Moving data between the lanes of a wave."""

import numpy as np

from ..errors import Unsupported
from ..wave import LANE
from .registry import handles

# DPP takes the first source from another lane. Name: that lane, or -1 for none. A row is 16 lanes.
DPP_PATTERNS = {
    "quad_perm": lambda order: LANE - LANE % 4 + np.array(order)[LANE % 4],
    "row_shl": lambda n: np.where(LANE % 16 + n < 16, LANE + n, -1),
    "row_shr": lambda n: np.where(n <= LANE % 16, LANE - n, -1),
    "row_ror": lambda n: LANE - LANE % 16 + (LANE - n) % 16,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda last: LANE - LANE % (last + 1) - 1,
}
DPP = " ".join(DPP_PATTERNS) + " row_mask bank_mask bound_ctrl"


def apply_dpp(wave, modifiers, source):
    """(the shuffled source, the lanes that write a result)"""
    (pattern,) = modifiers.keys() & DPP_PATTERNS
    origin = DPP_PATTERNS[pattern](modifiers[pattern])
    valid = (origin >= 0) & wave.active[:, origin]
    enabled = modifiers["row_mask"] >> (LANE // 16) & modifiers["bank_mask"] >> (LANE // 4 % 4) & 1
    writes = wave.active & (enabled == 1) & (valid | ("bound_ctrl" in modifiers))
    return np.where(valid, source[:, origin], 0), writes


@handles("v_readfirstlane_b32")
@handles("v_readlane_b32")
def read_lane(wave, ins):
    destination, source, *named = ins.operands
    lane = wave.scalar(named[0]) & 63 if named else wave.active.argmax(axis=1)
    wave.set_scalar(destination, wave.vector(source)[np.arange(wave.groups), lane])


@handles("v_permlane16_swap_b32", width=16)
@handles("v_permlane32_swap_b32", width=32)
def swap_lanes(wave, ins, width):
    """Odd blocks of `width` lanes in the first register trade with even blocks in the second."""
    if not wave.active.all():
        raise Unsupported("lane swap with inactive lanes")
    a, b = (wave.vector(operand)[:, LANE ^ width] for operand in ins.operands)
    wave.set_vectors(ins.operands[0], b, LANE & width != 0)
    wave.set_vectors(ins.operands[1], a, LANE & width == 0)
