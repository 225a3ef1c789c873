"""Launching a Triton kernel with little host work."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
from torch import Tensor
from triton.runtime.jit import JITCallable

Launch = Callable[[Sequence[Any]], None]

_compiled_only: ContextVar[list[Any] | None] = ContextVar("compiled_only", default=None)


class Kernel:
    """A Triton function with its grid, constants and options fixed.

    The first call goes through Triton's JIT. Later ones skip its argument analysis, so their
    arguments must have the same types, alignment and device. Constants come last in the signature.
    """

    def __init__(self, function: Any, grid: tuple[int, ...], **constants_and_options: Any) -> None:
        self.function, self.keywords = function, constants_and_options
        self.grid = (*grid, 1, 1)[:3]
        self.launch: Launch | None = None

    def __call__(self, *arguments: Any) -> None:
        if self.launch is not None:
            return self.launch(arguments)
        for function in self.function, *self.keywords.values():
            _hash_callees_first(function)
        values = self._jit_arguments(arguments)
        if (collected := _compiled_only.get()) is not None:
            collected.append(self.function.warmup(*values, grid=self.grid, **self.keywords))
        # Triton's interpreter compiles nothing, and so returns nothing.
        elif compiled := self.function[self.grid](*values, **self.keywords):
            self.launch = self._launcher(compiled, arguments)

    def _jit_arguments(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def _launcher(self, compiled: Any, example: Sequence[Any]) -> Launch:
        return self._bind(compiled, compiled.run, example)

    def _bind(self, compiled: Any, run: Callable[..., None], example: Sequence[Any]) -> Launch:
        driver = triton.runtime.driver.active
        current_stream, device = driver.get_current_stream, driver.get_current_device()
        constants = [self.keywords[n] for n in self.function.arg_names if n in self.keywords]
        grid = self.grid
        handles = compiled.function, compiled.packed_metadata, None, None, None  # and no hooks
        # Given a tensor, Triton asks the GPU's driver about its address on every launch.
        pointers = [i for i, a in enumerate(example) if isinstance(a, Tensor) and a.is_cuda]

        def launch(arguments: Sequence[Any]) -> None:
            values = [*arguments, *constants]
            for i in pointers:
                values[i] = values[i].data_ptr()
            run(*grid, current_stream(device), *handles, *values)

        return launch


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, new kernels compile but do not run. Yields the list of what they compiled to."""
    collected: list[Any] = []
    token = _compiled_only.set(collected)
    try:
        yield collected
    finally:
        _compiled_only.reset(token)


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """`compile_only` on several threads. A kernel that fails to compile fails on its first run."""
    with (
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        compile_only(),
    ):
        yield


def _hash_callees_first(function: Any) -> None:
    """Make a kernel's key in Triton's disk cache the same in every process.

    The key depends on which of its callees were hashed before it, and so on what ran earlier.
    """
    if isinstance(function, JITCallable) and function.hash is None:
        scope = function.get_capture_scope()
        for name in re.findall(r"\w+", function.src):
            if name != function.__name__:
                _hash_callees_first(scope.get(name))
        hash(function)
