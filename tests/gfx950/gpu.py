"""An emulated GPU: runs code objects on CPU tensors, under both schedules, and keeps a log."""

import struct
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.gfx950 import interpreter
from tests.gfx950.interpreter import CodeObject, Fault, Memory, Stats

LDS_BYTES = {"gfx950": interpreter.LDS_LIMIT, "gfx942": 64 * 1024}
COMPUTE_UNITS = {"gfx950": 256, "gfx942": 304}


@dataclass
class Launch:
    name: str
    code: CodeObject
    grid: tuple[int, int, int]
    threads: int
    lds_bytes: int = 0
    constants: dict = field(default_factory=dict)
    stats: Stats = field(default_factory=Stats)

    @property
    def is_gemm(self):
        return self.name.startswith(("decode", "prefill", "generic", "aiter", "_gemm"))

    @property
    def is_gluon(self):
        return "TILE" in self.constants

    @property
    def opcodes(self):
        return {instruction.opcode for instruction in self.code.reachable}


@dataclass
class Gpu:
    arch: str = "gfx950"
    launches: list[Launch] = field(default_factory=list)
    tamper: object = None  # Launch -> CodeObject: plants a deliberate fault
    sample: object = None  # Launch -> how many workgroups to run at each end of it, or None for all
    partitions: int = 1  # it is one of so many parts of a whole GPU

    @property
    def units(self):
        return COMPUTE_UNITS[self.arch] // self.partitions

    def run(self, launch, arguments):
        """`arguments` holds (name, struct format, value); a tensor is passed as its address."""
        self.launches.append(launch)
        sample = self.sample(launch) if self.sample else None
        if sample == 0:
            return
        code = self.tamper(launch) if self.tamper else launch.code
        buffers = {name: _bytes_of(value) for name, _, value in arguments if torch.is_tensor(value)}

        def run_schedule(late):
            memory = Memory(dry=late)
            values = [
                memory.add(name, buffers[name]) if name in buffers else value
                for name, _, value in arguments
            ]
            kernarg = struct.pack("@" + "".join(form for _, form, _ in arguments), *values)
            interpreter.launch(
                code, memory, kernarg, launch.grid, launch.threads, launch.lds_bytes, late, sample
            )
            return memory

        late_results = run_schedule(late=True).copies
        launch.stats = run_schedule(late=False).stats
        for name in late_results.keys() | launch.stats.bytes_written.keys():
            if not np.array_equal(buffers[name], late_results.get(name)):
                raise Fault(f"the two schedules of {launch.name} disagree on {name}")


def _bytes_of(tensor):
    """From a tensor's first element to its last, in place. The rest of its storage is barred."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.detach().as_strided((extent,), (1,)).view(torch.uint8).numpy()
