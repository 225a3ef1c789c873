"""The launch before a GEMM: activations transformed and quantized, in the form that it reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from mxfp4_linear.backends import steps
from mxfp4_linear.backends.amd.compiler import triton_options
from mxfp4_linear.backends.base import Feed
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.kernels.amd.quantize import quantize_kernel
from mxfp4_linear.kernels.staging import Staging
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import HARDWARE_CONVERSION, Chip, padded_k
from mxfp4_linear.planning.amd.cost import ELEMENT_BYTES
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import staged_width
from weight_tools.codec import BLOCK
from weight_tools.layouts import aiter, plain

Prepared = tuple[Tensor, Tensor | None]  # values, and their scales if they are codes

_QUANTIZE_ROWS = 16


def preparer(
    problem: Problem, plan: Plan, chip: Chip
) -> Callable[[Tensor, Tensor | None], Prepared]:
    """f(x, transform) gives what the GEMM of `plan` takes."""
    if plan.fused:
        return lambda x, transform: (x, None)
    if chip.multiplies(problem, plan) == "bf16":
        stage = steps.stager(problem)
        return lambda x, transform: (stage(x, transform), None)
    allocate, quantize = _allocator(problem), quantizer(problem)

    def prepare(x: Tensor, transform: Tensor | None) -> Prepared:
        codes, scales = allocate(x)
        quantize(x, transform, codes, scales)
        return codes, scales

    return prepare


def row_bytes(problem: Problem, plan: Plan, chip: Chip) -> int:
    """Of the values that `preparer` gives."""
    if plan.fused or chip.multiplies(problem, plan) == "bf16":
        return 2 * staged_width(problem)
    return _code_bytes(problem)


def feed(problem: Problem, plan: Plan, chip: Chip, gemm: steps.Gemm) -> Feed:
    """`gemm`, which takes what `preparer` gives for a plan that is not fused, for a producer."""
    if chip.multiplies(problem, plan) == "bf16":
        return steps.bf16_feed(problem, lambda x, *rest: gemm((x, None), *rest))
    hardware = _converts_in_hardware(problem)
    return Feed(_allocator(problem), gemm, padded_k(problem), converts_in_hardware=hardware)


def quantizer(problem: Problem) -> Callable[[Tensor, Tensor | None, Tensor, Tensor], None]:
    """f(x, transform, codes, scales) fills the last two."""
    block_k = 128 if problem.transform_block > BLOCK else 256  # so that the matrices fit
    grid = padded_k(problem) // block_k, ceil_div(problem.m, _QUANTIZE_ROWS)
    staging = Staging(
        problem.k,
        padded_k(problem),
        problem.activations,
        block=problem.transform_block,
        in_hardware=_converts_in_hardware(problem),
    )
    constants = {"BM": _QUANTIZE_ROWS, "BK": block_k, **triton_options()}
    kernels = [
        Kernel(quantize_kernel, grid, STAGING=staging._replace(per_block=per_block), **constants)
        for per_block in (False, True)
    ]

    def quantize(x: Tensor, transform: Tensor | None, codes: Tensor, scales: Tensor) -> None:
        kernel = kernels[transform is not None and transform.dim() == 3]
        kernel(x, transform, codes, scales, problem.m)

    return quantize


def _allocator(problem: Problem) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Room for the form that `kernels.amd.quantize` describes."""
    codes_shape = problem.m, _code_bytes(problem)
    scales_shape = plain.round_up(problem.m, aiter.SCALE_ROW_MULTIPLE), padded_k(problem) // BLOCK

    def allocate(x: Tensor) -> tuple[Tensor, Tensor]:
        codes = x.new_empty(codes_shape, dtype=torch.uint8)
        return codes, codes.new_empty(scales_shape)

    return allocate


def _code_bytes(problem: Problem) -> int:
    return int(padded_k(problem) * ELEMENT_BYTES[problem.activations])


def _converts_in_hardware(problem: Problem) -> bool:
    return HARDWARE_CONVERSION not in problem.unavailable
