"""Recognises linear layers among a model's modules, and exchanges them."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxfp4_linear.experts import MXFP4Experts
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.ops.calls import signature
from weight_tools.codec import MXFP4Tensor
from weight_tools.model.servers import fused_name

_REPLACED, _CONVERSIONS = "_mxfp4_replaced", "_mxfp4_conversions"


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which holds [K, N]."""
    return type(module).__name__ == "Conv1D" and isinstance(module.weight, Tensor)


def linear_weight(module: nn.Module) -> Tensor | None:
    """The [N, K] weight of a module that does nothing but `x @ weight.T + bias`."""
    if is_conv1d(module):
        return module.get_parameter("weight").T
    kind = type(module)
    is_plain = kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
    # nn.MultiheadAttention's output layer is never called, and its class says so.
    is_called = kind is not nn.modules.linear.NonDynamicallyQuantizableLinear
    return module.weight if isinstance(module, nn.Linear) and is_plain and is_called else None


def dense_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """An nn.Linear around existing tensors."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear.eval()


class Piece(NamedTuple):
    """What a linear layer, or one projection of an expert, is made from."""

    weight: MXFP4Tensor | Tensor
    bias: Tensor | None
    transform: Tensor | None = None
    activations: str = "auto"

    def module(self, dtype: torch.dtype) -> nn.Module:
        weight, bias, transform, activations = self
        if isinstance(weight, Tensor):
            return dense_linear(weight, bias)
        return MXFP4Linear(weight, bias, activations=activations, transform=transform, dtype=dtype)


def packed_modules(model: nn.Module) -> Iterator[MXFP4Linear | MXFP4Experts]:
    return (module for module in model.modules() if isinstance(module, MXFP4Linear | MXFP4Experts))


def count_weights(module: MXFP4Linear | MXFP4Experts) -> int:
    if isinstance(module, MXFP4Linear):
        return module.in_features * module.out_features
    rows = module.nonlinearity.rows(module.intermediate_size) + module.intermediate_size
    return module.num_experts * rows * module.hidden_size


def are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and one.equal(other))


def keep_conversions(model: nn.Module) -> None:
    """Keep transformers' record of how the checkpoint's names differ, for `outline`."""
    vars(model).setdefault(_CONVERSIONS, vars(model).get("_weight_conversions"))


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, leaf = path.rpartition(".")
    owner = model.get_submodule(parent)
    if is_conv1d(earlier := owner.get_submodule(leaf)):
        remember(module, earlier)
    setattr(owner, leaf, module.train(owner.training))


def remember(module: nn.Module, replaced: nn.Module) -> nn.Module:
    """Keep the form of what `module` stands for, without its values, for `outline`."""
    vars(module)[_REPLACED] = outline(replaced)
    return vars(module)[_REPLACED]


def outline(module: nn.Module, seen: dict[int, Any] | None = None) -> Any:
    """`module` as transformers built it, on the meta device. What is tied stays tied."""
    seen = {} if seen is None else seen
    if id(module) in seen:
        return seen[id(module)]
    if _REPLACED in vars(module):
        result = vars(module)[_REPLACED]
    elif isinstance(module, MXFP4Linear):
        weight = torch.empty(module.weight.shape, dtype=module.weight.dtype, device="meta")
        result = dense_linear(weight, _on_meta(module.bias, seen))
    else:
        result = copy.copy(module)
        vars(result).update(
            _parameters={key: _on_meta(t, seen) for key, t in module._parameters.items()},
            _buffers={key: _on_meta(t, seen) for key, t in module._buffers.items()},
            _modules={
                key: None if child is None else outline(child, seen)
                for key, child in module._modules.items()
            },
        )
        if _CONVERSIONS in vars(module):
            vars(result)["_weight_conversions"] = vars(module)[_CONVERSIONS]
    return seen.setdefault(id(module), result)


def share_transforms(model: nn.Module) -> None:
    """Let layers that read the same input hold one copy of their transform."""
    first: dict[str, Tensor] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, MXFP4Linear) and layer.transform is not None:
            shared = first.setdefault(fused_name(path), layer.transform)
            if signature(shared) == signature(layer.transform) and shared.equal(layer.transform):
                layer.transform = shared


def _on_meta(tensor: Tensor | None, seen: dict[int, Any]) -> Any:
    if tensor is None:
        return None
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    is_parameter = isinstance(tensor, nn.Parameter)
    return seen.setdefault(id(tensor), nn.Parameter(meta, False) if is_parameter else meta)
