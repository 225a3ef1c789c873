"""Activations for Hopper's FP8 cores: E4M3 [m, width], and a scale for each row."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mxfp4_linear.backends import rows, steps
from mxfp4_linear.backends.base import Feed
from mxfp4_linear.backends.memory import allocator
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.staging import e4m3_width, staged_width

Rows = tuple[Tensor, Tensor]

_TALLEST_TILE = 256  # the GEMM reads a whole tile's scales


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


def _once_staged(problem: Problem) -> Problem:
    return replace(problem, k=staged_width(problem), activations="mxfp8", transform_block=0)


def _allocator(problem: Problem) -> Callable[[Tensor], Rows]:
    new_values = allocator((problem.m, e4m3_width(problem)), torch.float8_e4m3fn)
    new_scales = allocator((problem.m + _TALLEST_TILE,), torch.float32)
    return lambda x: (new_values(x), new_scales(x))


def _converter(problem: Problem) -> Callable[[Tensor], Rows]:
    form = feed(problem, lambda *operands: None)
    produce = rows.producer(problem, form, "copy", 0.0, per_block=False)

    def convert(x: Tensor) -> Rows:
        converted: Rows = form.allocate(x)
        produce(x, None, None, None, None, None, *converted)
        return converted

    return convert
