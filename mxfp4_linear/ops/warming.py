"""Compiling and verifying every kernel that traffic can need, before the first request."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mxfp4_linear import planning
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight
from mxfp4_linear.ops import calls, fused, verifying
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning.experts import distinct_calls

_Call = Callable[[], object]


def warm_up(
    weights: Iterable[PackedWeight], dtype: torch.dtype, max_tokens: int, producers: bool = False
) -> None:
    """For inputs of up to `max_tokens` rows. With `producers`, for the fused op too.

    That is for RMSNorm, with a residual and without, and SiLU-times-up. The op verifies any other
    producer when it first meets it.
    """
    layers = {}
    for weight in filter(_compiles, weights):
        problem = linear_op.describe(weight, max_tokens, dtype)
        problem = replace(problem, m=min(max_tokens, linear_op.max_rows(problem)))
        place = weight.spec.target, weight.codes.device
        transform = calls.signature(weight.transform)
        layers[verifying.Linear(problem, *place, transform, producers)] = weight
    fused_calls = [call for each in layers.items() if producers for call in _fused_calls(*each)]
    _compile([*(call for each in layers.items() for call in _linear_calls(*each)), *fused_calls])
    verifying.verify([*layers])
    for call in fused_calls:
        call()


def warm_up_experts(
    layers: Iterable[PackedExperts],
    dtype: torch.dtype,
    max_tokens: int,
    top_k: int,
    expert_map: Tensor | None = None,
    ids_dtype: torch.dtype = torch.int32,
    weights_dtype: torch.dtype = torch.float32,
) -> None:
    """For up to `max_tokens` tokens. Kernels differ by the dtypes of the ids and of the weights."""

    def call(layer: PackedExperts, m: int) -> None:
        zeros = layer.up.codes.new_zeros
        route = zeros(m, top_k, dtype=ids_dtype), zeros(m, top_k, dtype=weights_dtype)
        experts_op.experts(zeros(m, layer.up.spec.k, dtype=dtype), *route, layer, expert_map)

    def outline(layer: PackedExperts) -> verifying.Experts:
        problem = experts_op.describe(layer, max_tokens, top_k, dtype, expert_map)
        family, stacks = layer.up.spec.target, (layer.up, layer.down)
        return verifying.Experts(
            replace(problem, m=min(max_tokens, experts_op.max_tokens(problem, family))),
            family,
            layer.up.codes.device,
            tuple(None if each.bias is None else each.bias.dtype for each in stacks),
            tuple(calls.signature(each.transform) for each in stacks),
            (ids_dtype, weights_dtype, None if expert_map is None else expert_map.dtype),
        )

    kinds = {outline(layer): layer for layer in layers if _compiles(layer.up)}
    sizes = {kind: distinct_calls(kind.problem, kind.family) for kind in kinds}
    _compile([partial(call, layer, m) for kind, layer in kinds.items() for m in sizes[kind]])
    verifying.verify([*kinds])


def _compiles(weight: PackedWeight) -> bool:
    return weight.spec.family != "cpu" and not weight.codes.is_meta


def _compile(launches: list[_Call]) -> None:
    if launches:
        from mxfp4_linear.backends.launch import compile_in_parallel  # imports Triton

        with compile_in_parallel():
            for call in launches:
                # Verifying meets the same error next, and reports it with the kernel's name.
                with contextlib.suppress(Exception, SystemExit):
                    call()
        calls.forget()  # they were prepared without being verified


def _linear_calls(layer: verifying.Linear, weight: PackedWeight) -> Iterator[_Call]:
    def call(m: int) -> None:
        linear_op.linear(weight.codes.new_zeros(m, weight.spec.k, dtype=_dtype(layer)), weight)

    for m in planning.distinct_plans(layer.problem, layer.family).values():
        yield partial(call, m)


def _fused_calls(layer: verifying.Linear, weight: PackedWeight) -> Iterator[_Call]:
    zeros, k = partial(weight.codes.new_zeros, dtype=_dtype(layer)), weight.spec.k

    def call_silu_mul(m: int) -> None:
        fused.linear(zeros(m, 2 * k), None, None, None, 0.0, fused.SILU_MUL, *weight.flatten())

    def call_norm(m: int, has_residual: bool) -> None:
        residual = zeros(m, k) if has_residual else None
        fused.linear(zeros(m, k), residual, zeros(k), None, 1.0, "rms_norm", *weight.flatten())

    paths = set()
    for plan, m in planning.distinct_plans(layer.problem, layer.family).items():
        if plan.fused or plan.path not in paths:  # a fused GEMM is another kernel after a producer
            yield partial(call_silu_mul, m)
        if plan.path not in paths:
            yield from (partial(call_norm, m, has_residual) for has_residual in (False, True))
        paths.add(plan.path)


def _dtype(layer: verifying.Linear) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layer.problem.dtype)
    return dtype
