"""Compiling every kernel that traffic can need, before the first request or graph capture."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from mxfp4_linear import experts_op, fused, ops, planning
from mxfp4_linear.packed import PackedExperts, PackedWeight
from mxfp4_linear.planning.experts import distinct_calls

_Call = Callable[[], object]


def warm_up(
    weights: Iterable[PackedWeight], dtype: torch.dtype, max_tokens: int, producers: bool = False
) -> None:
    """For inputs of up to `max_tokens` rows. With `producers`, for the fused op's GEMMs too."""
    on_gpu = filter(_compiles, weights)
    _run([call for each in on_gpu for call in _linear_calls(each, dtype, max_tokens, producers)])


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

    def calls_of(layer: PackedExperts) -> list[_Call]:
        problem = experts_op.describe(layer, max_tokens, top_k, dtype, expert_map)
        return [partial(call, layer, m) for m in distinct_calls(problem, layer.up.spec.target)]

    _run([each for layer in layers if _compiles(layer.up) for each in calls_of(layer)])


def _compiles(weight: PackedWeight) -> bool:
    return weight.spec.family != "cpu" and not weight.codes.is_meta


def _run(calls: list[_Call]) -> None:
    if calls:
        from mxfp4_linear.backends.launch import compile_in_parallel  # imports Triton

        with compile_in_parallel():
            for call in calls:
                call()
        for call in calls:
            call()


def _linear_calls(
    weight: PackedWeight, dtype: torch.dtype, max_tokens: int, producers: bool
) -> Iterator[_Call]:
    zeros, k = partial(weight.codes.new_zeros, dtype=dtype), weight.spec.k

    def call_plain(m: int) -> None:
        ops.linear(zeros(m, k), weight)

    def call_fused(m: int) -> None:
        fused.linear(zeros(m, 2 * k), None, None, None, 0.0, fused.SILU_MUL, *weight.flatten())

    problem = ops.describe(weight, max_tokens, dtype)
    for plan, m in planning.distinct_plans(problem, weight.spec.target).items():
        yield partial(call_plain, m)
        if producers and plan.fused:  # after a producer, the GEMM does not quantize inside
            yield partial(call_fused, m)
