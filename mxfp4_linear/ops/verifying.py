"""Every kernel that a layer can reach runs on operands with one exact answer, at its real size.

Each tile, N and K is a compilation of its own, by a compiler that may never have seen it. What is
wrong or does not compile is withheld from planning, and what replaces it is verified in its turn.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.backends import withheld
from mxfp4_linear.backends.packed import Signature
from mxfp4_linear.backends.probes.common import versions
from mxfp4_linear.backends.probes.experts import ExpertsProbe
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.ops import calls
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning import experts as experts_planning
from mxfp4_linear.planning.amd.chips import HARDWARE_CONVERSION
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts_problem import ExpertsProblem
from mxfp4_linear.planning.problem import STAGING, NoPath

_FEATURES = {HARDWARE_CONVERSION: "a software quantizer", STAGING: "plain torch"}
_MORE_TOKENS = 64


class Failure(NamedTuple):
    fault: str
    suspects: list[str]  # the narrowest first
    broadest: str  # what to do without if doing without no single suspect helps


class _Checker(Protocol):
    """Holds a layer's probe. `without` is all that is unavailable."""

    def sizes(self, without: frozenset[str]) -> list[int]:
        """Token counts that between them need every kernel."""

    def failure(self, m: int, without: frozenset[str]) -> Failure | None: ...


@dataclass(frozen=True)
class Linear:
    """A kind of layer, for up to `problem.m` tokens. It keeps no tensor alive."""

    problem: Problem
    family: Family
    device: torch.device
    transform: Signature | None
    after_producers: bool


@dataclass(frozen=True)
class Experts:
    """The same, with the arguments of `ExpertsProbe`."""

    problem: ExpertsProblem
    family: Family
    device: torch.device
    biases: tuple[torch.dtype | None, ...]
    transforms: tuple[Signature | None, ...]
    route: tuple[torch.dtype, torch.dtype, torch.dtype | None]


def verify(layers: list[Linear] | list[Experts]) -> None:
    """Raises RuntimeError if a wrong kernel has nothing left to replace it."""
    known = withheld.findings.layers
    known.update(dict.fromkeys(layers))
    pending: list[Linear | Experts] = [*layers]
    while pending:
        if _condemns_one(pending.pop()):
            calls.forget()
            # Other layers may now have new plans too.
            pending = [layer for layer in known if isinstance(layer, Linear | Experts)]


def _condemns_one(layer: Linear | Experts) -> bool:
    checker: _Checker = (
        _LinearChecker(layer) if isinstance(layer, Linear) else _ExpertsChecker(layer)
    )
    device, activations = layer.device, layer.problem.activations
    without = backends.backend_of(layer.family).unavailable(device, activations)
    for m in checker.sizes(without):
        if failure := checker.failure(m, without):
            cures = (name for name in failure.suspects if _cures(checker, m, without, name))
            culprit = next(cures, failure.broadest)
            if not _leaves_a_path(checker, without | {culprit}):
                raise RuntimeError(
                    f"{failure.suspects[0]} failed its check ({failure.fault}), and no other "
                    f"kernel is left for {layer.problem}. Please report this: {versions()}"
                )
            instead = _FEATURES.get(culprit, "the next best kernel")
            withheld.condemn(culprit, device, activations, failure.fault, instead)
            return True
    return False


def _cures(checker: _Checker, m: int, without: frozenset[str], name: str) -> bool:
    if name in without or not _leaves_a_path(checker, without | {name}):
        return False
    return not checker.failure(m, without | {name})


def _leaves_a_path(checker: _Checker, without: frozenset[str]) -> bool:
    try:
        checker.sizes(without)
    except NoPath:
        return False
    return True


def _key(layer: Linear | Experts, without: frozenset[str], *kernels: Hashable) -> Hashable:
    """All that decides which machine code runs."""
    problem = replace(layer.problem, m=1, unavailable=without.intersection(_FEATURES))
    return replace(layer, problem=problem), kernels  # type: ignore[arg-type]


class _LinearChecker:
    def __init__(self, layer: Linear) -> None:
        self.layer = layer

    @cached_property
    def probe(self) -> LinearProbe:
        layer = self.layer
        return LinearProbe(layer.problem, layer.family, layer.device, layer.transform)

    def sizes(self, without: frozenset[str]) -> list[int]:
        problem = replace(self.layer.problem, unavailable=without)
        return [*planning.distinct_plans(problem, self.layer.family).values()]

    def failure(self, m: int, without: frozenset[str]) -> Failure | None:
        problem = replace(self.layer.problem, m=m, unavailable=without)
        chosen = planning.choose(problem, self.layer.family)
        # After a producer, the GEMM does not quantize inside.
        forms = [chosen, replace(chosen, fused=False)] if self.layer.after_producers else [chosen]
        for plan in forms:
            if (key := _key(self.layer, without, plan)) not in withheld.findings.right:
                for each in self._problems(problem, plan):
                    if fault := self.probe.fault(each, plan):
                        suspects = [plan.name, HARDWARE_CONVERSION, plan.path, STAGING]
                        fault = f"{fault} at M={each.m}, N={each.n}, K={each.k}"
                        return Failure(fault, suspects, plan.path)
                withheld.findings.right.add(key)
        return None

    def _problems(self, least: Problem, plan: Plan) -> Iterator[Problem]:
        """The fewest tokens that get `plan`, and if those do not fill a tile, so many."""
        yield least
        full = replace(least, m=min(plan.block_m, self.layer.problem.m))
        if full.m > least.m and planning.allows(full, plan, self.layer.family):
            yield full


class _ExpertsChecker:
    def __init__(self, layer: Experts) -> None:
        self.layer = layer

    @cached_property
    def probe(self) -> ExpertsProbe:
        layer = self.layer
        tensors = layer.biases, layer.transforms, layer.route
        return ExpertsProbe(layer.problem, layer.family, layer.device, *tensors)

    def sizes(self, without: frozenset[str]) -> list[int]:
        problem = replace(self.layer.problem, unavailable=without)
        least = experts_planning.distinct_calls(problem, self.layer.family)
        return sorted(
            {*least, *(min(planning.bucket(m), m + _MORE_TOKENS, problem.m) for m in least)}
        )

    def failure(self, m: int, without: frozenset[str]) -> Failure | None:
        problem = replace(self.layer.problem, m=m, unavailable=without)
        plan = experts_planning.choose(problem, self.layer.family)
        if (key := _key(self.layer, without, plan, m)) in withheld.findings.right:
            return None
        if fault := self.probe.fault(problem, plan):
            up, down = (
                problem.up.names(plan.path, plan.up),
                problem.down.names(plan.path, plan.down),
            )
            suspects = [up[0], down[0], HARDWARE_CONVERSION, up[1], down[1], plan.path, STAGING]
            return Failure(f"{fault} at M={m}", [*dict.fromkeys(suspects)], up[1])
        withheld.findings.right.add(key)
        return None
