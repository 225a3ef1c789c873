import json
import re

import pytest
import torch

from mxfp4_linear import cli, planning, use_table
from mxfp4_linear.backends import backend_of
from mxfp4_linear.planning import Problem, experts, names
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.tools import selftest as tool
from mxfp4_linear.tools import selftest_kernels
from mxfp4_linear.tools.selftest import selftest
from mxfp4_linear.tools.shapes import ExpertsShape
from tests.gfx950 import plans, shapes
from tests.gfx950.emulation import emulated
from tests.gfx950.faults import misreading_scales
from tests.gfx950.test_warm_up import is_tile
from weight_tools.codec import ACTIVATIONS


def test_the_command_passes_and_writes_a_report(device, tmp_path, capsys):
    cli_arguments = ["selftest", "--device", device, "--report", str(tmp_path / "report.json")]
    with pytest.raises(SystemExit, match="0"):
        cli.main(cli_arguments)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["ok"] and "torch" in report["versions"]
    assert {result["activations"] for result in report["results"]} == {"mxfp4", "mxfp8", "bf16"}
    assert f"{len(report['results'])} of {len(report['results'])} passed" in capsys.readouterr().out


def test_one_wrong_value_fails_it(tmp_path, monkeypatch):
    backend = backend_of(family_named("cpu"))
    right = backend.runner

    def wrong(problem, plan):
        def run(*operands):
            right(problem, plan)(*operands)
            operands[-1][-1, -1] *= 1.02

        return run

    monkeypatch.setattr(backend, "runner", wrong)
    use_table()  # forgets the runners of earlier calls
    with pytest.raises(SystemExit, match="1"):
        cli.main(["selftest", "--device=cpu", f"--report={tmp_path / 'report.json'}"])
    use_table()
    assert "Mismatch: 1 of 1000 values are wrong" in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(
    "activations", ["mxfp4", *(pytest.param(a, marks=pytest.mark.slow) for a in ("mxfp8", "bf16"))]
)
def test_every_mi355x_path_in_emulation(activations):
    with emulated():
        report = selftest("cpu", (activations,), tiles=False)
    assert [result for result in report.results if result.error] == []
    paths = {result.what.partition(",")[0] for result in report.results}
    assert paths >= {"triton_decode", "triton_prefill"}
    assert ("aiter_asm" in paths) == (activations == "mxfp4")


def test_experts_that_swap_two_router_weights_fail_it(monkeypatch):
    backend = backend_of(family_named("cpu"))
    right = backend.experts_runner

    def wrong(problem, plan):
        run = right(problem, plan)
        return lambda x, route, *rest: run(x, route._replace(weights=route.weights.flip(1)), *rest)

    monkeypatch.setattr(backend, "experts_runner", wrong)
    use_table()
    results = selftest("cpu", ("mxfp4",)).results
    use_table()
    assert all(bool(result.error) == result.what.startswith("experts") for result in results)
    assert "experts(silu), native" in [result.what for result in results]


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("name", ["gfx950", "gfx942", "sm90", "portable"])
def test_it_has_every_kernel_that_real_layers_are_planned(name, activations, monkeypatch):
    family, planned = family_named(name), set()
    monkeypatch.setattr(backend_of(family), "unavailable", lambda *key: frozenset())
    for n, k in shapes.LAYERS[::9]:
        problem = Problem(8192, n, k, activations)
        planned |= {plan.name for plan in planning.distinct_plans(problem, family)}
    for m in planning.BUCKETS:
        problem = ExpertsShape(m, 128, 8, 2048, 768).problem(activations)
        plan = experts.choose(problem, family)
        planned |= {problem.up.names(plan.path, plan.up)[0]}
        planned |= {problem.down.names(plan.path, plan.down)[0]}
    checks = selftest_kernels.checks(family, torch.device("cpu"), activations)
    checked = {each for check in checks for each in check.name.split(", ")}
    # Hopper's tiles are checked at one depth of their pipeline.
    tiles = {re.sub(r"s\d+$", "", each) if name == "sm90" else each for each in planned}
    assert all(any(each.startswith(tile) for each in checked) for tile in tiles), tiles - checked
    assert names.parse(planned) == planned


def test_a_wrong_tile_that_no_small_layer_is_planned_fails_it_by_name(monkeypatch):
    right, wrong = plans.decode(), plans.decode(block_m=32, block_n=64)
    monkeypatch.setattr(
        planning.planner(family_named("gfx950")), "every_tile", lambda: (right, wrong)
    )
    monkeypatch.setattr(selftest_kernels, "_KINDS", selftest_kernels._KINDS[:1])
    monkeypatch.setattr(tool, "_results", lambda *case: [])
    with emulated() as gpu:
        gpu.tamper = misreading_scales(is_tile(wrong))
        report = selftest("cpu", ("mxfp8",))
    failed = {result.what: bool(result.error) for result in report.results}
    assert not report.ok and (failed[right.name], failed[wrong.name]) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
def test_every_amd_tile_passes_in_emulation(arch, activations, monkeypatch):
    monkeypatch.setattr(tool, "_results", lambda *case: [])
    with emulated(arch):
        report = selftest("cpu", (activations,))
    assert len(report.results) > 30 and [each for each in report.results if each.error] == []
