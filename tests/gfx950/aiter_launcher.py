"""Stands in for aiter's host code, which needs ROCm. The kernels that it launches are aiter's own.

It does what `gemm_a4w4_asm` does in csrc/py_itfs_cu/asm_gemm_a4w4.cu at commit e4048607a535.
"""

import csv
import types
from functools import cache
from importlib.machinery import ModuleSpec

import torch

from tests.gfx950 import downloads, interpreter
from tests.gfx950.gpu import Launch

UNSET = 0xFFFFFFFF  # a slot that aiter leaves uninitialised


@cache
def listed_kernels():
    with open(downloads.aiter_tiles() / "f4gemm_bf16_per1x32Fp4.csv") as listing:
        return {row["knl_name"]: row for row in csv.DictReader(listing)}


@cache
def _code_object(file_name):
    binary = (downloads.aiter_tiles() / file_name).read_bytes()
    return interpreter.load(binary, objdump=downloads.objdump())


def module_for(gpu):
    def gemm_a4w4_asm(
        A,
        B,
        A_scale,
        B_scale,
        out,
        kernelName="",
        bias=None,
        alpha=1.0,
        beta=0.0,
        bpreshuffle=True,
        log2_k_split=None,
    ):
        assert A.dtype in (torch.uint8, torch.float4_e2m1fn_x2) and out.dtype == torch.bfloat16
        assert not log2_k_split, "split-K sums with bf16 atomics"
        kernel = listed_kernels()[kernelName]
        m, n, k = len(A), len(B), 2 * A.shape[1]
        slots = {
            "out": out,
            "bias": 0 if bias is None else bias,
            "A": A,
            "B": B,
            "alpha": float(alpha),
            "beta": float(beta),
            "D0": UNSET,
            "D1": UNSET,
            "C0": out.stride(0),
            "C1": UNSET,
            "A0": 2 * A.stride(0),
            "A1": UNSET,
            "B0": 2 * B.stride(0),
            "B1": UNSET,
            "M": m,
            "N": n,
            "K": k,
            "A_scale": A_scale,
            "B_scale": B_scale,
            "SA0": A_scale.stride(0),
            "SA1": UNSET,
            "SB0": B_scale.stride(0),
            "SB1": UNSET,
            "log2_k_split": 0,
        }
        # Each argument has a slot of 16 bytes.
        arguments = [(s, "f12x" if isinstance(v, float) else "Q8x", v) for s, v in slots.items()]
        rows, columns = int(kernel["tile_m"]), int(kernel["tile_n"])
        grid = -(-n // columns), -(-m // rows), 1
        code = _code_object(kernel["co_name"])
        gpu.run(Launch(f"aiter_{rows}x{columns}", code, grid, threads=256), arguments)
        return out

    module = types.ModuleType("aiter")
    module.__spec__ = ModuleSpec("aiter", None)
    module.gemm_a4w4_asm = gemm_a4w4_asm
    return module
