"""Stands where a server's model code expects a layer's `weight`, so that reading it is an error."""

from typing import Any

import torch
from torch import nn


class NoWeight(nn.Parameter):
    """A tensor without values, whose dtype tells model code to call the layer instead."""

    @classmethod
    def on(cls, device: torch.device, dtype: torch.dtype) -> "NoWeight":
        return cls(torch.empty(0, dtype=dtype, device=device), requires_grad=False)

    @classmethod
    def of_shape(cls, shape: tuple[int, int], dtype: torch.dtype) -> "NoWeight":
        """For model code that looks at a weight's size before it has loaded. It takes no memory."""
        return cls(torch.full((), torch.nan, dtype=dtype).expand(shape), requires_grad=False)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        is_kernel = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        if is_kernel or name.strip("_") in _READS:
            raise ValueError(
                f"this model's code reads the weight of an MXFP4 layer ({name}) instead of calling "
                "the layer: put that layer, which the traceback shows, in the ignore list"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


# With no elements, any other use of the values fails too, but without saying why.
_READS = {
    *("linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "mul", "rmul"),
    *("T", "mT", "t", "transpose", "permute", "getitem", "reshape", "squeeze", "unsqueeze"),
    *("cat", "stack", "split", "chunk", "narrow", "float", "half", "bfloat16"),
}
