"""A Triton driver for an emulated GPU: Triton specializes and compiles as it would on hardware."""

from functools import cache
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from tests.gfx950 import interpreter
from tests.gfx950.gpu import LDS_BYTES, Launch
from tests.gfx950.interpreter import code_object

STRUCT_FORMATS = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
SCRATCH_POINTERS = [("global scratch", "Q", 0), ("profile scratch", "Q", 0)]


class Launcher:
    def __init__(self, source, metadata):
        self.source, self.metadata = source, metadata

    def __call__(self, x, y, z, stream, function, packed, about, on_enter, on_exit, *values):
        arguments, constants = [], {}
        for (name, kind), value in zip(self.source.signature.items(), values, strict=True):
            if kind == "constexpr":
                constants[name] = value
            else:
                arguments.append((name, "Q" if kind[0] == "*" else STRUCT_FORMATS[kind], value))
        metadata = self.metadata
        code = _load(function, metadata.hash)
        threads = 64 * metadata.num_warps
        launch = Launch(metadata.name, code, (x, y, z), threads, metadata.shared, constants)
        # The runtime appends the grid, a workgroup's size, and the size of a partial one.
        hidden = zip("IIIHHHHHH", (x, y, z, threads, 1, 1, 0, 0, 0), strict=True)
        arguments += SCRATCH_POINTERS + [("hidden", form, value) for form, value in hidden]
        triton.runtime.driver.active.gpu.run(launch, arguments)


@cache
def _load(binary, key):
    """Triton's cache holds the assembly beside the binary, which spares a disassembler."""
    (assembly,) = Path(triton.runtime.cache.get_cache_manager(key).cache_dir).glob("*.amdgcn")
    return interpreter.load(binary, assembly=assembly.read_text())


class Driver:
    launcher_cls = Launcher

    def __init__(self, gpu):
        self.gpu, self.utils = gpu, self

    def get_current_device(self):
        return self.gpu.arch  # Triton keeps its compiled kernels by this key

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("hip", self.gpu.arch, 64)

    def get_device_properties(self, device):
        return {"max_shared_mem": LDS_BYTES[device], "multiprocessor_count": self.gpu.units}

    def load_binary(self, name, binary, lds_bytes, device):
        """(module, function, registers, spills, most threads)"""
        counts = (code_object.metadata(binary, f".vgpr_{key}") for key in ("count", "spill_count"))
        return binary, binary, *counts, 1024

    def unload_module(self, module):
        pass
