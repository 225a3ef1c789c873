"""`with emulated() as gpu:` makes the CPU an MI355X, for all of the package's real code."""

import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import triton

from mxfp4_linear import backends
from mxfp4_linear.backends import withheld
from mxfp4_linear.ops import calls
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import aiter_launcher
from tests.gfx950.gpu import Gpu
from tests.gfx950.triton_driver import Driver

# What the check at load found, kept between uses as it would be in a process on that machine.
_failures, _experts_faults = defaultdict(dict), defaultdict(dict)


@contextmanager
def emulated(arch="gfx950", *, aiter=True, tamper=None, partitions=1):
    """Inside, CPU tensors are device memory, and fresh ones are filled with NaN or 0xFF.

    Layers must be built inside, so that they pack for `arch`. Yields the `Gpu`, which logs every
    launch. `aiter` says whether aiter is installed. `tamper(launch)` returns the code to run in
    place of a launch's own, and the check at load then runs afresh.
    """
    family, gpu = family_named(arch), Gpu(arch, tamper=tamper, partitions=partitions)
    failures = {} if tamper else _failures[arch, aiter]
    experts_faults = {} if tamper else _experts_faults[arch]
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(backends, "detect", lambda device: family),
            mock.patch.object(backends.backend_of(family), "failures", failures),
            mock.patch.object(backends.backend_of(family), "experts_faults", experts_faults),
            mock.patch.object(withheld, "findings", withheld.Findings()),
            _driving(gpu),
            _importable("aiter", aiter_launcher.module_for(gpu) if aiter else None),
            poisoning_fresh_memory(),
        ):
            stack.enter_context(patch)
        # The ops keep what they prepared by torch device, and the CPU is about to change meaning.
        calls.forget()
        stack.callback(calls.forget)
        yield gpu


@contextmanager
def compiling(arch="gfx950"):
    """Inside, a backend's runner compiles and logs its kernels but runs nothing."""
    gpu = Gpu(arch, sample=lambda launch: 0)
    with _driving(gpu), _importable("aiter", aiter_launcher.module_for(gpu)):
        yield gpu


@contextmanager
def _driving(gpu):
    before = triton.runtime.driver._active
    triton.runtime.driver.set_active(Driver(gpu))
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)


@contextmanager
def _importable(name, module):
    """With None for `module`, Python reports the name as not installed."""
    before = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        del sys.modules[name]
        if before:
            sys.modules[name] = before


@contextmanager
def poisoning_fresh_memory():
    """In deterministic mode, torch fills `empty` tensors with NaN or the largest integer."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
