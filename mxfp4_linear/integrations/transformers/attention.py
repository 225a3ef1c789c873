"""Runs attention one window at a time, so that memory holds the scores of only one.

Calibration must see each linear's input for all windows at once, so the batch cannot simply be
split around the whole layer.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


@contextmanager
def window_by_window(layer: nn.Module, windows: int, is_eager: bool) -> Iterator[None]:
    """While it lasts, the decoder `layer` computes attention for each of its `windows` apart."""
    with ExitStack() as stack:
        if windows > 1 and is_eager:
            for module in _attention_modules(layer):
                replay = partial(_replay, module, module.forward, windows)
                stack.enter_context(calling(module, replay))
        elif windows > 1:
            stack.enter_context(_SplitFusedAttention(windows))
        yield


class _SplitFusedAttention(TorchFunctionMode):
    """torch's fused attention falls back to whole score matrices for some shapes and masks."""

    def __init__(self, windows: int) -> None:
        super().__init__()
        self._windows = windows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        parts = _split((args, kwargs or {}), self._windows)
        return torch.cat([func(*own, **named) for own, named in parts])


class _Reached(Exception):
    """Stops a window at the first linear whose output is not known yet."""

    def __init__(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self.forward, self.x = forward, x


def _replay(
    module: nn.Module, forward: Callable[..., Any], windows: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Eager attention has no function in common to split, so the whole module is.

    Every window runs up to a linear that is overridden, which is then called once for them all.
    They start again with its output known, until they get through.
    """
    known: list[tuple[Tensor, ...]] = []
    answers: Iterator[Tensor] = iter(())

    def answer(override: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if (y := next(answers, None)) is None:
            raise _Reached(override, x)
        return y.clone()  # the model may change it in place

    with ExitStack() as stack:
        for linear in module.modules():
            if isinstance(linear, nn.Linear) and "forward" in vars(linear):
                stack.enter_context(calling(linear, partial(answer, linear.forward)))
        x, heads = None, getattr(module, "num_heads", 1)
        while True:
            inputs, results = [], []
            for index, (own, named) in enumerate(_split((args, kwargs), windows, heads)):
                answers = iter([outputs[index] for outputs in known])
                try:
                    results.append(tree_map_only(Tensor, _unless_scores, forward(*own, **named)))
                except _Reached as reached:
                    override = reached.forward
                    inputs.append(reached.x)
            if results:
                return _join(results)
            # Linears that read one tensor are recognized by its identity.
            whole = torch.cat(inputs)
            x = x if x is not None and torch.equal(x, whole) else whole
            known.append(override(x).split([len(part) for part in inputs]))


def _attention_modules(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if "Attention" in type(child).__name__:
            yield child
        else:
            yield from _attention_modules(child)


def _split(arguments: Any, windows: int, heads: int = 1) -> Iterator[Any]:
    """Each window's part of every tensor that has one."""

    def part(index: int, tensor: Tensor) -> Tensor:
        if tensor.dim() == 3 and tensor.shape[1] == 1:  # ALiBi: by head, and maybe by window too
            is_batched = heads > 1 and len(tensor) == windows * heads
        else:
            is_table = tensor.dim() < (3 if tensor.is_floating_point() else 2)
            is_batched = not is_table and len(tensor) == windows
        return tensor.chunk(windows)[index] if is_batched else tensor

    return (tree_map_only(Tensor, partial(part, index), arguments) for index in range(windows))


def _unless_scores(tensor: Tensor) -> Tensor | None:
    return None if tensor.dim() == 4 else tensor


def _join(results: list[Any]) -> Any:
    if isinstance(results[0], tuple | list):
        return tuple(_join(list(same)) for same in zip(*results, strict=True))
    return torch.cat(results) if isinstance(results[0], Tensor) else results[0]


@contextmanager
def calling(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """With `forward` in place of the module's own, or of one that another library has put there."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier is not None:
            vars(module)["forward"] = earlier
