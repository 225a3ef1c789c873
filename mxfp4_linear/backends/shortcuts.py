"""All use of torch's and Triton's private interfaces that is there to save time.

Each saves over 2 microseconds of a call; `docs/performance.md` has the figures. Callers ask
`is_tested` first, and take the public route on any other release.
"""

import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor

from mxfp4_linear.notices import info_once

TESTED = {"torch": ("2.11", "2.13"), "triton": ("3.6", "3.8", "3.9")}
_KEPT_ENCODINGS = 16384  # a layer has two for each tile that it uses, and each x has one

Launcher = Callable[..., None]


class Tiling(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def describe(self, address: int) -> Any: ...

    def __hash__(self) -> int: ...


def is_tested(library: ModuleType) -> bool:
    release = ".".join(library.__version__.split(".")[:2])
    if release not in TESTED[library.__name__]:
        info_once(
            f"{library.__name__} {release} has not been tested with this package, so eager calls "
            "keep to its public interface, which costs the host a few microseconds more"
        )
    return release in TESTED[library.__name__]


_is_torch_tested = functools.cache(lambda: is_tested(torch))


def is_unobserved(x: Tensor) -> bool:
    """Whether no compiler, tracer, profiler, mode or subclass would see an op on `x`.

    Then its implementation may be called directly, past the dispatcher.
    """
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or not _is_torch_tested()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def multiply_e4m3(
    x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor], bias: Tensor | None, out: Tensor
) -> None:
    """Each is (values, scales). torch's public form of this cannot write into `out`."""
    scales = {"scale_a": x[1], "scale_b": w[1]}
    torch._scaled_mm(
        x[0], w[0], **scales, bias=bias, out_dtype=out.dtype, use_fast_accum=False, out=out
    )


def direct_launcher(
    compiled: Any, grid: tuple[int, ...], tilings: Sequence[Tiling], starts_early: bool
) -> Launcher:
    """`compiled[grid]` without Triton's launch hooks. Tensors stand for its TMA descriptors.

    Triton would encode each descriptor anew on every launch, which takes longer than the launch.
    """
    import triton

    driver = triton.runtime.driver.active
    current_stream, device = driver.get_current_stream, driver.get_current_device()
    run, encoders = compiled.run, []
    if tilings:
        pairs = zip(tilings, compiled.metadata.tensordesc_meta, strict=True)
        encoders = [_encoder(tiling, json.dumps(settings)) for tiling, settings in pairs]
    if tilings or not starts_early:
        ranks = tuple(len(tiling.shape) for tiling in tilings)
        run = _encoded_launcher(compiled, ranks, starts_early)
    settings = compiled.function, compiled.packed_metadata, None, None, None

    def launch(*arguments: Any) -> None:
        encoded: list[Any] = []
        for encoder, tensor in zip(encoders, arguments, strict=False):
            encoded += encoder(tensor.data_ptr())
        run(*grid, current_stream(device), *settings, *encoded, *arguments[len(encoders) :])

    return launch


def hash_callees_first(function: Any, callers: tuple[str, ...] = ()) -> None:
    """Make a kernel's key in Triton's disk cache the same in every process.

    The key depends on which of its callees were hashed before it, and so on what ran earlier.
    """
    from triton.runtime.jit import JITCallable

    if isinstance(function, JITCallable) and function.hash is None:
        scope, callers = function.get_capture_scope(), (*callers, function.__name__)
        for name in re.findall(r"\w+", function.src):
            if name not in callers:  # a docstring may name one
                hash_callees_first(scope.get(name), callers)
        hash(function)


@functools.cache
def _encoded_launcher(compiled: Any, ranks: tuple[int, ...], starts_early: bool) -> Any:
    """Triton's launcher for descriptors that are encoded already. Every M of a kernel shares it."""
    import triton

    # An encoding, a shape and strides stand for each descriptor.
    encoded = [kind for rank in ranks for kind in ("nvTmaDesc", *["i32"] * rank, *["i64"] * rank)]
    others = [*compiled.src.signature.values()][len(ranks) :]
    return triton.runtime.driver.active.launcher_cls(
        SimpleNamespace(signature=dict(enumerate([*encoded, *others]))),
        compiled.metadata._replace(tensordesc_meta=None, launch_pdl=starts_early),
    )


@functools.lru_cache(maxsize=_KEPT_ENCODINGS)
def _encoder(tiling: Tiling, settings_json: str) -> Callable[[int], list[Any]]:
    """One for all kernels that read such a tensor, so that they share its encodings."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    settings = json.loads(settings_json)
    # After 3.6, Triton added a parameter that NVIDIA's encoding does not use.
    unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
    return functools.partial(
        _encoded, lambda address: make_tensordesc_arg(tiling.describe(address), settings, *unused)
    )


@functools.lru_cache(maxsize=_KEPT_ENCODINGS)
def _encoded(encoder: Callable[[int], list[Any]], address: int) -> list[Any]:
    return encoder(address)
