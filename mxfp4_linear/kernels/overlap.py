"""Programmatic dependent launch (PDL), by which a Hopper kernel starts before the last one ends.

A kernel launched so must wait before it reads or writes anything. Without PDL these are no-ops.
"""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(pointers, PDL: tl.constexpr):
    """Ask L2 for these addresses. It is coherent, so this needs no wait."""
    if PDL:
        asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(asm, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_kernel_start(PDL: tl.constexpr):
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
