"""Deliberate faults in machine code, as functions to pass to `emulated(tamper=...)`."""

import re
from dataclasses import replace

from tests.gfx950.interpreter import parse_instruction


def rewriting(pattern, replacement, where=lambda launch: True):
    """Substitute in the text of each instruction of the launches chosen by `where`."""

    def tamper(launch):
        if not where(launch):
            return launch.code
        instructions = [
            parse_instruction(re.sub(pattern, replacement, i.text))
            if re.search(pattern, i.text)
            else i
            for i in launch.code.instructions
        ]
        return replace(launch.code, instructions=instructions)

    return tamper


def dropping(pattern, where=lambda launch: True):
    return rewriting(f"^{pattern}.*", "s_nop 0", where)


def misreading_scales(where=lambda launch: True):
    """Every scaled MFMA takes its scales from the upper half of their words."""
    return rewriting(r"^(v_mfma_scale.*op_sel_hi):\[\d,\d", r"\1:[1,1", where)
