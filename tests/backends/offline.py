"""Compile a layer's NVIDIA kernels on a machine with no GPU, through its backend's real runner."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from mxfp4_linear.backends import backend_of
from mxfp4_linear.backends.launch import compile_only
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight, Route
from mxfp4_linear.planning import Problem, hopper
from mxfp4_linear.planning.devices import family_named

MULTIPLIES = {
    hopper.DECODE: "HMMA",
    hopper.STREAM: "HMMA",
    hopper.PIPELINE: "HGMMA",
    hopper.FP8: "QGMMA",
}


class CompilingDriver:
    def __init__(self, capability):
        self.capability, self.utils = capability, self

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132}

    def get_current_device(self):
        return f"offline sm{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling_for(capability=90):
    """Yields the list of kernels that the code inside compiles. None of them runs."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(CompilingDriver(capability))
    try:
        with compile_only() as kernels:
            yield kernels
    finally:
        driver.set_active(before)


def compile_plan(problem, plan, family="sm90", capability=90, transform=None):
    dtype = getattr(torch, problem.dtype)
    words = torch.empty(16, dtype=torch.int32 if family == "sm90" else torch.uint8)
    bias = problem.bias_dtype and torch.empty(problem.n, dtype=getattr(torch, problem.bias_dtype))
    x, out = (torch.empty(problem.m, width, dtype=dtype) for width in (problem.k, problem.n))
    with compiling_for(capability) as kernels:
        run = backend_of(family_named(family)).runner(problem, plan)
        run(x, PackedWeight(words, words, bias, transform, None), out)
    return kernels


def compile_experts(problem, plan, family="sm90", capability=90, bias=False):
    """The kernels of one call. Nothing runs, so any tensors of the right types will do."""
    x, ids = (
        torch.empty(16, dtype=getattr(torch, problem.dtype)),
        torch.empty(16, dtype=torch.int32),
    )
    words = ids if family == "sm90" else ids.byte()
    weight = PackedWeight(words, words, x if bias else None, None, None)
    expert_map = ids if problem.routing.named > problem.routing.experts else None
    with compiling_for(capability) as kernels:
        run = backend_of(family_named(family)).experts_runner(problem, plan)
        experts = PackedExperts(weight, weight, problem.nonlinearity)
        run(x, Route(ids, x.float(), expert_map), experts, x)
    return kernels


def can_split(tile):
    plan = replace(tile, split_k=2, stages=hopper.STAGES[tile.path][0])
    return hopper.allows(Problem(1, 64, 4096), plan)


def activations_for(tile):
    return "mxfp8" if tile.path == hopper.FP8 else "bf16"


def tile_name(tile):
    return f"{tile.path}-{tile.block_m}x{tile.block_n}x{tile.block_k}-{tile.warps}"


def _cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True)


def resources(kernel):
    """Such as {"REG": 64, "STACK": 0}. A stack means spills."""
    return {
        name: int(n) for name, n in re.findall(r"(\w+):(\d+)", _cuobjdump(kernel, "-res-usage"))
    }


def machine_code(kernel):
    return _cuobjdump(kernel, "-sass")


def main_loop(kernel):
    """The machine instructions of the innermost loop that multiplies."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]+);", machine_code(kernel))
    code = [(int(address, 16), text.strip()) for address, text in lines]
    jumps = [(int(text.split()[-1], 16), at) for at, text in code if text.startswith("BRA ")]
    loops = [[text for at, text in code if first <= at <= last] for first, last in jumps]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)
