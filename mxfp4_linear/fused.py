"""A producer (RMSNorm, LayerNorm or SiLU-times-up) and the linear layer after it, as one op.

The producer writes transformed, quantized activations in the form that the device's GEMM takes.
As in the linear op, the path is chosen inside.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import backends, ops, planning, rows
from mxfp4_linear.packing import LayerSpec
from mxfp4_linear.planning import Problem, devices, tables
from mxfp4_linear.registration import define_op

SILU_MUL = "silu_mul"  # its x is [gate, up] along the last dimension

# run(x, residual, norm_weight, norm_bias, summed, codes, scales, bias, transform, out)
_Runner = Callable[..., None]


def runner(problem: Problem, family: str, producer: str, eps: float, per_block: bool) -> Any:
    """Two launches on contiguous [m, ...] tensors; None if this GEMM has no form of its own."""
    target = devices.family_named(family)
    if not 0 < problem.m <= ops.max_rows(problem):
        return None
    feed = backends.backend_of(target).feed(problem, planning.choose(problem, target))
    if feed is None:
        return None
    from mxfp4_linear.backends.rows import producer as make  # imports Triton

    produce = make(problem, feed, producer, eps, per_block)

    def run(
        x: Tensor, other: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None,
        summed: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None,
        transform: Tensor | None, out: Tensor,
    ) -> None:  # fmt: skip
        activations = feed.allocate(x)
        buffers = activations if isinstance(activations, tuple) else (activations, None)
        other = x[:, problem.k :] if producer == SILU_MUL else other
        produce(x, other, norm_weight, norm_bias, summed, transform, *buffers)
        feed.gemm(activations, codes, scales, bias, out)

    return run


def warm_up(
    codes: Tensor, scales: Tensor, bias: Tensor | None, transform: Tensor | None,
    spec: LayerSpec, dtype: torch.dtype, max_tokens: int,
) -> None:  # fmt: skip
    """Compile the GEMMs that `ops.warm_up` does not: the twins of those that quantize inside."""
    problem = ops.describe(spec, max_tokens, dtype, codes.device, bias, transform)
    for plan, m in planning.distinct_plans(problem, spec.target).items():
        if plan.fused:
            x = codes.new_zeros(m, 2 * spec.k, dtype=dtype)
            linear(
                x, None, None, None, 0.0, SILU_MUL, codes, scales, bias, transform, *astuple(spec)
            )


def _run(
    x: Tensor, residual: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None,
    eps: float, producer: str,
    codes: Tensor, scales: Tensor, bias: Tensor | None, transform: Tensor | None, *layer: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    spec, m = LayerSpec(*layer), math.prod(x.shape[:-1])
    signs = [ops.signature(t) for t in (bias, transform, residual, norm_weight, norm_bias)]
    with torch.cuda.device_of(x):
        run = _prepare(spec, m, x.dtype, x.device, producer, eps, tables.in_force(), *signs)
        if run is None:
            x, other = x.chunk(2, dim=-1) if producer == SILU_MUL else (x, residual)
            made, total = rows.run_map(x, x.dim() - 1, producer, other, norm_weight, norm_bias, eps)
            return ops.linear(made, codes, scales, bias, transform, spec), total
        y, summed = _outputs(x, residual, spec.n)
        inputs = [_aligned(t) for t in (x.reshape(m, -1), residual, norm_weight, norm_bias)]
        operands = codes, scales, bias, transform, y.view(m, spec.n)
        run(*inputs, None if residual is None else summed, *operands)
        return y, summed


@functools.lru_cache(maxsize=16384)
def _prepare(
    spec: LayerSpec, m: int, dtype: torch.dtype, device: torch.device, producer: str, eps: float,
    tables_in_force: object, bias: Any, transform: Any, *norm_operands: Any,
) -> _Runner | None:  # fmt: skip
    problem = ops.describe(spec, m, dtype, device, ops.like(bias), ops.like(transform))
    per_block = transform is not None and len(transform[0]) == 3
    run: _Runner | None = runner(problem, spec.family, producer, eps, per_block)
    return run


def _aligned(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _outputs(x: Tensor, residual: Tensor | None, n: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], n), x.new_empty(0 if residual is None else x.shape)


# From `codes` on, the arguments are the linear op's. Returns y, and x + residual if there is one.
linear = define_op(
    "fused_linear",
    "(Tensor x, Tensor? residual, Tensor? norm_weight, Tensor? norm_bias, float eps, str producer, "
    "Tensor codes, Tensor scales, Tensor? bias, Tensor? transform, int n, int k, "
    "str family, str activations, bool batch_invariant) -> (Tensor, Tensor)",
    _run,
    lambda x, residual, *rest: _outputs(x, residual, n=rest[8]),
)
