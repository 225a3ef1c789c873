"""The experts op. The path is chosen inside it, so one traced graph serves every token count."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends import packed
from mxfp4_linear.backends.base import ExpertsRunner
from mxfp4_linear.backends.memory import aligned, allocator
from mxfp4_linear.backends.packed import LayerSpec, PackedExperts, Route, Signature
from mxfp4_linear.backends.shortcuts import is_unobserved
from mxfp4_linear.ops import calls, gradients
from mxfp4_linear.ops.calls import signature
from mxfp4_linear.ops.registration import define_op
from mxfp4_linear.planning import devices
from mxfp4_linear.planning import experts as planning
from mxfp4_linear.planning.experts_problem import ExpertsProblem, Routing
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.transforms import block_size

_INDEX_DTYPES = torch.int32, torch.int64
_FLOAT_DTYPES = torch.bfloat16, torch.float16, torch.float32
_TOKEN_STEP = 8  # pieces of so many tokens start on 16-byte boundaries
_PADDING = 256  # the most that a layout adds to a row
_CPU_LAUNCH_ELEMENTS = 2**25  # the CPU's scratch is fp32, and shorter pieces cost it nothing


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    packed_experts: PackedExperts,
    expert_map: Tensor | None = None,
) -> Tensor:
    """x [..., hidden], ids and weights [..., top_k] -> a new [..., hidden].

    `packed_experts` come from `packing.pack_experts`. `expert_map` gives the place here of each
    expert that ids can name, or -1. A slot whose expert is out of range or elsewhere adds nothing.
    """
    y: Tensor
    if (x.requires_grad or weights.requires_grad) and torch.is_grad_enabled():
        operands = x, ids, weights, expert_map, *packed_experts.flatten()
        y = gradients.Experts.apply(_experts_op, *operands)
    elif x.is_cuda and is_unobserved(x):
        y = _run(x, Route(ids, weights, expert_map), packed_experts)
    else:
        y = _experts_op(x, ids, weights, expert_map, *packed_experts.flatten())
    return y


def describe(
    packed_experts: PackedExperts,
    m: int,
    top_k: int,
    dtype: torch.dtype,
    expert_map: Tensor | None = None,
) -> ExpertsProblem:
    """What the planner is asked when `m` tokens reach these experts."""
    return _problem(_outline(packed_experts), m, top_k, dtype, signature(expert_map))


def max_tokens(problem: ExpertsProblem, family: devices.Family) -> int:
    """The most that one run of the kernels takes."""
    elements = calls.LAUNCH_ELEMENTS
    if family.name == "cpu":
        elements = min(elements, _CPU_LAUNCH_ELEMENTS)
    each = problem.routing.top_k * (max(problem.hidden, problem.intermediate) + _PADDING)
    tokens = min(elements // each, calls.LAUNCH_ROWS // problem.routing.top_k)
    return max(tokens // _TOKEN_STEP, 1) * _TOKEN_STEP


class _Outline(NamedTuple):
    """All that a plan and its kernels depend on, as a key that keeps no tensor alive."""

    experts: int
    device: torch.device
    specs: tuple[LayerSpec, LayerSpec]
    biases: tuple[Signature | None, Signature | None]
    transforms: tuple[Signature | None, Signature | None]
    nonlinearity: Nonlinearity
    weights_on_input: bool


def _outline(packed_experts: PackedExperts) -> _Outline:
    up, down, nonlinearity, weights_on_input = packed_experts
    return _Outline(
        up.codes.shape[0],
        up.codes.device,
        (up.spec, down.spec),
        (signature(up.bias), signature(down.bias)),
        (signature(up.transform), signature(down.transform)),
        nonlinearity,
        weights_on_input,
    )


def _problem(
    outline: _Outline, m: int, top_k: int, dtype: torch.dtype, expert_map: Signature | None
) -> ExpertsProblem:
    up, down = outline.specs
    backend = backends.backend_of(up.target)
    first, second = (
        0 if matrices is None else block_size(matrices, spec.k)
        for matrices, spec in zip(map(calls.like, outline.transforms), outline.specs, strict=True)
    )
    return ExpertsProblem(
        m,
        Routing(top_k, outline.experts, expert_map[0][0] if expert_map else outline.experts),
        down.n,
        down.k,
        up.activations,
        calls.dtype_name(dtype),
        outline.nonlinearity,
        (first, second),
        outline.weights_on_input,
        up.batch_invariant,
        backend.unavailable(outline.device, up.activations) | up.unavailable | down.unavailable,
        backend.compute_units(outline.device),
    )


def _run(x: Tensor, route: Route, packed_experts: PackedExperts) -> Tensor:
    forward = _prepare(_outline(packed_experts), signature(x), *map(signature, route))
    return forward(x, route, packed_experts)


def _fake(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *flat: Any) -> Tensor:
    _require_shapes(x.shape, ids.shape, weights.shape, packed.unflatten_experts(*flat).down.spec.n)
    return x.new_empty(x.shape)


_experts_op = define_op(
    "experts",
    "(Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, "
    f"{packed.EXPERTS_SCHEMA}) -> Tensor",
    lambda x, ids, weights, expert_map, *flat: _run(
        x, Route(ids, weights, expert_map), packed.unflatten_experts(*flat)
    ),
    _fake,
)


@calls.once_for_each_call
def _prepare(
    outline: _Outline,
    x: Signature,
    ids: Signature,
    weights: Signature,
    expert_map: Signature | None,
) -> Callable[[Tensor, Route, PackedExperts], Tensor]:
    (shape, dtype, device), (up, down) = x, outline.specs
    _require_shapes(shape, ids[0], weights[0], down.n)
    _require_route(ids, weights, expert_map)
    held = *outline.biases, *outline.transforms
    calls.require_device(up, device, outline.device, ids, weights, expert_map, *held)
    for bias, rows in zip(outline.biases, (outline.nonlinearity.rows(down.k), down.n), strict=True):
        if bias and (bias[0] != (outline.experts, rows) or bias[1] not in _FLOAT_DTYPES):
            raise ValueError(
                f"this bias must be bfloat16, float16 or float32 {[outline.experts, rows]}, "
                f"not {bias[1]} {list(bias[0])}"
            )
    problem = _problem(outline, math.prod(shape[:-1]), ids[0][-1], dtype, expert_map)
    run, new_output = _runner(problem, up.target), allocator(tuple(shape), dtype)
    gpu = device.index if device.type == "cuda" else None

    def forward(x: Tensor, route: Route, packed_experts: PackedExperts) -> Tensor:
        if gpu is not None and gpu != torch.cuda.current_device():
            with torch.cuda.device(gpu):
                return forward(x, route, packed_experts)
        y = new_output(x)
        run(aligned(x), _as_kernels_take(route), packed_experts, y)
        return y

    return forward


def _as_kernels_take(route: Route) -> Route:
    ids, weights, expert_map = route
    return Route(
        _aligned_indices(ids),
        aligned(weights if weights.dtype in _FLOAT_DTYPES else weights.float()),
        None if expert_map is None else _aligned_indices(expert_map),
    )


def _aligned_indices(indices: Tensor) -> Tensor:
    return aligned(indices if indices.dtype in _INDEX_DTYPES else indices.long())


def _runner(problem: ExpertsProblem, family: devices.Family) -> ExpertsRunner:
    if problem.m == 0:
        return lambda *operands: None
    most = max_tokens(problem, family)
    if problem.m <= most:
        return backends.backend_of(family).experts_runner(problem, planning.choose(problem, family))
    runners = {m: _runner(replace(problem, m=m), family) for m in (most, problem.m % most)}

    def run_in_pieces(x: Tensor, route: Route, packed_experts: PackedExperts, out: Tensor) -> None:
        pieces = (t.view(problem.m, -1).split(most) for t in (x, route.ids, route.weights, out))
        for rows, ids, weights, out_rows in zip(*pieces, strict=True):
            runners[len(rows)](
                rows, Route(ids, weights, route.expert_map), packed_experts, out_rows
            )

    return run_in_pieces


def _require_shapes(x: torch.Size, ids: torch.Size, weights: torch.Size, hidden: int) -> None:
    if not x or x[-1] != hidden:
        raise ValueError(f"these experts take inputs of width {hidden}, but got shape {list(x)}")
    if len(ids) != len(x) or ids[:-1] != x[:-1] or weights != ids:
        raise ValueError(
            f"for an input of {list(x)}, ids and weights must both be {[*x[:-1], 'top_k']}, "
            f"not {list(ids)} and {list(weights)}"
        )


def _require_route(ids: Signature, weights: Signature, expert_map: Signature | None) -> None:
    for name, indices in ("ids", ids), ("the expert map", expert_map):
        dtype = indices and indices[1]
        if dtype and (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
            raise ValueError(f"{name} must hold integers, not {dtype}")
    if not weights[1].is_floating_point:
        raise ValueError(f"the router's weights must be floating point, not {weights[1]}")
    if expert_map and (len(expert_map[0]) != 1 or not expert_map[0][0]):
        raise ValueError(
            f"an expert map has one entry for each expert of the model, not {list(expert_map[0])}"
        )
