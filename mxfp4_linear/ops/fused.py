"""A producer (RMSNorm, LayerNorm or SiLU-times-up) and the linear layer after it, as one op.

The producer writes transformed, quantized activations in the form that the device's GEMM takes.
A norm leaves that to the layer if the transform is wide or differs by block. As in the linear op,
the path is chosen inside.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import backends, planning
from mxfp4_linear.backends import packed, withheld
from mxfp4_linear.backends.base import Runner
from mxfp4_linear.backends.memory import aligned
from mxfp4_linear.backends.packed import LayerSpec, PackedWeight, Signature
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.ops import calls, rows
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.ops.registration import define_op
from mxfp4_linear.planning import Problem, devices, names
from mxfp4_linear.reference import rows as row_reference

SILU_MUL = "silu_mul"  # its x is [gate, up] along the last dimension

# run(x, residual, norm_weight, norm_bias, summed, weight, out)
_Runner = Callable[..., None]


def runner(problem: Problem, family: str, producer: str, eps: float, per_block: bool) -> Any:
    """The launches on contiguous [m, ...] tensors; None if this GEMM has no form of its own."""
    target = devices.family_named(family)
    if not 0 < problem.m <= linear_op.max_rows(problem):
        return None
    backend, plan = backends.backend_of(target), planning.choose(problem, target)
    feed = backend.feed(problem, plan)
    if feed is None:
        return None
    from mxfp4_linear.backends import rows as launches  # imports Triton

    if not launches.can_produce(problem, producer, per_block):
        normalize = launches.normalizer(problem, producer, eps, feed.pdl)
        return _one_after_another(normalize, backend.runner(problem, plan))
    produce = launches.producer(problem, feed, producer, eps, per_block)

    def run(
        x: Tensor,
        other: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        summed: Tensor | None,
        weight: PackedWeight,
        out: Tensor,
    ) -> None:
        activations = feed.allocate(x)
        buffers = activations if isinstance(activations, tuple) else (activations, None)
        other = x[:, problem.k :] if producer == SILU_MUL else other
        produce(x, other, norm_weight, norm_bias, summed, weight.transform, *buffers)
        feed.gemm(activations, weight.codes, weight.scales, weight.bias, out)

    return run


def _one_after_another(normalize: Callable[..., None], multiply: Runner) -> _Runner:
    def run(x: Tensor, *operands: Any) -> None:
        *of_norm, weight, out = operands
        normalize(x, *of_norm, normalized := torch.empty_like(x))
        multiply(normalized, weight, out)

    return run


def _run(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    producer: str,
    *flat_weight: Any,
) -> tuple[Tensor, Tensor]:
    weight, m = packed.unflatten(*flat_weight), math.prod(x.shape[:-1])
    spec, norm_operands = weight.spec, (residual, norm_weight, norm_bias)
    signs = map(calls.signature, (weight.bias, weight.transform, *norm_operands))
    with torch.cuda.device_of(x):
        run, map_rows = _prepare(spec, m, x.dtype, x.device, producer, eps, *signs)
        if run is None:
            x, other = x.chunk(2, dim=-1) if producer == SILU_MUL else (x, residual)
            made, total = map_rows(x, x.dim() - 1, producer, other, norm_weight, norm_bias, eps)
            return linear_op.linear(made, weight), x.new_empty(0) if total is None else total
        y, summed = _outputs(x, residual, spec.n)
        inputs = [t if t is None else aligned(t) for t in (x.reshape(m, -1), *norm_operands)]
        run(*inputs, None if residual is None else summed, weight, y.view(m, spec.n))
        return y, summed


@calls.once_for_each_call
def _prepare(
    spec: LayerSpec,
    m: int,
    dtype: torch.dtype,
    device: torch.device,
    producer: str,
    eps: float,
    bias: Any,
    transform: Any,
    *norm_operands: Any,
) -> tuple[_Runner | None, Callable[..., tuple[Tensor, Tensor | None]]]:
    """The fused launches, if there are any; and the producer by itself."""
    problem = linear_op.problem_of(spec, m, dtype, device, calls.like(bias), calls.like(transform))
    run = runner(problem, spec.family, producer, eps, _is_per_block(transform))
    name = names.of_producer(producer)
    # Only a call tells which producer a model has, so each is verified when it is first met.
    if run and name not in problem.unavailable and _can_verify(device):
        operands = tuple(each and each[1] for each in norm_operands)
        if fault := producer_fault(problem, spec.target, device, producer, transform, operands):
            withheld.condemn(name, device, spec.activations, fault, "plain torch")
            calls.forget()
    if name in problem.unavailable | withheld.wrong(device, spec.activations):
        return None, row_reference.map_rows
    return run, rows.run_map


def _can_verify(device: torch.device) -> bool:
    from mxfp4_linear.backends.launch import is_compiling_only  # imports Triton

    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or is_compiling_only())


def producer_fault(
    problem: Problem,
    family: devices.Family,
    device: torch.device,
    producer: str,
    transform: Signature | None,
    operands: tuple[torch.dtype | None, ...],
) -> str | None:
    """What is wrong with it, if anything. `operands` are as in `LinearProbe.producer_fault`."""
    plan, per_block = planning.choose(problem, family), _is_per_block(transform)
    any_layer = replace(problem, m=1, n=1, bias_dtype=None)
    key = any_layer, device, plan.path, producer, transform, operands
    if key in withheld.findings.right:
        return None
    fault = LinearProbe(problem, family, device, transform).producer_fault(
        problem.m,
        plan,
        producer,
        operands,
        lambda eps: runner(problem, family.name, producer, eps, per_block),
    )
    if not fault:
        withheld.findings.right.add(key)
    return fault and f"{fault} at K={problem.k}"


def _is_per_block(transform: Signature | None) -> bool:
    return transform is not None and len(transform[0]) == 3


def _outputs(x: Tensor, residual: Tensor | None, n: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], n), x.new_empty(0 if residual is None else x.shape)


def _fake(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _norm_weight, _norm_bias, _eps, _producer, *weight = rest
    return _outputs(x, residual, packed.unflatten(*weight).spec.n)


# From `codes` on, the arguments are the linear op's. Returns y, and x + residual if there is one.
linear = define_op(
    "fused_linear",
    "(Tensor x, Tensor? residual, Tensor? norm_weight, Tensor? norm_bias, float eps, str producer, "
    f"{packed.SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _fake,
)
