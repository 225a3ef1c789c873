"""Backward passes through frozen MXFP4 weights, for training adapters around them.

Rounding, of activations as of dtypes, passes a gradient straight through. Each weight is
dequantized for its one product. They are ops, so that torch.compile can trace them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import reference
from mxfp4_linear.backends import packed
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight
from mxfp4_linear.ops import packing
from mxfp4_linear.ops.registration import define_op
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.codec import dequantize
from weight_tools.transforms import apply_blocks


class Linear(torch.autograd.Function):
    """`apply(op, x, *weight.flatten())`. The input and the bias get gradients."""

    @staticmethod
    def forward(ctx: Any, op: Callable[..., Tensor], x: Tensor, *weight: Any) -> Tensor:
        ctx.weight = weight
        return op(x, *weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, needs_x, *needs_weight = ctx.needs_input_grad
        frozen = [t.detach() if isinstance(t, Tensor) else t for t in ctx.weight]
        of_x = _linear_backward(gradient, *frozen) if needs_x else None
        # Of a weight's tensors, only the bias is a parameter.
        rows = gradient.reshape(-1, gradient.shape[-1])
        return None, of_x, *(rows.sum(0) if needs else None for needs in needs_weight)


class Experts(torch.autograd.Function):
    """`apply(op, x, ids, weights, expert_map, *experts.flatten())`. x and `weights` get them."""

    @staticmethod
    def forward(
        ctx: Any, op: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(x, ids, weights)
        ctx.rest = rest
        return op(x, ids, weights, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[4:]):
            raise RuntimeError("MXFP4 experts' biases cannot be trained: freeze them")
        of_x, of_weights = _experts_backward(gradient, *ctx.saved_tensors, *ctx.rest)
        return None, of_x, None, of_weights, *(None for _ in ctx.rest)


def _through(gradient: Tensor, matrix: Tensor, transform: Tensor | None) -> Tensor:
    """From the gradient of a product's result to that of its input, before the transform."""
    before = gradient @ matrix.to(gradient.dtype)
    return before if transform is None else apply_blocks(before, transform.mT)


def _of_linear(gradient: Tensor, weight: PackedWeight) -> Tensor:
    return _through(gradient, packing.dequantize(weight), weight.transform)


def _of_experts(
    gradient: Tensor, x: Tensor, places: Tensor, weights: Tensor, experts: PackedExperts
) -> tuple[Tensor, Tensor]:
    """For [tokens, ...] tensors. Each expert's forward pass is made again."""
    of_x, of_weights = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weights)
    for number in places[places >= 0].unique().tolist():
        tokens, slots = torch.where(places == number)
        up, down = map(dequantize, packing.unpack_expert(experts, number))
        rows, router = x[tokens], weights[tokens, slots, None].float()
        given = (rows * router).to(x.dtype) if experts.weights_on_input else rows
        sums = _product(given, up, experts.up, number)
        of_output = gradient[tokens].float()
        of_inner = _through(of_output, down, experts.down.transform)
        of_sums = _of_nonlinearity(of_inner, sums, experts.nonlinearity)
        of_given = _through(of_sums, up, experts.up.transform)
        if experts.weights_on_input:
            of_router = (of_given * rows).sum(1)
        else:
            inner = reference.activate(sums, experts.nonlinearity).to(x.dtype)
            of_router = (of_output * _product(inner, down, experts.down, number)).sum(1)
        of_x.index_add_(0, tokens, of_given * router)
        of_weights[tokens, slots] = of_router.to(weights.dtype)
    return of_x.to(x.dtype), of_weights


def _product(x: Tensor, matrix: Tensor, stack: PackedWeight, number: int) -> Tensor:
    y = reference.round_activations(x, stack.spec.activations, stack.transform).float() @ matrix.T
    return y if stack.bias is None else y + stack.bias[number]


def _of_nonlinearity(gradient: Tensor, sums: Tensor, nonlinearity: Nonlinearity) -> Tensor:
    name, alpha, beta, limit = nonlinearity
    if name == "relu2":
        return gradient * 2 * sums.relu()
    raw_gate, raw_up = sums.chunk(2, dim=-1)
    gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + beta
    if name == "gelu_tanh":
        opened = torch.nn.functional.gelu(gate, approximate="tanh")
        of_gate = torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh")
    else:
        opened = gate * torch.sigmoid(alpha * gate)
        of_gate = torch.ops.aten.silu_backward(gradient * up, alpha * gate)
    of_up = gradient * opened
    return torch.cat((of_gate * (raw_gate <= limit), of_up * (raw_up.abs() <= limit)), dim=-1)


def _run_experts(
    gradient: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor]:
    experts = packed.unflatten_experts(*flat)
    places = reference.experts_here(ids, len(experts.up.codes), expert_map)
    rows = [t.reshape(-1, t.shape[-1]) for t in (gradient, x, places, weights)]
    of_x, of_weights = _of_experts(rows[0], rows[1], rows[2], rows[3], experts)
    return of_x.contiguous().view(x.shape), of_weights.contiguous().view(weights.shape)


_linear_backward = define_op(
    "linear_backward",
    f"(Tensor gradient, {packed.SCHEMA}) -> Tensor",
    lambda gradient, *weight: _of_linear(gradient, packed.unflatten(*weight)),
    lambda gradient, *weight: gradient.new_empty(
        *gradient.shape[:-1], packed.unflatten(*weight).spec.k
    ),
)
_experts_backward = define_op(
    "experts_backward",
    "(Tensor gradient, Tensor x, Tensor ids, Tensor weights, Tensor? expert_map, "
    f"{packed.EXPERTS_SCHEMA}) -> (Tensor, Tensor)",
    _run_experts,
    lambda gradient, x, ids, weights, *_: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
)
