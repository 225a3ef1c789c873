"""Short ways to name plans in tests."""

from dataclasses import replace

from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL


def asm(rows=32, columns=128):
    return Plan(ASM, rows, columns, 256)


def decode(operand="mxfp4", **changes):
    """`operand` is what reaches the matrix cores."""
    return replace(Plan(DECODE, 16, 128, 256, 1, 4, 1 if operand == "bf16" else 2), **changes)


def prefill(operand="mxfp4", **changes):
    return replace(Plan(PREFILL, 64, 64, 128 if operand == "bf16" else 256, 1, 4, 2), **changes)


def every_form(operand):
    """One plan for each way from x to y."""
    forms = [decode(operand, split_k=2), prefill(operand)]
    if operand != "bf16":
        forms.append(decode(fused=True))
    return [*forms, asm()] if operand == "mxfp4" else forms


def label(value):
    """A test's name for a plan, or None to leave the naming of other values to pytest."""
    if not isinstance(value, Plan):
        return None
    tile = f"{value.block_m}x{value.block_n}x{value.block_k}"
    return f"{value.path}-{tile}-split{value.split_k}{'-fused' if value.fused else ''}"
