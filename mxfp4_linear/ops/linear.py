"""The linear op. The path is chosen inside it, so one traced graph serves every token count."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import backends, planning
from mxfp4_linear.backends import packed, withheld
from mxfp4_linear.backends.base import Runner
from mxfp4_linear.backends.memory import aligned, allocator
from mxfp4_linear.backends.packed import LayerSpec, PackedWeight, Signature
from mxfp4_linear.backends.shortcuts import is_unobserved
from mxfp4_linear.ops import calls, gradients
from mxfp4_linear.ops.calls import signature
from mxfp4_linear.ops.registration import define_op
from mxfp4_linear.planning import Problem, devices, tables
from weight_tools.transforms import block_size

_ROW_STEP = 256


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    """x [..., k] -> [..., n], for a weight from `packing.pack`."""
    y: Tensor
    is_trained = x.requires_grad or (weight.bias is not None and weight.bias.requires_grad)
    if is_trained and torch.is_grad_enabled():
        y = gradients.Linear.apply(_linear_op, x, *weight.flatten())
    elif x.is_cuda and is_unobserved(x):
        y = _run(x, weight)
    else:
        y = _linear_op(x, *weight.flatten())
    return y


def use_table(path: str | os.PathLike[str] | None = None, shipped: bool = True) -> None:
    """Plan from the tuned table at `path`, ahead of the shipped tables or instead of them.

    With no arguments, return to the default: the table that MXFP4_LINEAR_TABLE names, if any.
    """
    tables.select(None if path is None and shipped else tables.TableSet(path, shipped))
    calls.forget()


def disable(*names: str) -> None:
    """Do without these paths, kernels or features, besides those that MXFP4_LINEAR_DISABLE names.

    "aiter" is one. Call this before layers are built. With no names, return to the default.
    """
    withheld.select(names)
    calls.forget()


def describe(weight: PackedWeight, m: int, dtype: torch.dtype) -> Problem:
    """What the planner is asked when `m` tokens reach this layer."""
    return problem_of(weight.spec, m, dtype, weight.codes.device, weight.bias, weight.transform)


def problem_of(
    spec: LayerSpec,
    m: int,
    dtype: torch.dtype,
    device: torch.device,
    bias: Tensor | None,
    transform: Tensor | None,
) -> Problem:
    """`describe` without the weight's values: `bias` and `transform` may be meta tensors."""
    backend = backends.backend_of(spec.target)
    return Problem(
        m,
        spec.n,
        spec.k,
        spec.activations,
        calls.dtype_name(dtype),
        None if bias is None else calls.dtype_name(bias.dtype),
        0 if transform is None else block_size(transform, spec.k),
        spec.batch_invariant,
        backend.unavailable(device, spec.activations) | spec.unavailable,
        backend.compute_units(device),
    )


def max_rows(problem: Problem) -> int:
    """The most rows that one launch takes."""
    widest = max(problem.n, problem.k) + _ROW_STEP  # with room for a layout's padding
    return min(calls.LAUNCH_ELEMENTS // widest // _ROW_STEP * _ROW_STEP, calls.LAUNCH_ROWS)


def _run(x: Tensor, weight: PackedWeight) -> Tensor:
    codes, _, bias, transform, spec = weight
    key = x.shape, x.dtype, x.device, codes.device, signature(bias), signature(transform)
    return _prepare(spec, *key)(x, weight)


def _fake(x: Tensor, *weight: Any) -> Tensor:
    spec = packed.unflatten(*weight).spec
    _require_width(x.shape, spec.k)
    return x.new_empty(*x.shape[:-1], spec.n)


_linear_op = define_op(
    "linear",
    f"(Tensor x, {packed.SCHEMA}) -> Tensor",
    lambda x, *weight: _run(x, packed.unflatten(*weight)),
    _fake,
)


@calls.once_for_each_call
def _prepare(
    spec: LayerSpec,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    weight_device: torch.device,
    bias: Signature | None,
    transform: Signature | None,
) -> Callable[[Tensor, PackedWeight], Tensor]:
    _require_width(shape, spec.k)
    calls.require_device(spec, device, weight_device, bias, transform)
    if bias and bias[0] != (spec.n,):
        raise ValueError(f"the bias must have shape [{spec.n}], not {list(bias[0])}")
    m, new_output = math.prod(shape[:-1]), allocator((*shape[:-1], spec.n), dtype)
    problem = problem_of(spec, m, dtype, device, calls.like(bias), calls.like(transform))
    run = _runner(problem, spec.target)
    gpu = device.index if device.type == "cuda" else None

    def forward(x: Tensor, weight: PackedWeight) -> Tensor:
        if gpu is not None and gpu != torch.cuda.current_device():
            with torch.cuda.device(gpu):
                return forward(x, weight)
        y = new_output(x)
        run(aligned(x), weight, y)
        return y

    return forward


def _runner(problem: Problem, family: devices.Family) -> Runner:
    if problem.m == 0:
        return lambda *operands: None
    rows = max_rows(problem)
    if problem.m <= rows:
        return backends.backend_of(family).runner(problem, planning.choose(problem, family))
    runners = {m: _runner(replace(problem, m=m), family) for m in (rows, problem.m % rows)}

    def run_in_pieces(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        x, out = x.view(problem.m, -1), out.view(problem.m, -1)
        for piece, out_piece in zip(x.split(rows), out.split(rows), strict=True):
            runners[len(piece)](piece, weight, out_piece)

    return run_in_pieces


def _require_width(shape: torch.Size, k: int) -> None:
    if not shape or shape[-1] != k:
        raise ValueError(
            f"this layer takes inputs of width {k} (in_features), but got shape {list(shape)}"
        )
