"""Launching a Triton kernel with little host work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_compiled_only: ContextVar[list[Any] | None] = ContextVar("compiled_only", default=None)


class Kernel:
    """A Triton function with its grid, constants and options fixed.

    The first call goes through Triton's JIT. Later ones skip its argument analysis, so their
    arguments must have the same types and alignment. Constants come last in the signature.
    """

    def __init__(self, function: Any, grid: tuple[int, ...], **constants_and_options: Any) -> None:
        self.function, self.keywords = function, constants_and_options
        self.grid = (*grid, 1, 1)[:3]
        self.constants = [self.keywords[n] for n in function.arg_names if n in self.keywords]
        self.launch: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.launch is not None:
            self.launch(*arguments, *self.constants)
        elif (collected := _compiled_only.get()) is not None:
            collected.append(self.function.warmup(*arguments, grid=self.grid, **self.keywords))
        # Triton's interpreter compiles nothing, and so returns nothing.
        elif compiled := self.function[self.grid](*arguments, **self.keywords):
            self.launch = compiled[self.grid]


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, new kernels compile but do not run. Yields the list of what they compiled to."""
    collected: list[Any] = []
    token = _compiled_only.set(collected)
    try:
        yield collected
    finally:
        _compiled_only.reset(token)
