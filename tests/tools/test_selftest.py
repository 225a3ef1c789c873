import json

import pytest

from mxfp4_linear import cli, use_table
from mxfp4_linear.backends import backend_of
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.tools.selftest import selftest
from tests.gfx950.emulation import emulated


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
        report = selftest("cpu", (activations,))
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
