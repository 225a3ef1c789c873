"""Programmatic dependent launch (PDL), by which a Hopper kernel starts before the last one ends.

A kernel launched so must wait before it reads or writes anything. Without PDL both are no-ops.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start(PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
