"""Launching a Triton kernel with little host work."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton

from mxfp4_linear.backends import shortcuts

_compiled_only: ContextVar[list[Any] | None] = ContextVar("compiled_only", default=None)


class Kernel:
    """A Triton function with its grid, constants and options fixed.

    The first call goes through Triton's JIT. Later ones skip its argument analysis, so their
    arguments must have the same types, alignment and device. Constants come last in the signature.
    The first parameters may be TMA descriptors: each has a tiling, and is given as its tensor.
    Without `starts_early`, later calls of a kernel that has `launch_pdl` may go without it.
    """

    def __init__(
        self,
        function: Any,
        grid: tuple[int, ...],
        tilings: Sequence[shortcuts.Tiling] = (),
        starts_early: bool = True,
        /,
        **constants_and_options: Any,
    ) -> None:
        self.function, self.tilings, self.keywords = function, tilings, constants_and_options
        self.grid, self.starts_early = (*grid, 1, 1)[:3], starts_early
        self._constants = [self.keywords[n] for n in function.arg_names if n in self.keywords]
        self._launch: shortcuts.Launcher | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._launch is not None:
            return self._launch(*arguments, *self._constants)
        if shortcuts.is_tested(triton):
            for function in self.function, *self.keywords.values():
                shortcuts.hash_callees_first(function)
        values = self._described(arguments)
        if (collected := _compiled_only.get()) is not None:
            collected.append(self.function.warmup(*values, grid=self.grid, **self.keywords))
        # Triton's interpreter compiles nothing, and so returns nothing.
        elif compiled := self.function[self.grid](*values, **self.keywords):
            self._launch = self._launcher(compiled)

    def _described(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(self.tilings, arguments, strict=False)
        described = [tiling.describe(tensor.data_ptr()) for tiling, tensor in pairs]
        return [*described, *arguments[len(described) :]]

    def _launcher(self, compiled: Any) -> shortcuts.Launcher:
        if shortcuts.is_tested(triton):
            return shortcuts.direct_launcher(compiled, self.grid, self.tilings, self.starts_early)
        launch = compiled[self.grid]
        return lambda *arguments: launch(*self._described(arguments))


def multiprocessors() -> int:
    """Of the current device."""
    driver = triton.runtime.driver.active
    return _properties(driver.utils, driver.get_current_device())["multiprocessor_count"]


@functools.cache
def _properties(utils: Any, device: int) -> dict[str, int]:
    return dict(utils.get_device_properties(device))


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, new kernels compile but do not run. Yields the list of what they compiled to."""
    collected: list[Any] = []
    token = _compiled_only.set(collected)
    try:
        yield collected
    finally:
        _compiled_only.reset(token)


def is_compiling_only() -> bool:
    return _compiled_only.get() is not None


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """`compile_only` on several threads. A kernel that fails to compile fails on its first run."""
    with (
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        compile_only(),
    ):
        yield
