"""The launches of one call: quantize or stage the activations, multiply, and sum the splits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.amd import asm
from mxfp4_linear.backends.base import Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.gemm import gemm_kernel
from mxfp4_linear.kernels.amd.quantize import quantize_kernel
from mxfp4_linear.packed import PackedWeight
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM, DECODE, HARDWARE_CONVERSION, Chip, padded_k
from mxfp4_linear.planning.amd.tiles import ELEMENT_BYTES
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import bf16_terms, staged_width
from weight_tools.codec import BLOCK
from weight_tools.layouts import aiter, plain

_QUANTIZE_ROWS = 16


def runner(problem: Problem, plan: Plan, chip: Chip) -> Runner:
    if chip.multiplies(problem) == "bf16":
        return steps.staging_to_bf16(problem, feed(problem, plan, chip).gemm)
    if plan.fused:
        gemm = _triton_gemm(problem, plan, chip)
        return lambda x, w, out: gemm((x, None, w.transform), w.codes, w.scales, w.bias, out)
    fed, quantize = feed(problem, plan, chip), quantizer(problem)

    def run(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        codes, scales, bias, transform, _ = weight
        quantized = fed.allocate(x)
        quantize(x, transform, *quantized)
        fed.gemm(quantized, codes, scales, bias, out)

    return run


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
    kernels = _for_each_kind_of_transform(
        problem, quantize_kernel, grid,
        ACTIVATIONS=problem.activations, BM=_QUANTIZE_ROWS, BK=block_k,
    )  # fmt: skip
    return lambda x, transform, codes, scales: kernels[_is_per_block(transform)](
        x, transform, codes, scales, problem.m
    )


def _quantized_feed(problem: Problem, gemm: steps.Gemm) -> Feed:
    """Room for the form that `kernels.amd.quantize` describes."""
    width = padded_k(problem)
    codes_shape = problem.m, int(width * ELEMENT_BYTES[problem.activations])
    scales_shape = plain.round_up(problem.m, aiter.SCALE_ROW_MULTIPLE), width // BLOCK

    def allocate(x: Tensor) -> tuple[Tensor, Tensor]:
        codes = x.new_empty(codes_shape, dtype=torch.uint8)
        return codes, codes.new_empty(scales_shape)

    return Feed(allocate, gemm, width, converts_in_hardware=_converts_in_hardware(problem))


def _triton_gemm(problem: Problem, plan: Plan, chip: Chip) -> steps.Gemm:
    """Its activations are (x, the scales of x, the transform), each None where it has no part."""
    grid = ceil_div(problem.n, plan.block_n), ceil_div(problem.m, plan.block_m), plan.split_k
    kernels = _for_each_kind_of_transform(
        problem, gemm_kernel, grid,
        N=problem.n, ACTIVATIONS=chip.multiplies(problem), DECODE=plan.path == DECODE,
        BM=plan.block_m, BN=plan.block_n, BK=plan.block_k, SPLIT=plan.split_k,
        WIDTH=staged_width(problem), TERMS=bf16_terms(problem),
        num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip

    def gemm(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        kernels[_is_per_block(x[2])](*x, codes, scales, bias, out, problem.m)

    return steps.summing_splits(problem, plan, gemm)


def _for_each_kind_of_transform(
    problem: Problem, function: Any, grid: tuple[int, ...], **constants: Any
) -> tuple[Kernel, Kernel]:
    """For a shared matrix or none, and for one matrix a block. Each compiles on first use."""
    kernel = functools.partial(
        Kernel, function, grid, K=problem.k, G=problem.transform_block,
        HARDWARE=_converts_in_hardware(problem),
        **constants, **_matrix_core_options(triton.runtime.driver.active),
    )  # fmt: skip
    return kernel(PER_BLOCK=False), kernel(PER_BLOCK=True)


def _converts_in_hardware(problem: Problem) -> bool:
    return HARDWARE_CONVERSION not in problem.unavailable


def _is_per_block(transform: Tensor | None) -> bool:
    return transform is not None and transform.dim() == 3


@functools.cache
def _matrix_core_options(driver: Any) -> dict[str, int]:
    """16 x 16 matrix instructions suit the layout. NVIDIA's compiler refuses the option."""
    return {"matrix_instr_nonkdim": 16} if driver.get_current_target().backend == "hip" else {}
