"""From `mxfp4 bench --report` to a tuned table."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch

from mxfp4_linear import backends, cli, plan, use_table
from mxfp4_linear.planning import experts, tables
from mxfp4_linear.tools import bench, bench_report, timing, workload
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from tests.gfx950 import plans
from tests.gfx950.emulation import emulated
from tests.tools.test_tune import GFX950, emulate

SHAPE = 256, 3072, 1536  # the shipped table has a published entry for it
FIRST, SECOND, THIRD = plans.asm(64, 128), plans.asm(96, 128), plans.prefill()


@pytest.fixture
def table(tmp_path):
    yield shutil.copy(tables.SHIPPED / "gfx950.json", tmp_path / "gfx950.json")
    use_table()


def written(path, times, shape=SHAPE, unavailable=(), **machine):
    """A report with made-up times. A plan whose time is None was rejected."""
    trials = [
        {"plan": asdict(each), "microseconds": time, "rejection": None if time else "it hung"}
        for each, time in times.items()
    ]
    row = {"shape": shape, "activations": "mxfp4", "plan": trials[0]["plan"], "trials": trials}
    row |= {"microseconds": {}, "spread": {}, "failures": {}, "host_microseconds": None}
    usual = {"device": "x", "family": "gfx950", "is_gpu": True, "compute_units": 0, "versions": {}}
    rows = [row | {"unavailable": unavailable}]
    report = {"format_version": 1, "machine": usual | machine, "error": None, "rows": rows}
    path.write_text(json.dumps(report))
    return path


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        cli.main([*map(str, arguments)])
    return stop.value.code


def test_the_plan_that_is_best_over_all_reports_replaces_a_published_one(tmp_path, table):
    gone = plans.decode(block_n=128)  # a tile of an earlier release
    reports = (
        written(tmp_path / "a.json", {FIRST: 10, SECOND: 5, THIRD: 1, gone: 1}),
        written(tmp_path / "b.json", {FIRST: 64, SECOND: 80, THIRD: None, gone: 1}),
    )
    assert run("table", *reports, "--output", table) == 0
    (entry,) = tables.read_table(table).entries
    assert (entry.m, entry.microseconds) == ((193, 256), 20)
    use_table(table, shipped=False)
    chosen = plan(*SHAPE, "mi355x", "mxfp4")
    assert (chosen, chosen.evidence) == (SECOND, "timed")


def test_experts_join_what_the_table_holds(tmp_path, table):
    shape = ExpertsShape(4, 32, 4, 2880, 2880)
    usual, other = experts.varied_plans(shape.problem("mxfp4"), GFX950)[:2]
    report = written(tmp_path / "a.json", {usual: 9, other: 8}, shape)
    assert run("table", report, "--output", table) == 0
    use_table(table, shipped=False)
    assert experts.choose(shape.problem("mxfp4"), GFX950) == other
    assert plan(*SHAPE, "mi355x", "mxfp4").evidence == "published"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_gpu": False}, "not timed on a GPU"),
        ({"compute_units": 32}, "has 32 compute units"),
        ({"unavailable": ["aiter_asm"]}, "timed without aiter_asm"),
        ({"family": "sm90"}, "is tuned for gfx950"),
        ({"shape": (256, 4, 2, 64, 64)}, "its trials are not for the shape"),
        ({"shape": (256, 0, 64)}, "is not a report"),
        ({"times": {FIRST: -1}}, "is not a report"),
        ({"times": {FIRST: None}}, "no plan of this release worked"),
    ],
)
def test_what_would_mislead_others_leaves_the_table_alone(
    tmp_path, table, capsys, changes, message
):
    before = table.read_bytes()
    report = written(tmp_path / "a.json", **{"times": {THIRD: 1}} | changes)
    assert run("table", report, "--output", table) == 1
    assert message in " ".join(capsys.readouterr().err.split()) and table.read_bytes() == before


def test_reports_of_two_devices_are_refused(tmp_path, table, capsys):
    reports = [written(tmp_path / name, {FIRST: 1}, family=name) for name in ("gfx950", "gfx942")]
    assert run("table", *reports, "--output", table) == 1
    assert "not for gfx942 and gfx950" in capsys.readouterr().err


@pytest.mark.slow
def test_a_report_from_the_emulator_has_all_that_a_table_needs(tmp_path, table, monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)
    shape, path, device = Shape(2, 32, 256), tmp_path / "report.json", torch.device("cpu")
    with emulated():
        rows = [*bench.bench([shape], device, "mxfp8", turns=1)]
        machine = bench_report.of_machine(device)
        bench_report.write_with_trials(
            path, machine, rows, device, candidates=2, worker_setup=emulate
        )
    assert run("table", path, "--output", table) == 1  # its times mean nothing
    report = json.loads(path.read_text())
    report["machine"]["is_gpu"] = True
    path.write_text(json.dumps(report))
    assert run("table", path, "--output", table) == 0
    use_table(table)
    first, second = report["rows"][0]["trials"]
    best = min(first, second, key=lambda trial: trial["microseconds"])["plan"]
    expected = best | {"source": "table", "evidence": "timed"}
    assert asdict(plan(*shape, "mi355x", "mxfp8")) == expected


def test_the_command_writes_a_report(device, tmp_path):
    path, output = tmp_path / "report.json", tmp_path / "table.json"
    assert run("bench", "--shape=2,64,256", "--device", device, "--turns=1", "--report", path) == 0
    report = bench_report.read(path)
    assert report.machine.family == backends.detect(torch.device(device)).name
    assert "torch" in report.machine.versions and report.rows[0].microseconds["mxfp4_linear"] > 0
    assert run("table", path, "--output", output) == (device == "cpu")
    assert output.exists() == (device != "cpu")


def test_a_wrong_result_is_in_the_report(tmp_path, monkeypatch):
    def check(tokens, y):
        if len(y) == 3:
            raise workload.Mismatch("planted")

    monkeypatch.setattr(timing, "_MAX_COPIES", 2)
    monkeypatch.setattr(workload.Tokens, "check", check)
    path, shapes = tmp_path / "report.json", ("--shape=2,64,256", "--shape=3,64,256")
    assert run("bench", *shapes, "--device=cpu", "--turns=1", "--report", path) == 1
    report = bench_report.read(path)
    assert len(report.rows) == 1 and "m=3" in report.error and "planted" in report.error
