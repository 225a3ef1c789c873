"""Recognises linear layers among a model's modules, and exchanges them."""

import dis
import functools
import inspect
import itertools

from torch import Tensor, nn

from mxfp4_linear.linear import MXFP4Linear
from weight_tools.checkpoint.names import fused_name


def linear_weight(module: nn.Module) -> Tensor | None:
    """The [N, K] weight of a module that does nothing but `x @ weight.T + bias`."""
    kind = type(module)
    if kind.__name__ == "Conv1D" and isinstance(module.weight, Tensor):
        return module.weight.T
    is_plain = kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
    return module.weight if isinstance(module, nn.Linear) and is_plain else None


def weight_is_read(model: nn.Module, path: str) -> bool:
    """Whether the layer's owner uses `layer.weight` itself, which a packed layer does not have."""
    parent, _, leaf = path.rpartition(".")
    owner: type = type(model.get_submodule(parent))
    return leaf in _read_children(owner)


def dense_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """An nn.Linear around existing tensors."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear.eval()


def hollow_tensor(like: Tensor) -> Tensor:
    """Zeros of the same shape and dtype that take no memory."""
    return like.new_zeros((), device="cpu").expand(like.shape)


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, leaf = path.rpartition(".")
    owner = model.get_submodule(parent)
    setattr(owner, leaf, module.train(owner.training))


def share_transforms(model: nn.Module) -> None:
    """Let layers that read the same input hold one copy of their transform."""
    first: dict[str, Tensor] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, MXFP4Linear) and layer.transform is not None:
            shared = first.setdefault(fused_name(path), layer.transform)
            if shared.dtype == layer.transform.dtype and shared.equal(layer.transform):
                layer.transform = shared


@functools.cache
def _read_children(owner: type) -> frozenset[str]:
    """Each `child` for which a method that runs at inference holds `.child.weight`."""
    children = set()
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if "init" not in name and "reset" not in name:
            steps = itertools.pairwise(dis.get_instructions(inspect.unwrap(method)))
            children |= {
                first.argval
                for first, second in steps
                if (first.opname, second.argval) == ("LOAD_ATTR", "weight")
            }
    return frozenset(children)
