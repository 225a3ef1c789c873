"""Finding, in a compiler graph, the norm or SiLU-times-up that makes a linear layer's input.

vLLM's norms arrive as whole ops on a GPU and decomposed on a CPU, and where the casts sit differs
between models and releases. So this matches structure and looks through casts.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from mxfp4_linear.ops import fused

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = aten.reshape.default, aten.view.default, aten._unsafe_view.default
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default


@dataclass
class Producer:
    kind: str
    x: Node
    residual: Node | None = None
    weight: Node | None = None
    bias: Node | None = None
    eps: float = 0.0
    summed: Node | None = None  # the graph's own x + residual, which the fused op takes over


def producer_of(x: Any) -> Producer | None:
    """What makes `x`, if nothing but one linear layer needs it."""
    dtype, width, is_matrix = value(x).dtype, value(x).shape[-1], value(x).dim() == 2
    while len(x.users) == 1 and (_is(x, CAST) or (is_matrix and _is(x, *_RESHAPES))):
        x = x.args[0]
    if len(x.users) != 1 or value(x).shape[-1] != width:
        return None
    made = _whole_op(x) or _silu_mul(x) or _norm(x)
    if made is None:
        return None
    inputs = [made.x] if made.residual is None else [made.x, made.residual]
    if made.kind != fused.SILU_MUL and made.residual is None:
        for terms in _in_order(made.x, aten.add.Tensor):
            if all(_before_casts(term, dtype) and _same_shape(term, made.x) for term in terms):
                inputs, made.summed = list(terms), _uncast(made.x)
    sources: list[Any] = [_before_casts(node, dtype) for node in inputs]
    vectors = [node for node in (made.weight, made.bias) if node is not None]
    if None in sources or any(value(vector).shape != (width,) for vector in vectors):
        return None
    made.x, made.residual = sources[0], sources[1] if len(sources) == 2 else None
    return made


def value(node: Node) -> Any:
    """The fake tensor that stands for a node's result."""
    return node.meta["val"]


def _whole_op(node: Any) -> Producer | None:
    """vLLM's own ops, which it lowers to kernels after this pass."""
    if str(node.target) == "vllm_ir.rms_norm.default" and not any(node.args[3:]):
        x, weight, eps = node.args[:3]
        return Producer("rms_norm", x, weight=weight, eps=eps)
    if not _is(node, operator.getitem):
        return None
    op, index = node.args
    if str(op.target) == "vllm_ir.fused_add_rms_norm.default" and index == 0:
        x, residual, weight, eps, *partial_variance = op.args
        summed = next((user for user in op.users if user.args[1] == 1), None)
        made = Producer("rms_norm", x, residual, weight, eps=eps, summed=summed)
        return None if any(partial_variance) else made
    if op.args and str(op.args[0]) == "_C.silu_and_mul.default" and "input" in op.kwargs:
        return Producer(fused.SILU_MUL, op.kwargs["input"])  # under auto_functionalized
    return None


def _silu_mul(node: Node) -> Producer | None:
    for activated, up in _both_orders(node, aten.mul.Tensor):
        gate = _silu_input(activated)
        (whole, first), (other, second) = _half(gate), _half(_uncast(up))
        if whole is not None and whole is other and (first, second) == (0, 1):
            return Producer(fused.SILU_MUL, whole)
    return None


def _silu_input(node: Node) -> Node | None:
    """x, if `node` is x * sigmoid(x) or x / (1 + exp(-x))."""
    for x, factor in _both_orders(node, aten.mul.Tensor):
        if _inside(factor, aten.sigmoid.default) is _uncast(x):
            return _uncast(x)
    for x, divisor in _in_order(node, aten.div.Tensor):
        for power, one in _both_orders(divisor, aten.add.Tensor):
            if one == 1 and _inside(power, aten.exp.default, aten.neg.default) is _uncast(x):
                return _uncast(x)
    return None


