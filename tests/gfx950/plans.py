"""Short ways to name plans in tests."""

from dataclasses import replace

from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL


def asm(rows=32, columns=128):
    return Plan(ASM, rows, columns, 256)


def decode(**changes):
    return replace(Plan(DECODE, 16, 32, 256, 1, 4, 2), **changes)


def prefill(operand="mxfp4", **changes):
    """`operand` is what reaches the matrix cores."""
    return replace(Plan(PREFILL, 64, 128, 128 if operand == "bf16" else 256, 1, 4, 2), **changes)


def generic_decode(path=DECODE, **changes):
    return replace(Plan(path, 16, 128, 256, 1, 4, 1), **changes)


def generic_prefill(path=PREFILL, **changes):
    return replace(Plan(path, 64, 64, 128, 1, 4, 2), **changes)


def every_form(activations, arch="gfx950"):
    """One plan for each way from x to y."""
    if arch == "gfx942":
        return [generic_decode(split_k=2), generic_prefill()]
    forms = [decode(split_k=2), prefill(activations)]
    if activations != "bf16":
        forms.append(decode(block_m=4, block_k=512, fused=True))
    return [*forms, asm()] if activations == "mxfp4" else forms


def label(value):
    """A test's name for a plan, or None to leave the naming of other values to pytest."""
    if not isinstance(value, Plan):
        return None
    return f"{value.name}-split{value.split_k}"
