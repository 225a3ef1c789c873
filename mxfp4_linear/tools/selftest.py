"""Every path of the device at hand, checked against the reference."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.integrations.devices import device_name
from mxfp4_linear.planning.experts import best_of_each_path
from mxfp4_linear.planning.experts_problem import ExpertsPlan
from mxfp4_linear.tools import selftest_kernels
from mxfp4_linear.tools.experts_workload import ExpertsWorkload, RoutedTokens
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.timing import Replay
from mxfp4_linear.tools.versions import installed_versions
from mxfp4_linear.tools.workload import Mismatch, Tokens, Workload
from weight_tools.codec import ACTIVATIONS, dequantize
from weight_tools.progress import Progress, silent


class _Case(NamedTuple):
    shape: Shape | ExpertsShape
    options: dict[str, Any]


# On these, each path runs whether or not it would be chosen: whole and split, fused and apart.
_EVERY_PATH = (
    _Case(Shape(5, 200, 2920), {"bias": True}),
    _Case(Shape(11, 2200, 832), {"bias": True}),
    _Case(Shape(150, 512, 1024), {}),
)
_AS_PLANNED = (
    _Case(Shape(1, 13, 75), {}),
    _Case(Shape(19, 96, 640), {"dtype": torch.float16, "bias": True}),
    _Case(Shape(3, 96, 640), {"dtype": torch.float32}),
    _Case(Shape(20, 96, 640), {"transform_block": 32}),
    _Case(Shape(7, 96, 640), {"batch_invariant": True}),
)
_EXPERTS = _Case(ExpertsShape(7, 5, 3, 352, 104), {})
# Where h is not quantized, the last place of a nonlinearity cannot flip a code.
_EXPERTS_UNROUNDED = _Case(
    ExpertsShape(3, 4, 2, 96, 64), {"nonlinearity": "swiglu_oai", "bias": True}
)


@dataclass
class Result:
    what: str
    activations: str
    shape: tuple[int, ...]  # M, N, K; for experts M, E, top k, H, I
    error: str | None


@dataclass
class Report:
    ok: bool
    device: str
    family: str
    versions: dict[str, str]
    unavailable: list[str]  # what is not installed, is switched off or failed the check at load
    results: list[Result]


def selftest(
    device: torch.device | str,
    activations: tuple[str, ...] = ACTIVATIONS,
    progress: Progress = silent,
    tiles: bool = True,
) -> Report:
    """With `tiles`, each tile, producer and transform of a GPU runs too, which takes minutes."""
    device = torch.device(device)
    family = backends.detect(device)
    backend = backends.backend_of(family)
    # Now, because a fault can leave the GPU unusable.
    name, versions = device_name(device), installed_versions()
    cases = [
        (each, case) for each in activations for case in (*_EVERY_PATH, *_AS_PLANNED, _EXPERTS)
    ]
    cases += [(each, _EXPERTS_UNROUNDED) for each in activations if each == "bf16"]
    results: list[Result] = []
    with torch.inference_mode(), torch.cuda.device_of(torch.empty(0, device=device)):
        unavailable = {path for each in activations for path in backend.unavailable(device, each)}
        for done, (each, case) in enumerate(cases):
            progress("testing", done, len(cases))
            results += _results(case, device, each)
            failed_at_load = backend.failed_checks(device, each)
            if case is _EVERY_PATH[0] and failed_at_load:
                error = f"failed and replaced: {', '.join(sorted(failed_at_load))}"
                results.append(Result("the check at load", each, case.shape, error))
        progress("testing", len(cases), len(cases))
        for each in activations if tiles and family.name != "cpu" else ():
            results += _of_kernels(selftest_kernels.checks(family, device, each), each, progress)
    ok = not any(result.error for result in results)
    return Report(ok, name, family.name, versions, sorted(unavailable), results)


def _of_kernels(
    checks: list[selftest_kernels.Check], activations: str, progress: Progress
) -> Iterator[Result]:
    from mxfp4_linear.backends.launch import compile_in_parallel  # imports Triton

    stage = f"tiles for {activations}"
    progress(stage, 0, len(checks))
    with compile_in_parallel():
        for check in checks:
            with contextlib.suppress(Exception):  # the check meets it again, and reports it
                check.fault()
    for done, check in enumerate(checks, 1):
        try:
            fault = check.fault()
        except Exception as error:  # the report must come out, whatever the device does
            fault = f"{type(error).__name__}: {error}"
        yield Result(check.name, activations, check.shape, fault)
        progress(stage, done, len(checks))


def _results(case: _Case, device: torch.device, activations: str) -> Iterator[Result]:
    what = "loading"
    try:
        if isinstance(case.shape, ExpertsShape):
            experts = ExpertsWorkload(case.shape.sizes, device, activations, **case.options)
            checks = dict(_experts_checks(experts.tokens(case.shape.m)))
        else:
            m, n, k = case.shape
            checks = dict(
                _checks(case, Workload(n, k, device, activations, **case.options).tokens(m))
            )
    except Exception as error:  # the report must come out, whatever the device does
        yield Result(what, activations, case.shape, f"{type(error).__name__}: {error}")
        return
    for what, check in checks.items():
        try:
            check()
            yield Result(what, activations, case.shape, None)
        except Exception as error:
            yield Result(what, activations, case.shape, f"{type(error).__name__}: {error}")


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


def _experts_checks(tokens: RoutedTokens) -> Iterator[tuple[str, Callable[[], None]]]:
    workload = tokens.workload
    call, name = (workload.module, tokens.last), f"experts({workload.module.nonlinearity.name})"

    def check_plan(plan: ExpertsPlan) -> None:
        tokens.check(tokens.forced(plan)(call))

    def check_replay() -> None:
        if workload.family != backends.detect(workload.device):
            raise Mismatch("the device's own kernels failed the check at load, and were replaced")
        replay = Replay(tokens.run, [call], least_calls=2)
        replay.microseconds(replays=1)
        tokens.check(replay.result)

    yield name, check_replay
    for plan in best_of_each_path(tokens.problem, workload.family):
        yield f"{name}, {plan.path}", partial(check_plan, plan)
