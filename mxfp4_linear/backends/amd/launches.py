"""The launches of one call: quantize or stage the activations, multiply, and sum the splits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from mxfp4_linear.backends import experts, steps
from mxfp4_linear.backends.amd import asm
from mxfp4_linear.backends.base import Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.gemm import EXPERT_KERNELS, Form, gemm_kernel
from mxfp4_linear.kernels.amd.quantize import quantize_kernel
from mxfp4_linear.packed import PackedWeight
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM, DECODE, HARDWARE_CONVERSION, Chip, padded_k
from mxfp4_linear.planning.amd.tiles import ELEMENT_BYTES
from mxfp4_linear.planning.experts_problem import Projection
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.codec import BLOCK
from weight_tools.layouts import aiter, plain

_QUANTIZE_ROWS = 16


def runner(problem: Problem, plan: Plan, chip: Chip) -> Runner:
    prepare = _preparer(problem, plan, chip)
    gemm = asm.gemm(problem, plan) if plan.path == ASM else _triton_gemm(problem, plan, chip)
    return lambda x, w, out: gemm(prepare(x, w.transform), w.codes, w.scales, w.bias, out)


def feed(problem: Problem, plan: Plan, chip: Chip) -> Feed:
    """The GEMM of `plan` on activations made beforehand, whether or not the plan is fused."""
    if plan.path == ASM:
        return _quantized_feed(problem, asm.gemm(problem, plan))
    gemm = _triton_gemm(problem, plan, chip)
    if chip.multiplies(problem) == "bf16":
        return steps.bf16_feed(problem, lambda x, *rest: gemm((x, None, None), *rest))
    return _quantized_feed(problem, lambda x, *rest: gemm((*x, None), *rest))


def quantizer(problem: Problem) -> Callable[[Tensor, Tensor | None, Tensor, Tensor], None]:
    """f(x, transform, codes, scales) fills the last two."""
    block_k = 128 if problem.transform_block > BLOCK else 256  # so that the matrices fit
    grid = padded_k(problem) // block_k, ceil_div(problem.m, _QUANTIZE_ROWS)
    constants = {"K": problem.k, "ACTIVATIONS": problem.activations, "G": problem.transform_block}
    constants |= {"HARDWARE": _converts_in_hardware(problem), "BM": _QUANTIZE_ROWS, "BK": block_k}
    kernels = [
        Kernel(quantize_kernel, grid, PER_BLOCK=per_block, **constants, **_compiler_options())
        for per_block in (False, True)
    ]
    return lambda x, transform, codes, scales: kernels[_is_per_block(transform)](
        x, transform, codes, scales, problem.m
    )


def projector(projection: Projection, path: str, tile: Plan, chip: Chip) -> experts.Project:
    """One of the experts' two GEMMs, after whatever prepares its activations."""
    dense, prepare = projection.dense, _preparer(projection.dense, tile, chip)
    kernel = functools.partial(experts.gemm_kernel, EXPERT_KERNELS, aiter, projection, path, tile)
    kernels = [kernel(FORM=form, **_compiler_options()) for form in _forms(dense, tile, chip)]

    def project(x: Tensor, weight: PackedWeight, out: Tensor, *schedule: Tensor | None) -> None:
        activations = prepare(x, weight.transform)
        operands = *activations, *experts.operands(weight, out), *schedule
        kernels[_is_per_block(activations[2])](*operands, dense.m)

    return project


def _preparer(problem: Problem, plan: Plan, chip: Chip) -> Callable[[Tensor, Tensor | None], Any]:
    """f(x, transform) gives the activations of `_triton_gemm`."""
    if chip.multiplies(problem) == "bf16":
        stage = steps.stager(problem)
        return lambda x, transform: (stage(x, transform), None, None)
    if plan.fused:
        return lambda x, transform: (x, None, transform)
    allocate, quantize = _quantized_allocator(problem), quantizer(problem)

    def prepare(x: Tensor, transform: Tensor | None) -> Any:
        codes, scales = allocate(x)
        quantize(x, transform, codes, scales)
        return codes, scales, None

    return prepare


def _quantized_allocator(problem: Problem) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Room for the form that `kernels.amd.quantize` describes."""
    width = padded_k(problem)
    codes_shape = problem.m, int(width * ELEMENT_BYTES[problem.activations])
    scales_shape = plain.round_up(problem.m, aiter.SCALE_ROW_MULTIPLE), width // BLOCK

    def allocate(x: Tensor) -> tuple[Tensor, Tensor]:
        codes = x.new_empty(codes_shape, dtype=torch.uint8)
        return codes, codes.new_empty(scales_shape)

    return allocate


def _quantized_feed(problem: Problem, gemm: steps.Gemm) -> Feed:
    allocate, width = _quantized_allocator(problem), padded_k(problem)
    return Feed(allocate, gemm, width, converts_in_hardware=_converts_in_hardware(problem))


def _triton_gemm(problem: Problem, plan: Plan, chip: Chip) -> steps.Gemm:
    """Its activations are (x, the scales of x, the transform), each None where it has no part."""
    grid = ceil_div(problem.n, plan.block_n), ceil_div(problem.m, plan.block_m), plan.split_k
    constants = {"N": problem.n, "K": problem.k, "DECODE": plan.path == DECODE}
    constants |= {"BM": plan.block_m, "BN": plan.block_n, "BK": plan.block_k, "SPLIT": plan.split_k}
    constants |= {"num_warps": plan.warps, "num_stages": plan.stages, **_compiler_options()}
    kernels = [
        Kernel(gemm_kernel, grid, FORM=form, **constants) for form in _forms(problem, plan, chip)
    ]

    def gemm(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        kernels[_is_per_block(x[2])](*x, codes, scales, bias, out, problem.m)

    return steps.summing_splits(problem, plan, gemm)


def _forms(problem: Problem, plan: Plan, chip: Chip) -> list[Form]:
    """For a shared matrix or none, and for one matrix a block. Each compiles on first use."""
    x = chip.multiplies(problem), staged_width(problem), bf16_terms(problem)
    hardware, streams = _converts_in_hardware(problem), plan.path == DECODE
    return [Form(*x, problem.transform_block, each, hardware, streams) for each in (False, True)]


def _converts_in_hardware(problem: Problem) -> bool:
    return HARDWARE_CONVERSION not in problem.unavailable


def _is_per_block(transform: Tensor | None) -> bool:
    return transform is not None and transform.dim() == 3


def _compiler_options() -> dict[str, int]:
    return _matrix_core_options(triton.runtime.driver.active)


@functools.cache
def _matrix_core_options(driver: Any) -> dict[str, int]:
    """16 x 16 matrix instructions suit the layout. NVIDIA's compiler refuses the option."""
    return {"matrix_instr_nonkdim": 16} if driver.get_current_target().backend == "hip" else {}