def _half(node: Any) -> tuple[Node | None, int | None]:
    """The tensor of which `node` is a half along the last dimension, and which half."""
    if _is(node, aten.slice.Tensor) and len(node.args) == 4:
        whole, dim, start, _ = node.args
        index = {0: 0, value(node).shape[-1]: 1}.get(start)
    elif _is(node, operator.getitem) and _is(node.args[0], *_SPLITS):
        (whole, _, *dims), index = node.args[0].args, node.args[1]
        dim = dims[0] if dims else 0
    else:
        return None, None
    shape = value(whole).shape
    is_half = dim % len(shape) == len(shape) - 1 and shape[-1] == 2 * value(node).shape[-1]
    return (whole, index) if is_half else (None, None)


def _norm(node: Node) -> Producer | None:
    """(x or x - mean) * rsqrt(variance + eps), then perhaps a weight, then perhaps a bias."""
    bias = weight = None
    for inner, vector in _both_orders(node, aten.add.Tensor):
        if _is_vector(vector):
            node, bias = inner, _uncast(vector)
    for inner, vector in _both_orders(node, aten.mul.Tensor):
        if _is_vector(vector):
            node, weight = inner, _uncast(vector)
    for x, factor in _both_orders(node, aten.mul.Tensor):
        for variance, eps in _in_order(_inside(factor, aten.rsqrt.default), aten.add.Tensor):
            if isinstance(eps, float) and (found := _normalized(_uncast(x), _uncast(variance))):
                return Producer(*found, weight=weight, bias=bias, eps=eps)
    return None


def _normalized(x: Any, variance: Any) -> tuple[str, Node] | None:
    if _is(variance, aten.mean.dim) and _is_along_rows(variance):
        for base, power in _in_order(variance.args[0], aten.pow.Tensor_Scalar):
            if _uncast(base) is x and power == 2:
                return "rms_norm", base
    if _is(variance, operator.getitem) and variance.args[1] == 0:
        moments = variance.args[0]
        if _is(moments, aten.var_mean.correction) and moments.kwargs.get("correction") == 0:
            for base, mean in _in_order(x, aten.sub.Tensor):
                is_centred = _is(mean, operator.getitem) and mean.args == (moments, 1)
                is_same = _uncast(base) is _uncast(moments.args[0])
                if is_centred and is_same and _is_along_rows(moments):
                    return "layer_norm", base
    return None


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def _uncast(node: Any) -> Any:
    while _is(node, CAST):
        node = node.args[0]
    return node


def _before_casts(node: Any, dtype: torch.dtype) -> Node | None:
    """The nearest tensor of `dtype` that `node` is, or was cast from."""
    while isinstance(node, Node) and getattr(value(node), "dtype", None) != dtype:
        node = node.args[0] if _is(node, CAST) else None
    return node if isinstance(node, Node) else None


def _inside(node: Any, *functions: Any) -> Any:
    """x, if `node` is f(g(x)) for the `functions` f and g."""
    for function in functions:
        node = _uncast(node)
        node = node.args[0] if _is(node, function) else None
    return _uncast(node)


def _in_order(node: Any, operation: Any) -> list[tuple[Any, ...]]:
    """The operands of `node`, in a list that is empty unless it is `operation`."""
    node = _uncast(node)
    return [node.args] if _is(node, operation) and not node.kwargs else []


def _both_orders(node: Any, operation: Any) -> list[tuple[Any, ...]]:
    return [order for pair in _in_order(node, operation) for order in (pair, pair[::-1])]


def _is_vector(node: Any) -> bool:
    return (
        isinstance(node, Node) and isinstance(value(node), torch.Tensor) and value(node).dim() == 1
    )


def _is_along_rows(reduction: Any) -> bool:
    x, dims, *keepdim = reduction.args
    keeps = any(keepdim) or reduction.kwargs.get("keepdim", False)
    return keeps and list(dims) in ([-1], [value(x).dim() - 1])


def _same_shape(a: Node, b: Node) -> bool:
    # Comparing symbolic sizes themselves would add guards to the graph.
    return str(value(a).shape) == str(value(b).shape)
