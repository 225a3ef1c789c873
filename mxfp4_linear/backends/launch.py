"""Launching a Triton kernel with little host work."""

import copy
import functools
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
Encoder = Callable[[int], list[Any]]  # from a tensor's address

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

    def _bind(
        self, compiled: Any, launcher: Any, example: Sequence[Any], encoders: Sequence[Encoder] = ()
    ) -> Launch:
        """`encoders` are for the first arguments, each of which stands for several values."""
        driver = triton.runtime.driver.active
        current_stream, device = driver.get_current_stream, driver.get_current_device()
        constants = [self.keywords[n] for n in self.function.arg_names if n in self.keywords]
        on_stream = functools.cache(functools.partial(_entry_point, launcher, compiled, self.grid))
        # Given a tensor, Triton asks the GPU's driver about its address on every launch.
        pointers = [i for i, a in enumerate(example) if isinstance(a, Tensor) and a.is_cuda]
        pointers = [i for i in pointers if i >= len(encoders)]
        last_first = [*enumerate(encoders)][::-1]

        def launch(arguments: Sequence[Any]) -> None:
            values = [*arguments, *constants]
            for i in pointers:
                values[i] = values[i].data_ptr()
            for i, encoder in last_first:
                values[i : i + 1] = encoder(values[i].data_ptr())
            call, takes_a_tuple = on_stream(current_stream(device))
            if takes_a_tuple:
                call(tuple(values))
            else:
                call(*values)

        return launch


def _entry_point(
    launcher: Any, compiled: Any, grid: tuple[int, ...], stream: int
) -> tuple[Callable[..., None], bool]:
    """What lacks only the kernel's arguments, and whether it takes those as one tuple.

    Triton's launcher takes longer than the C function that it calls, whose parameters differ
    between releases and vendors. So it is watched once, and then that function is called alike.
    """
    # The Nones turn off Triton's launch hooks.
    settings = *grid, stream, compiled.function, compiled.packed_metadata, None, None, None
    # Instrumented kernels get new scratch memory on each launch.
    scratch = any(getattr(launcher, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    if hasattr(launcher, "launch") and not scratch:
        watched, argument = copy.copy(launcher), object()
        passed: list[Any] = []
        watched.launch = lambda *values: passed.extend(values)
        watched(*settings, argument)
        if (last := passed.pop()) in (argument, (argument,)):
            return functools.partial(launcher.launch, *passed), last is not argument
    return functools.partial(launcher, *settings), False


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


def _hash_callees_first(function: Any, callers: tuple[str, ...] = ()) -> None:
    """Make a kernel's key in Triton's disk cache the same in every process.

    The key depends on which of its callees were hashed before it, and so on what ran earlier.
    """
    if isinstance(function, JITCallable) and function.hash is None:
        scope, callers = function.get_capture_scope(), (*callers, function.__name__)
        for name in re.findall(r"\w+", function.src):
            if name not in callers:  # a docstring may name one
                _hash_callees_first(scope.get(name), callers)
        hash(function)
