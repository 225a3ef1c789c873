"""The linear op. The path is chosen inside it, so one traced graph serves every token count."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mxfp4_linear import backends, planning
from mxfp4_linear.backends.base import Runner
from mxfp4_linear.backends.memory import allocator
from mxfp4_linear.notices import warn_once
from mxfp4_linear.packing import LayerSpec
from mxfp4_linear.planning import Problem, devices, tables
from mxfp4_linear.registration import WithoutGradient, define_op, is_unobserved
from weight_tools.transforms import block_size

# Longer inputs are cut into launches whose tensors stay under 2 GiB, the reach of a 32-bit offset.
_LAUNCH_ELEMENTS = 2**29 - 1
_LAUNCH_ROWS = 2**18  # a grid may have only 65,535 tiles along its second axis
_ROW_STEP = 256

_Signature = tuple[torch.Size, torch.dtype, torch.device]
_Forward = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    transform: Tensor | None,
    spec: LayerSpec,
) -> Tensor:
    """x [..., k] -> [..., n], for a weight from `packing.pack`."""
    if x.requires_grad and torch.is_grad_enabled():
        y: Tensor = WithoutGradient.apply(
            linear(x.detach(), codes, scales, bias, transform, spec), x
        )
        return y
    run = _run if is_unobserved(x) and x.is_cuda else _linear_op
    y = run(
        x, codes, scales, bias, transform,
        spec.n, spec.k, spec.family, spec.activations, spec.batch_invariant,
    )  # fmt: skip
    return y


def autocast(x: Tensor) -> Tensor:
    """`x` as nn.Linear would take it under torch.autocast."""
    kind = x.device.type
    is_cast = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    return (
        x.to(torch.get_autocast_dtype(kind)) if is_cast and torch.is_autocast_enabled(kind) else x
    )


def warm_up(
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    transform: Tensor | None,
    spec: LayerSpec,
    dtype: torch.dtype,
    max_tokens: int,
) -> None:
    """Compile and run every kernel that inputs of up to `max_tokens` rows can need."""
    if spec.family != "cpu" and not codes.is_meta:
        problem = describe(spec, max_tokens, dtype, codes.device, bias, transform)
        for m in planning.distinct_plans(problem, spec.target).values():
            linear(codes.new_zeros(m, spec.k, dtype=dtype), codes, scales, bias, transform, spec)


def use_table(path: str | os.PathLike[str] | None = None, shipped: bool = True) -> None:
    """Plan from the tuned table at `path`, ahead of the shipped tables or instead of them.

    With no arguments, return to the default: the table that MXFP4_LINEAR_TABLE names, if any.
    """
    tables.select(None if path is None and shipped else tables.TableSet(path, shipped))
    _prepare.cache_clear()


def describe(
    spec: LayerSpec,
    m: int,
    dtype: torch.dtype,
    device: torch.device,
    bias: Tensor | None = None,
    transform: Tensor | None = None,
) -> Problem:
    """What the planner is asked when `m` tokens reach this layer."""
    return Problem(
        m, spec.n, spec.k, spec.activations, _dtype_name(dtype),
        None if bias is None else _dtype_name(bias.dtype),
        0 if transform is None else block_size(transform, spec.k),
        spec.batch_invariant,
        backends.backend_of(spec.target).unavailable(device, spec.activations),
    )  # fmt: skip


def _run(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, transform: Tensor | None,
    n: int, k: int, family: str, activations: str, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    forward = _prepare(
        x.shape, x.dtype, x.device, codes.device, signature(bias), signature(transform),
        n, k, family, activations, batch_invariant,
    )  # fmt: skip
    return forward(x, codes, scales, bias, transform)


def _fake(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, transform: Tensor | None,
    n: int, k: int, family: str, activations: str, batch_invariant: bool,
) -> Tensor:  # fmt: skip
    _require_width(x.shape, k)
    return x.new_empty(*x.shape[:-1], n)


_linear_op = define_op(
    "linear",
    "(Tensor x, Tensor codes, Tensor scales, Tensor? bias, Tensor? transform, int n, int k, "
    "str family, str activations, bool batch_invariant) -> Tensor",
    _run,
    _fake,
)


@functools.lru_cache(maxsize=16384)
def _prepare(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, weight_device: torch.device,
    bias: _Signature | None, transform: _Signature | None,
    n: int, k: int, family: str, activations: str, batch_invariant: bool,
) -> _Forward:  # fmt: skip
    """Check and plan a call. Everything here happens once for each distinct call."""
    spec = LayerSpec(n, k, family, activations, batch_invariant)
    _require_width(shape, k)
    _require_matching_operands(spec, device, weight_device, bias, transform)
    m, new_output = math.prod(shape[:-1]), allocator((*shape[:-1], n), dtype)
    run = _runner(describe(spec, m, dtype, device, like(bias), like(transform)), spec.target)
    gpu = device.index if device.type == "cuda" else None

    def forward(
        x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, transform: Tensor | None
    ) -> Tensor:
        if gpu is not None and gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return forward(x, codes, scales, bias, transform)
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        y = new_output(x)
        run(x, codes, scales, bias, transform, y)
        return y

    return forward


def max_rows(problem: Problem) -> int:
    """The most rows that one launch takes."""
    widest = max(problem.n, problem.k) + _ROW_STEP  # with room for a layout's padding
    return min(_LAUNCH_ELEMENTS // widest // _ROW_STEP * _ROW_STEP, _LAUNCH_ROWS)


def _runner(problem: Problem, family: devices.Family) -> Runner:
    if problem.m == 0:
        return lambda *operands: None
    rows = max_rows(problem)
    if problem.m <= rows:
        return backends.backend_of(family).runner(problem, planning.choose(problem, family))
    runners = {m: _runner(replace(problem, m=m), family) for m in (rows, problem.m % rows)}

    def run_in_pieces(
        x: Tensor, codes: Tensor, scales: Tensor,
        bias: Tensor | None, transform: Tensor | None, out: Tensor,
    ) -> None:  # fmt: skip
        x, out = x.view(problem.m, -1), out.view(problem.m, -1)
        for piece, out_piece in zip(x.split(rows), out.split(rows), strict=True):
            runners[len(piece)](piece, codes, scales, bias, transform, out_piece)

    return run_in_pieces


def _require_width(shape: torch.Size, k: int) -> None:
    if not shape or shape[-1] != k:
        raise ValueError(
            f"this layer takes inputs of width {k} (in_features), but got shape {list(shape)}"
        )


def _require_matching_operands(
    spec: LayerSpec,
    device: torch.device,
    weight_device: torch.device,
    bias: _Signature | None,
    transform: _Signature | None,
) -> None:
    for other in weight_device, *(operand[2] for operand in (bias, transform) if operand):
        if other != device:
            raise ValueError(f"the input is on {device} but the layer is on {other}: move one")
    if bias and bias[0] != (spec.n,):
        raise ValueError(f"the bias must have shape [{spec.n}], not {list(bias[0])}")
    here = backends.detect(device).name
    if spec.family != here and not (spec.family == devices.PORTABLE.name and device.type == "cuda"):
        raise ValueError(
            f"the weight is packed for {spec.family} but sits on {here}: "
            "move the layer with .to(device), not its buffers one by one"
        )
    own = tables.in_force()
    if own.own and own.own.device != here:
        warn_once(f"{own.path} is tuned for {own.own.device}, so it is not used on {here}")


def signature(tensor: Tensor | None) -> _Signature | None:
    """What a plan depends on, as a key that does not keep the tensor alive."""
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def like(signature: _Signature | None) -> Tensor | None:
    return (
        None if signature is None else torch.empty(signature[0], dtype=signature[1], device="meta")
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
