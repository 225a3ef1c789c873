"""`layer.weight`: a tensor that holds no values, for model code that reads or writes a weight."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mxfp4_linear.notices import warn_once

# torch.compiler.disable, without importing the compiler. A traced graph would lose writes.
outside_compiled_graphs: Any = torch._disable_dynamo

aten = torch.ops.aten
_MULTIPLICATIONS = aten.mul_.Tensor, aten.mul_.Scalar
_DIVISIONS = aten.div_.Tensor, aten.div_.Scalar


class Owner(Protocol):
    """The layer that holds the values, packed."""

    in_features: int
    out_features: int

    def read_weight(self) -> Tensor: ...

    def write_weight(self, values: Tensor) -> None: ...

    def scale_weight(self, factor: float) -> None: ...


class LazyWeight(Tensor):
    """A view of its owner's [N, K] matrix. Each use dequantizes, and each write packs anew.

    Views of it are lazy too, so that a write through `weight.data` or `weight[0]` is not lost.
    """

    owner: Owner
    _is_hf_initialized = True  # or transformers would draw random values for it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, owner: Owner, like: Tensor, device: torch.device) -> "LazyWeight":
        """`like` is a meta tensor with the view's dtype, shape, strides and offset."""
        lazy = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        lazy.owner = owner
        return lazy

    @classmethod
    @outside_compiled_graphs
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Only once `reshape` or `to` is taken apart does it show whether it makes a view.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return args[0]._lazy_views(op, args[1:], kwargs)
        written = _written_arguments(op, args, kwargs)
        if written and torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} cannot reshape an MXFP4 layer's weight in place")
        if written and (factor := _uniform_factor(op, args)) is not None:
            args[0].owner.scale_weight(factor)
            return args[0]
        return _run_on_values(op, args, kwargs, written)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @outside_compiled_graphs
    def data(self, values: Tensor) -> None:
        if not self.is_whole():
            raise RuntimeError("cannot assign to `data` of a part of an MXFP4 layer's weight")
        self.owner.write_weight(values)

    def is_whole(self) -> bool:
        shape = self.owner.out_features, self.owner.in_features
        return self.shape == shape and self.is_contiguous()

    def data_ptr(self) -> int:
        raise RuntimeError("an MXFP4 layer's weight has no address: clone() gives its values")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write could not reach the layer
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def _within(self, matrix: Tensor) -> Tensor:
        flat = matrix.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _lazy_views(self, op: Any, args: Any, kwargs: Any) -> Any:
        widest = torch.empty(
            self.owner.out_features, self.owner.in_features, dtype=torch.float64, device="meta"
        )
        views = op(self._within(widest), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):  # as torch requires of a view
            return tree_map_only(Tensor, lambda v: LazyWeight(self.owner, v, self.device), views)


def _written_arguments(op: Any, args: Any, kwargs: Any) -> list[LazyWeight]:
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, LazyWeight)]


def _uniform_factor(op: Any, args: Any) -> float | None:
    """The number by which `op` multiplies the whole matrix, if that is all it does."""
    if op not in (*_MULTIPLICATIONS, *_DIVISIONS) or not args[0].is_whole():
        return None
    if isinstance(args[1], Tensor) and args[1].numel() != 1:
        return None
    number = float(args[1])
    return number if op in _MULTIPLICATIONS else 1 / number if number else None


def _run_on_values(op: Any, args: Any, kwargs: Any, written: list[LazyWeight]) -> Any:
    warn_once(
        "model code uses the values of an MXFP4 layer's `weight` instead of calling the layer, "
        "so each use dequantizes it: a slower path, on which activations are not quantized"
    )
    matrices: dict[Owner, Tensor] = {}
    stands_for: dict[int, tuple[Tensor, LazyWeight]] = {}

    def values_of(lazy: LazyWeight) -> Tensor:
        if lazy.owner not in matrices:
            matrices[lazy.owner] = lazy.owner.read_weight()
        values = lazy._within(matrices[lazy.owner])
        stands_for[id(values)] = values, lazy
        return values

    args, kwargs = tree_map_only(LazyWeight, values_of, (args, kwargs))
    result = op(*args, **kwargs)
    for owner in {lazy.owner for lazy in written}:
        owner.write_weight(matrices[owner])
    # An op that writes returns its argument.
    return tree_map_only(Tensor, lambda t: stands_for.get(id(t), (t, t))[1], result)
