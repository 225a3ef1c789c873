"""What warm-up asks of a probe, and does with its answers. `tests/gfx950` runs the real probes."""

from dataclasses import replace

import pytest
import torch

from mxfp4_linear import backends, planning
from mxfp4_linear.backends import withheld
from mxfp4_linear.backends.probes.linear import LinearProbe
from mxfp4_linear.ops import calls, verifying
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.devices import family_named

H100, CPU = family_named("h100"), torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_findings(monkeypatch):
    monkeypatch.setattr(withheld, "findings", withheld.Findings())
    yield
    calls.forget()


def verify(problem):
    verifying.verify([verifying.Linear(problem, H100, CPU, None, False)])


def plan_now(problem):
    unavailable = backends.backend_of(H100).unavailable(CPU, problem.activations)
    return planning.choose(replace(problem, unavailable=unavailable), H100)


def test_a_kernel_that_is_wrong_only_in_its_last_rows_is_found(monkeypatch):
    problem = Problem(4, 512, 512)
    wrong = plan_now(problem)
    assert planning.distinct_plans(problem, H100)[wrong] < 4

    def fault(probe, problem, plan):
        return "wrong" if plan.name == wrong.name and problem.m == 4 else None

    monkeypatch.setattr(LinearProbe, "fault", fault)
    verify(problem)
    assert withheld.wrong(CPU, "bf16") == {wrong.name}


def test_a_layer_verified_earlier_is_verified_again_when_it_loses_a_kernel(monkeypatch):
    first, second, passed = Problem(1, 512, 512), Problem(1, 528, 512), []
    shared = plan_now(first)
    assert plan_now(second).name == shared.name

    def fault(probe, problem, plan):
        if (problem.n, plan.name) == (second.n, shared.name):
            return "wrong"
        return passed.append((problem.n, plan))

    monkeypatch.setattr(LinearProbe, "fault", fault)
    verify(first)
    verify(second)
    assert plan_now(first) != shared
    assert {(each.n, plan_now(each)) for each in (first, second)} <= {*passed}


def test_no_kernel_is_run_twice_on_the_same_problem(monkeypatch):
    runs = []
    monkeypatch.setattr(LinearProbe, "fault", lambda probe, *run: runs.append(run))
    verify(Problem(1, 512, 512))
    assert len(runs) == len(set(runs)) == 1
