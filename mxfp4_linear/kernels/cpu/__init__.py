"""The native CPU kernel: compiled once for this machine's instruction set, and cached."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from mxfp4_linear.notices import warn_once

SOURCES = Path(__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# The bf16 instructions are chosen at run time, so this build also suits CPUs without them.
_FLAGS = {"AVX2": _AVX2, "AVX512": [*_AVX2, *(f"-mavx512{x}" for x in ("f", "bw", "vl", "bf16"))]}
_COMMON_FLAGS = ["-O3", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off"]

DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
ROUNDINGS = {"bf16": 0, "mxfp4": 1, "mxfp8": 2}
KINDS = {"none": 0, "relu2": 1, "silu": 2, "swiglu_oai": 2, "gelu_tanh": 3}
CHUNK_STEPS = 128
MIN_UNIT_SCALE, MAX_UNIT_SCALE = 26, 152  # the scale bytes that the loop for few rows takes
REPEATED, TILED = 1, 2  # the bits of what a call returns: gemm.c's `Detour`


class Unavailable(Exception):
    """Why the native kernel cannot run here."""


class Gemm(ctypes.Structure):
    """The arguments of `mxfp4_gemm`, as gemm.c declares them."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "bias", "codes", "scales")),
        *((name, ctypes.c_void_p) for name in ("matrices", "out", "operands")),
        *((name, ctypes.c_int64) for name in ("m", "n", "k")),
        *((name, ctypes.c_int64) for name in ("transform_block", "matrix_stride")),
        *((name, ctypes.c_int64) for name in ("dtype", "bias_dtype", "rounding", "threads")),
        *((name, ctypes.c_int64) for name in ("features", "pairs_per_row", "kind")),
        *((name, ctypes.c_float) for name in ("alpha", "beta", "limit")),
    )


class Route(ctypes.Structure):
    """The last argument of `mxfp4_experts`, as schedule.h declares it."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("ids", "map", "weights", "out", "scratch")),
        *((name, ctypes.c_int64) for name in ("tokens", "top_k", "experts", "named")),
    )


@cache
def load(instruction_set: str) -> ctypes.CDLL:
    """The library for an instruction set, named as `torch.backends.cpu` names them."""
    if instruction_set not in _FLAGS:
        raise Unavailable("this CPU has no AVX2")
    flags = [*_COMMON_FLAGS, *_FLAGS[instruction_set]]
    digest = hashlib.sha256(repr((flags, platform.libc_ver())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"gemm-{digest.hexdigest()[:16]}"
    try:
        library = _load_or_build(name, flags)
    except OSError as error:
        raise Unavailable(
            f"{error}; it needs a C compiler (cc, or $CC) and a writable $XDG_CACHE_HOME"
        ) from error
    library.mxfp4_gemm.argtypes = [ctypes.POINTER(Gemm)]
    library.mxfp4_experts.argtypes = [*map(ctypes.POINTER, (Gemm, Gemm, Route))]
    return library


def _load_or_build(name: str, flags: list[str]) -> ctypes.CDLL:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mxfp4_linear")
        # Loading a damaged library kills the process, so its name ends in its checksum.
        for path in folder.glob(f"{name}-*.so"):
            if path.stem == f"{name}-{_checksum(path)}":
                return ctypes.CDLL(str(path))
        folder.mkdir(parents=True, exist_ok=True)
        workshop = tempfile.TemporaryDirectory(dir=folder)
    except (OSError, RuntimeError) as error:  # the latter when there is no home
        warn_once(f"the CPU kernel is compiled on every start: set $XDG_CACHE_HOME ({error})")
        with tempfile.TemporaryDirectory() as private:
            return ctypes.CDLL(str(_build(flags, Path(private))))
    # No lock: each process builds its own copy and renames it into place, so none waits for one
    # that has died.
    with workshop:
        built = _build(flags, Path(workshop.name))
        return ctypes.CDLL(str(built.replace(folder / f"{name}-{_checksum(built)}.so")))


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _build(flags: list[str], folder: Path) -> Path:
    compiler, built = shlex.split(os.environ.get("CC") or "cc"), folder / "gemm.so"
    command = [*compiler, *flags, str(SOURCES / "gemm.c"), "-lm", "-o", str(built)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Unavailable(f"{compiler[0]} could not build it: {result.stderr.strip()[-500:]}")
    return built
