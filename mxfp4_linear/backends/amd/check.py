"""The check at load: each kernel family runs once on the user's GPU, and must be exactly right.

These kernels have been executed only in emulation, and a new compiler or aiter can break them.
"""

import importlib.metadata
import importlib.util
import sys
from dataclasses import replace

import torch
import triton

from mxfp4_linear import reference
from mxfp4_linear.backends.amd import launches
from mxfp4_linear.backends.base import EVERY_PATH
from mxfp4_linear.notices import warn_once
from mxfp4_linear.packed import LayerSpec, PackedWeight
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd import asm, tiles
from mxfp4_linear.planning.amd.chips import ASM, DECODE, HARDWARE_CONVERSION, PREFILL, Chip
from weight_tools import codec
from weight_tools.layouts import aiter

# Partial tiles in every direction, and three steps of K to split unevenly.
_M, _N, _K = 35, 160, 736
_GUARD_ROWS = 32


def failures(chip: Chip, device: torch.device, activations: str) -> frozenset[str]:
    """The paths and features to do without. Each gets one warning."""
    problem = Problem(_M, _N, _K, activations, bias_dtype="bfloat16")
    is_scaled = chip.multiplies(problem) != "bf16"
    decode, prefill = (
        next(tile for tile in tiles.TILES[chip.multiplies(problem)] if tile.path == path)
        for path in (DECODE, PREFILL)
    )
    plans = [replace(decode, split_k=2, fused=is_scaled), prefill]
    missing = set()
    if is_scaled and asm.allows(problem, asm.PLANS[0]):
        if importlib.util.find_spec("aiter"):
            plans.append(asm.PLANS[0])
        else:
            warn_once(f"AMD's aiter is not installed, so {PREFILL} runs in place of {ASM}")
            missing.add(ASM)

    def faults(problem: Problem) -> dict[str, str]:
        return {p.path: fault for p in plans if (fault := _fault(problem, p, chip, device))}

    found = faults(problem)
    if found and is_scaled:
        in_software = faults(replace(problem, unavailable=frozenset({HARDWARE_CONVERSION})))
        if cured := found.keys() - in_software.keys():
            found = {HARDWARE_CONVERSION: found[min(cured)], **in_software}
    for name, fault in found.items():
        instead = "a software quantizer" if name == HARDWARE_CONVERSION else "the next best path"
        warn_once(
            f"{name} failed its check with {activations} activations ({fault}), so {instead} "
            f"runs in its place. Please report this: {versions()}"
        )
    if {DECODE, PREFILL} <= found.keys():
        missing.add(EVERY_PATH)
    return frozenset(missing | found.keys())


def _fault(problem: Problem, plan: Plan, chip: Chip, device: torch.device) -> str | None:
    """What went wrong, if anything."""
    x, weight, bias = _exact_operands()
    values = codec.dequantize(weight)
    if plan.path == ASM:  # it rounds before the bias too
        expected = reference.linear(x, values, None, problem.activations) + bias
    else:
        expected = reference.linear(x, values, bias, problem.activations)
    codes, scales = aiter.shuffle(weight.to(device))
    spec = LayerSpec(_N, _K, chip.family, problem.activations, False)
    out = torch.full((_M + _GUARD_ROWS, _N), torch.nan, dtype=x.dtype, device=device)
    try:
        with torch.cuda.device_of(out):
            run = launches.runner(problem, plan, chip)
            run(x.to(device), PackedWeight(codes, scales, bias.to(device), None, spec), out[:_M])
        result, guard = out.cpu().split([_M, _GUARD_ROWS])
    except Exception as error:  # from a compiler, a build or a launch: the caller reports it
        return f"{type(error).__name__}: {str(error).strip()[-300:]}"
    if not guard.isnan().all():
        return "it wrote past its output"
    wrong = int((result != expected).sum())
    return f"{wrong} of {result.numel()} results are wrong" if wrong else None


def _exact_operands() -> tuple[torch.Tensor, codec.MXFP4Tensor, torch.Tensor]:
    """Small integers under small scales, whose fp32 sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu")

    blocks = _K // codec.BLOCK
    x = integers(-63, 64, _M, blocks, codec.BLOCK) * integers(1, 5, _M, blocks, 1)
    codes, scales = integers(0, 256, _N, _K // 2), integers(126, 129, _N, blocks)
    weight = codec.MXFP4Tensor(codes.byte(), scales.byte(), torch.Size((_N, _K)))
    return x.flatten(1).bfloat16(), weight, integers(-4096, 4096, _N).bfloat16()


def versions() -> str:
    ours = f"torch {torch.__version__}, ROCm {torch.version.hip}, Triton {triton.__version__}"
    if "aiter" not in sys.modules:
        return ours
    packages = importlib.metadata.packages_distributions().get("aiter", [])
    found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{ours}, {found or 'aiter of an unknown version'}"
