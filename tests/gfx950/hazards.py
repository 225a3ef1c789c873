"""Wait states around our inline conversions, where the compiler may leave them out.

The hardware does not stall between a matrix instruction and a vector instruction that share a
register; the compiler pads the distance. It cannot see into inline assembly, and the interpreter
has no clock, so the distances are checked here, in program order.
"""

INLINE = ("v_cvt_scalef32_pk_fp4", "v_cvt_scalef32_pk_fp8")
AFTER_MATRIX = 12  # what the longest 16 x 16 instruction needs before its registers are touched
BEFORE_READ = 2  # from a vector write to a matrix or cross-lane instruction that reads it


def hazards(instructions):
    """Each pair of instructions that stand too close, as text."""
    found = []
    for index, inline in enumerate(instructions):
        if not inline.opcode.startswith(INLINE):
            continue
        written, used = _registers(inline.operands[:1]), _registers(inline.operands)
        for earlier in _within(reversed(instructions[:index]), AFTER_MATRIX):
            if earlier.opcode.startswith("v_mfma") and (
                used & _registers(earlier.operands[:1])
                or written & _registers(earlier.operands[3:4])
            ):
                found.append(f"`{inline.text}` follows `{earlier.text}` too closely")
        for later in _within(instructions[index + 1 :], BEFORE_READ):
            is_early = later.encoding == "dpp" or later.opcode.startswith(("v_mfma", "v_permlane"))
            if is_early and written & _registers(later.operands):
                found.append(f"`{later.text}` follows `{inline.text}` too closely")
    return found


def _within(instructions, wait_states):
    for instruction in instructions:
        if wait_states <= 0:
            return
        yield instruction
        wait_states -= 1 + (instruction.operands[0].value if instruction.opcode == "s_nop" else 0)


def _registers(operands):
    return {o.value + i for o in operands if o.kind == "v" for i in range(o.count)}
