"""Executes gfx950 and gfx942 machine code on the CPU. It knows nothing of Triton or of MXFP4Linear.

`code_object` and `assembly` load a kernel, `launch` schedules its waves, `wave` and `memory` hold
the state, and `instructions` says what each instruction does.
"""

from .assembly import parse_instruction
from .code_object import CodeObject, load
from .errors import Fault, Unsupported
from .launch import LDS_LIMIT, launch
from .memory import Memory, Stats

__all__ = [
    "LDS_LIMIT",
    "CodeObject",
    "Fault",
    "Memory",
    "Stats",
    "Unsupported",
    "launch",
    "load",
    "parse_instruction",
]
