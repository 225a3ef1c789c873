"""Operands for Hopper's FP8 cores: E4M3 [rows, width], and a scale for each row."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mxfp4_linear.backends import rows, shortcuts, steps
from mxfp4_linear.backends.base import Feed
from mxfp4_linear.backends.launch import Kernel, is_compiling_only
from mxfp4_linear.backends.memory import aligned, allocator
from mxfp4_linear.kernels.hopper.expand import expand_kernel
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import e4m3_width, staged_width

Rows = tuple[Tensor, Tensor]

SPARE_ROWS = 256  # the GEMM reads whole tiles of tokens


def feed(problem: Problem, gemm: steps.Gemm) -> Feed:
    """`gemm`, which takes such rows, for a fused producer.

    A row's scale needs all of the row in one program, where a transform wants many rows. So
    transformed activations pass through bf16.
    """
    if not problem.transform_block:
        return Feed(_allocator(problem), gemm, e4m3_width(problem), pdl=True, whole_rows=True)
    convert = _converter(_once_staged(problem))
    return steps.bf16_feed(problem, lambda x, *rest: gemm(convert(x), *rest), pdl=True)


def stager(problem: Problem) -> Callable[[Tensor, Tensor | None], Rows]:
    """f(x, transform) gives such rows."""
    if not problem.transform_block:
        quantize = _converter(problem)
        return lambda x, transform: quantize(x)
    stage = steps.stager(problem, pdl=True, many_tokens=True)
    convert = _converter(_once_staged(problem))
    return lambda x, transform: convert(stage(x, transform))


def expanding_gemm(problem: Problem, plan: Plan) -> steps.Gemm:
    """Decodes the weight once for all tokens, into memory that is free again after the call."""
    m, n, k, width = problem.m, problem.n, problem.k, e4m3_width(problem)
    new_words = allocator((n, width // 4), torch.int32)
    new_scales = allocator((1, n), torch.float32)
    grid = (ceil_div(n, plan.block_n) * ceil_div(k, plan.block_k),)
    sizes = {"N": n, "K": k, "WIDTH": width, "STEPS": plan.block_k // 128}
    expand = Kernel(expand_kernel, grid, **sizes, launch_pdl=True)

    def gemm(x: Rows, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> None:
        words, row_scales = new_words(y), new_scales(y)
        expand(codes, scales, words, row_scales)
        if not is_compiling_only():
            bias = None if bias is None else aligned(bias)  # cuBLAS assumes it of the bias too
            w = words.view(torch.float8_e4m3fn).T, row_scales
            shortcuts.multiply_e4m3((x[0][:m], x[1][:m, None]), w, bias, y.view(m, n))

    return gemm


def _once_staged(problem: Problem) -> Problem:
    return replace(problem, k=staged_width(problem), activations="mxfp8", transform_block=0)


def _allocator(problem: Problem) -> Callable[[Tensor], Rows]:
    new_values = allocator((problem.m + SPARE_ROWS, e4m3_width(problem)), torch.float8_e4m3fn)
    new_scales = allocator((problem.m + SPARE_ROWS,), torch.float32)
    return lambda x: (new_values(x), new_scales(x))


def _converter(problem: Problem) -> Callable[[Tensor], Rows]:
    form = feed(problem, lambda *operands: None)
    produce = rows.producer(problem, form, "copy", 0.0, per_block=False)

    def convert(x: Tensor) -> Rows:
        converted: Rows = form.allocate(x)
        produce(x, None, None, None, None, None, *converted)
        return converted

    return convert
