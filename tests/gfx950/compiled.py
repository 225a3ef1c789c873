"""Compile a plan through the backend's real runner, and say what is wrong with the machine code."""

import inspect
from pathlib import Path

import torch

from mxfp4_linear import backends
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.kernels.amd import layout, operands
from mxfp4_linear.planning.amd.chips import ASM
from mxfp4_linear.planning.devices import family_named
from tests.gfx950.emulation import compiling
from tests.gfx950.hazards import hazards

SCALED_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"


def compile_plan(arch, problem, plan, transform=None):
    """The launches of one call. Nothing runs, so any tensors of the right types will do."""
    x = torch.empty(1, 16, dtype=getattr(torch, problem.dtype))
    packed = torch.empty(1, 16, dtype=torch.uint8)
    bias = x[0] if problem.bias_dtype else None
    out = x.new_empty(problem.m, problem.n) if plan.path == ASM else x  # whose runner views it
    with compiling(arch) as gpu:
        run = backends.backend_of(family_named(arch)).runner(problem, plan)
        run(x, PackedWeight(packed, packed, bias, transform, None), out)
    return gpu.launches


def weight_loads(launch):
    """The opcodes of the loads that the compiler traces back to either `load_codes`."""
    places = set()
    for module in layout, operands:
        lines, first = inspect.getsourcelines(module.load_codes.fn)
        places |= {(Path(module.__file__).name, first + i) for i in range(len(lines))}
    traced = {i.opcode for i in launch.code.reachable if i.source in places}
    return {opcode for opcode in traced if opcode.startswith(("buffer_load", "global_load"))}


def defects_of(launch):
    found = []
    if launch.code.spills or launch.code.scratch_bytes:
        found.append(f"{launch.name} spills {launch.code.spills} registers")
    form = launch.constants.get("FORM")
    if not launch.is_gluon:  # there the compiler knows the conversions, and pads them itself
        found += hazards(launch.code.reachable)
    if form is None:
        return found
    wanted = SCALED_MFMA if launch.is_gluon and form.activations != "bf16" else "v_mfma"
    if not any(opcode.startswith(wanted) for opcode in launch.opcodes):
        found.append(f"no {wanted}")
    # The generic prefill is bound by its matrix cores, and Triton 3.9 gives it narrow loads.
    widths = {opcode.rpartition("_")[2] for opcode in weight_loads(launch)}
    if (launch.is_gluon or form.streams) and widths != {"dwordx4"}:
        found.append(f"weights are loaded by {weight_loads(launch)}")
    return found


def defects(arch, problem, plan, transform=None):
    """A kernel that needs more LDS than the chip has is refused by Triton, with an exception."""
    launches = compile_plan(arch, problem, plan, transform)
    return [defect for launch in launches for defect in defects_of(launch)]
