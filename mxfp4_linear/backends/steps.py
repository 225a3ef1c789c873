"""The launches that GPU backends have in common: before a GEMM, after it, and dequantizing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import reference
from mxfp4_linear.backends.base import Feed, Runner
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.backends.memory import allocator
from mxfp4_linear.kernels.dequantize import dequantize_kernel_for
from mxfp4_linear.kernels.epilogue import sum_splits_kernel
from mxfp4_linear.kernels.staging import Staging, stage_kernel
from mxfp4_linear.kernels.transform import transform_kernel
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.problem import STAGING, ceil_div
from mxfp4_linear.planning.staging import bf16_terms, needs_staging, staged_width

# gemm(activations, codes, scales, bias, out), with activations in the form that it takes.
Gemm = Callable[[Any, Tensor, Tensor, Tensor | None, Tensor], None]

_SUM_BLOCK = 512


def launch_options(pdl: bool) -> dict[str, bool]:
    """The PDL constant and Triton's option for it, which only NVIDIA's compiler knows."""
    return {"PDL": True, "launch_pdl": True} if pdl else {"PDL": False}


def summing_splits(problem: Problem, plan: Plan, gemm: Gemm, pdl: bool = False) -> Gemm:
    """Where `plan` splits K, have `gemm` write fp32 partials, then sum them with the bias.

    Each call allocates its own partials, so streams and captured graphs share nothing.
    """
    if plan.split_k == 1:
        return gemm
    m, n = problem.m, problem.n
    new_partials = allocator((plan.split_k * m * n,), torch.float32)
    sum_splits = Kernel(
        sum_splits_kernel,
        (ceil_div(m * n, _SUM_BLOCK),),
        N=n,
        SPLIT=plan.split_k,
        BLOCK=_SUM_BLOCK,
        **launch_options(pdl),
    )

    def run(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
        partials = new_partials(out)
        gemm(x, codes, scales, None, partials)
        sum_splits(partials, bias, out, m)

    return run


def bf16_feed(problem: Problem, gemm: Gemm, pdl: bool = False) -> Feed:
    """`gemm`, which takes bf16 [terms * m, width], for a fused producer."""
    width, terms = staged_width(problem), bf16_terms(problem)
    return Feed(allocator((terms * problem.m, width), torch.bfloat16), gemm, width, terms, pdl=pdl)


def staging_to_bf16(
    problem: Problem, gemm: Gemm, pdl: bool = False, many_tokens: bool = False
) -> Runner:
    """Run `gemm`, which takes bf16 [terms * m, width], after the kernel that makes that of x."""
    if not needs_staging(problem):
        return lambda x, w, out: gemm(x, w.codes, w.scales, w.bias, out)
    stage = stager(problem, pdl, many_tokens)
    return lambda x, w, out: gemm(stage(x, w.transform), w.codes, w.scales, w.bias, out)


def stager(
    problem: Problem, pdl: bool = False, many_tokens: bool = False
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """f(x, transform) is bf16 [terms * m, width]: x itself, if that needs no staging."""
    if not needs_staging(problem):
        return lambda x, transform: x
    if STAGING in problem.unavailable:
        return functools.partial(_stage_in_torch, problem)
    m, width, terms = problem.m, staged_width(problem), bf16_terms(problem)
    allocate = allocator((terms * m, width), torch.bfloat16)
    block_m, block_k = _transform_tile(problem.transform_block)
    if not many_tokens:  # latency counts, so the least that one program can take
        block_m, block_k = 16, max(problem.transform_block, 32)
    grid = (ceil_div(m, block_m) * ceil_div(width, block_k),)
    form = Staging(problem.k, width, problem.activations, terms, problem.transform_block)
    tile = {"BM": block_m, "BK": block_k, **launch_options(pdl)}
    kernels = {
        per_block: Kernel(stage_kernel, grid, STAGING=form._replace(per_block=per_block), **tile)
        for per_block in (False, True)
    }

    def stage(x: Tensor, transform: Tensor | None) -> Tensor:
        staged = allocate(x)
        kernels[transform is not None and transform.dim() == 3](x, transform, staged, m)
        return staged

    return stage


def _stage_in_torch(problem: Problem, x: Tensor, transform: Tensor | None) -> Tensor:
    """For when the kernel has failed its check."""
    rest = reference.round_activations(x.view(problem.m, -1), problem.activations, transform)
    rest, terms = torch.nn.functional.pad(rest, (0, staged_width(problem) - problem.k)), []
    for _ in range(bf16_terms(problem)):
        leading = (rest.view(torch.int32) >> 16 << 16).view(torch.float32)
        rest = rest - leading
        terms.append(leading.bfloat16())
    return torch.cat(terms)


def transform(x: Tensor, matrices: Tensor, transposed: bool, out_dtype: torch.dtype) -> Tensor:
    """`block_transform` of a bf16, fp16 or fp32 tensor that is not empty."""
    k, size = x.shape[-1], matrices.shape[-1]
    m, y = x.numel() // k, x.new_empty(x.shape, dtype=out_dtype)
    block_m, block_k = _transform_tile(size)
    kernel = Kernel(
        transform_kernel,
        (ceil_div(m, block_m) * ceil_div(k, block_k),),
        K=k,
        G=size,
        PER_BLOCK=matrices.dim() == 3,
        TRANSPOSED=transposed,
        BM=block_m,
        BK=block_k,
    )
    matrices = matrices.float() if matrices.dtype == torch.float64 else matrices
    kernel(x.contiguous(), matrices.contiguous(), y, m)
    return y


def _transform_tile(size: int) -> tuple[int, int]:
    """Tall and one block wide, so that a matrix serves many rows. Small blocks take no dot."""
    return (4096 // max(size, 32), max(size, 32)) if size >= 16 else (16, 128)


def dequantizer(read_tile: Any, n: int, k: int) -> Kernel:
    """f(codes, scales, out) fills out [n, k] with the weight."""
    block_n, block_k = 32, 256
    grid = (ceil_div(n, block_n) * ceil_div(k, block_k),)
    return Kernel(dequantize_kernel_for(read_tile), grid, N=n, K=k, BN=block_n, BK=block_k)
