"""Every path of the device at hand, checked against the reference."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.integrations.devices import device_name
from mxfp4_linear.tools.timing import Replay
from mxfp4_linear.tools.workload import Mismatch, Tokens, Workload
from weight_tools.codec import ACTIVATIONS, dequantize
from weight_tools.progress import Progress, silent

_PACKAGES = ("mxfp4-linear", "torch", "triton", "triton-rocm", "vllm", "amd-aiter")


class _Case(NamedTuple):
    m: int
    n: int
    k: int
    options: dict[str, Any]


# On these, each path runs whether or not it would be chosen: whole and split, fused and apart.
_EVERY_PATH = (
    _Case(5, 200, 2920, {"bias": True}),
    _Case(11, 2200, 832, {"bias": True}),
    _Case(150, 512, 1024, {}),
)
_AS_PLANNED = (
    _Case(1, 13, 75, {}),
    _Case(19, 96, 640, {"dtype": torch.float16, "bias": True}),
    _Case(3, 96, 640, {"dtype": torch.float32}),
    _Case(20, 96, 640, {"transform_block": 32}),
    _Case(7, 96, 640, {"batch_invariant": True}),
)


@dataclass
class Result:
    what: str
    activations: str
    shape: tuple[int, int, int]
    error: str | None


@dataclass
class Report:
    ok: bool
    device: str
    family: str
    versions: dict[str, str]
    unavailable: list[str]  # paths that are not installed, or that failed the check at load
    results: list[Result]


def selftest(
    device: torch.device | str,
    activations: tuple[str, ...] = ACTIVATIONS,
    progress: Progress = silent,
) -> Report:
    device = torch.device(device)
    family = backends.detect(device)
    backend = backends.backend_of(family)
    name, versions = device_name(device), _versions()  # now: a fault can leave the GPU unusable
    cases = [(each, case) for each in activations for case in (*_EVERY_PATH, *_AS_PLANNED)]
    results: list[Result] = []
    with torch.inference_mode(), torch.cuda.device_of(torch.empty(0, device=device)):
        unavailable = {path for each in activations for path in backend.unavailable(device, each)}
        for done, (each, case) in enumerate(cases):
            progress("testing", done, len(cases))
            results += _results(case, device, each)
            failed_at_load = backend.failed_checks(device, each)
            if case is _EVERY_PATH[0] and failed_at_load:
                error = f"failed and replaced: {', '.join(sorted(failed_at_load))}"
                results.append(Result("the check at load", each, case[:3], error))
    progress("testing", len(cases), len(cases))
    ok = not any(result.error for result in results)
    return Report(ok, name, family.name, versions, sorted(unavailable), results)


def _results(case: _Case, device: torch.device, activations: str) -> Iterator[Result]:
    what = "loading"
    try:
        tokens = Workload(case.n, case.k, device, activations, **case.options).tokens(case.m)
        checks = dict(_checks(case, tokens))
    except Exception as error:  # the report must come out, whatever the device does
        yield Result(what, activations, case[:3], f"{type(error).__name__}: {error}")
        return
    for what, check in checks.items():
        try:
            check()
            yield Result(what, activations, case[:3], None)
        except Exception as error:
            yield Result(what, activations, case[:3], f"{type(error).__name__}: {error}")


def _checks(case: _Case, tokens: Tokens) -> Iterator[tuple[str, Callable[[], None]]]:
    workload, layer = tokens.workload, tokens.workload.layer

    def check_plan(plan: planning.Plan) -> None:
        tokens.check(tokens.forced(plan)(layer))

    def check_replay() -> None:
        replay = Replay(lambda each: each(tokens.x), [layer], least_calls=2)
        replay.microseconds(replays=1)
        tokens.check(replay.result)

    def check_weight() -> None:
        if not torch.equal(layer.dequantize(), dequantize(workload.weight)):
            raise Mismatch("the dequantized weight is not the codec's")

    if case not in _EVERY_PATH:
        options = ", ".join(f"{name}={value}" for name, value in case.options.items())
        yield f"layer({options})", lambda: tokens.check(layer(tokens.x))
        return
    yield "dequantize", check_weight
    yield "graph replay" if tokens.x.is_cuda else "repeated calls", check_replay
    for plan in planning.best_of_each_kind(planning.ranked(tokens.problem, workload.family)):
        kind = plan.path + ", split K" * (plan.split_k > 1) + ", fused" * plan.fused
        yield kind, partial(check_plan, plan)


def _versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in installed.items() if package}
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    versions |= {name: version for name, version in toolkits.items() if version}
    return versions | {"python": platform.python_version(), "system": platform.platform()}
