"""Defining this package's torch ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NAMESPACE = "mxfp4_linear"


def define_op(
    name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Register `torch.ops.mxfp4_linear.<name>` for every device, unless it is there already.

    `torch.library.custom_op` would add Python wrappers that cost more than a decode kernel.
    """
    namespace = getattr(torch.ops, NAMESPACE)
    if not hasattr(namespace, name):
        qualified = f"{NAMESPACE}::{name}"
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(qualified, "default", implementation)
        torch.library.register_fake(qualified, fake)
    return getattr(namespace, name).default


def _refuse_backward(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(
        "this op of mxfp4_linear is for inference and has no backward pass: detach its output"
    )


# An op, so that torch.compile can trace a backward pass that fails only if it is run.
_no_backward = define_op(
    "no_backward",
    "(Tensor gradient, Tensor like) -> Tensor",
    _refuse_backward,
    lambda gradient, like: torch.empty_like(like),
)


class WithoutGradient(torch.autograd.Function):
    """`apply(y, x)` is `y`, computed from `x.detach()`, with a backward pass that says why not."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _no_backward(gradient, gradient.new_empty(ctx.shape))
