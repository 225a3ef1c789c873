"""Compile a plan through the backend's real runner, and say what is wrong with the machine code."""

import inspect

import torch

from mxfp4_linear import backends
from mxfp4_linear.kernels.amd.layout import load_codes
from mxfp4_linear.packed import PackedWeight
from mxfp4_linear.planning.amd.chips import DECODE
from mxfp4_linear.planning.devices import family_named
from tests.gfx950.emulation import compiling
from tests.gfx950.hazards import hazards

SCALED_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"


def compile_plan(arch, problem, plan, transform=None):
    """The launches of one call. Nothing runs, so any tensors of the right types will do."""
    x = torch.empty(1, 16, dtype=getattr(torch, problem.dtype))
    packed = torch.empty(1, 16, dtype=torch.uint8)
    bias = x[0] if problem.bias_dtype else None
    with compiling(arch) as gpu:
        run = backends.backend_of(family_named(arch)).runner(problem, plan)
        run(x, PackedWeight(packed, packed, bias, transform, None), x)
    return gpu.launches


def weight_loads(launch):
    """The opcodes of the loads that the compiler traces back to `load_codes`."""
    lines, first = inspect.getsourcelines(load_codes.fn)
    places = {("layout.py", first + i) for i in range(len(lines))}
    traced = {i.opcode for i in launch.code.reachable if i.source in places}
    return {opcode for opcode in traced if opcode.startswith(("buffer_load", "global_load"))}


def defects(arch, problem, plan, transform=None):
    """A kernel that needs more LDS than the chip has is refused by Triton, with an exception."""
    found = []
    for launch in compile_plan(arch, problem, plan, transform):
        if launch.code.spills or launch.code.scratch_bytes:
            found.append(f"{launch.name} spills {launch.code.spills} registers")
        found += hazards(launch.code.reachable)
        if launch.name != "gemm_kernel":
            continue
        is_scaled = launch.constants["FORM"].activations != "bf16"
        if is_scaled and SCALED_MFMA not in launch.opcodes:
            found.append("no scaled MFMA")
        if not any(opcode.startswith("v_mfma") for opcode in launch.opcodes):
            found.append("no MFMA")
        # Weight-only prefill is bound by its matrix cores, and Triton 3.9 gives it narrow loads.
        if (is_scaled or plan.path == DECODE) and weight_loads(launch) != {"buffer_load_dwordx4"}:
            found.append(f"weights are loaded by {weight_loads(launch)}")
    return found
