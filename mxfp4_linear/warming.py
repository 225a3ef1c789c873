"""Compiling every kernel that traffic can need, before the first request or graph capture."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from mxfp4_linear import fused, ops, planning
from mxfp4_linear.packed import PackedWeight

_Call = Callable[[], object]


def warm_up(
    weights: Iterable[PackedWeight], dtype: torch.dtype, max_tokens: int, producers: bool = False
) -> None:
    """For inputs of up to `max_tokens` rows. With `producers`, for the fused op's GEMMs too."""
    on_gpu = filter(_compiles, weights)
    _run([call for each in on_gpu for call in _linear_calls(each, dtype, max_tokens, producers)])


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
