"""Compiling and timing plans in other processes, so that a plan that crashes costs only itself."""

import functools
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from mxfp4_linear import backends
from mxfp4_linear.backends.packed import PackedExperts, Route
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.ops import packing
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.experts_workload import ExpertsWorkload
from mxfp4_linear.tools.workload import Mismatch, Workload
from weight_tools.codec import quantize

_TRIAL_SECONDS = 120
_LEAST_CALLS = 12  # fewer hide how one call overlaps the next

AnyProblem = Problem | ExpertsProblem
AnyPlan = Plan | ExpertsPlan


class Outcome(NamedTuple):
    microseconds: float | None
    rejection: str | None = None


@dataclass
class _Worker:
    """A pool of processes that is replaced when one of them dies."""

    size: int
    setup: Callable[[], None] | None
    pool: ProcessPoolExecutor | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self.pool is None:
            context = multiprocessing.get_context("spawn")
            self.pool = ProcessPoolExecutor(self.size, context, _begin, (self.setup,))
        return self.pool.submit(function, *arguments)

    def stop(self) -> None:
        if self.pool:
            for process in list(self.pool._processes.values()):
                process.kill()  # one may hang on the GPU
            self.pool.shutdown(cancel_futures=True)
            self.pool = None


class Trials:
    """Many processes fill Triton's disk cache, and one times plans. `setup` runs first in each."""

    def __init__(self, device: torch.device, jobs: int, setup: Callable[[], None] | None = None):
        self.device = device
        self._compilers, self._timer = _Worker(jobs, setup), _Worker(1, setup)
        self._compiling: dict[tuple[AnyProblem, AnyPlan], Future[None]] = {}

    def __enter__(self) -> Self:
        self._timer.submit(_start, self.device)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._compilers.stop()
        self._timer.stop()

    def compile_soon(self, problem: AnyProblem, plan: AnyPlan) -> None:
        is_ours = isinstance(plan, ExpertsPlan) or plan.warps  # a library's path has no warps
        if is_ours and (problem, plan) not in self._compiling:
            job = _compile, self.device, problem, plan
            try:
                self._compiling[problem, plan] = self._compilers.submit(*job)
            except BrokenProcessPool:
                self._compilers.stop()
                self._compiling[problem, plan] = self._compilers.submit(*job)

    def time(self, problem: AnyProblem, plan: AnyPlan, replays: int) -> Outcome:
        if compiling := self._compiling.get((problem, plan)):
            compiling.exception()  # only waits: the trial meets the same error and reports it
        try:
            trial = self._timer.submit(_time, self.device, problem, plan, replays)
            outcome: Outcome = trial.result(_TRIAL_SECONDS)
            return outcome
        except Exception as error:
            self._timer.stop()  # after a fault on the GPU, its process cannot use it again
            reason = "it hung" if isinstance(error, TimeoutError) else f"it crashed: {error!r}"
            return Outcome(None, reason)


def _begin(setup: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's, which then stops us
    if setup:
        setup()


def _start(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)


def _compile(device: torch.device, problem: Any, plan: Any) -> None:
    from mxfp4_linear.backends.launch import compile_only  # only workers need Triton

    _start(device)
    backend = backends.backend_of(backends.detect(device))
    # Nothing runs, so any tensors of the right types will do.
    weight = packing.pack(quantize(torch.zeros(1, 1, device=device)), problem.activations)
    x = torch.empty(16, dtype=torch.bfloat16, device=device)
    with compile_only():
        if isinstance(problem, ExpertsProblem):
            experts = PackedExperts(weight, weight, problem.nonlinearity)
            backend.experts_runner(problem, plan)(x, Route(x.int(), x.float(), None), experts, x)
        else:
            backend.runner(problem, plan)(x, weight, x)


@torch.inference_mode()
def _time(device: torch.device, problem: AnyProblem, plan: AnyPlan, replays: int) -> Outcome:
    from triton import TritonError

    from mxfp4_linear.backends.launch import compile_only

    _start(device)
    tokens, copies = _prepared(device, problem)
    try:
        with compile_only() as kernels:
            tokens.forced(plan)(copies[0])
        if spilling := [kernel.name for kernel in kernels if _spills(kernel)]:
            return Outcome(None, f"{spilling[0]} spills registers")
        replay = timing.Replay(tokens.forced(plan), copies, _LEAST_CALLS)
        microseconds = replay.microseconds(replays)
        tokens.check(replay.result)
    except (Mismatch, TritonError) as error:
        return Outcome(None, f"{type(error).__name__}: {error}")
    return Outcome(microseconds)


def _spills(kernel: Any) -> bool:
    kernel[1, 1, 1]  # loads it, which is when Triton learns this
    return bool(kernel.n_spills)


@functools.lru_cache(maxsize=1)
def _prepared(device: torch.device, problem: AnyProblem) -> tuple[Any, list[Any]]:
    """The tokens, and what their forced plans are called with in turn."""
    if isinstance(problem, ExpertsProblem):
        sizes = problem.routing.experts, problem.routing.top_k, problem.hidden, problem.intermediate
        experts, modules = _experts(device, sizes, problem.activations)
        routed = experts.tokens(problem.m)
        return routed, routed.calls(modules, experts.copy)
    workload, copies = _weights(device, problem.n, problem.k, problem.activations)
    return workload.tokens(problem.m), copies


@functools.lru_cache(maxsize=1)
def _experts(
    device: torch.device, sizes: tuple[int, int, int, int], activations: str
) -> tuple[ExpertsWorkload, list[Any]]:
    workload = ExpertsWorkload(sizes, device, activations)
    return workload, [workload.module]


@functools.lru_cache(maxsize=1)
def _weights(
    device: torch.device, n: int, k: int, activations: str
) -> tuple[Workload, list[MXFP4Linear]]:
    workload = Workload(n, k, device, activations)
    size = workload.layer.codes.nbytes + workload.layer.scales.nbytes
    return workload, timing.cold_copies(workload.layer, size, device)
