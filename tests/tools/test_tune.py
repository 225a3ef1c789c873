"""The tuner, on the emulated MI355X where there is no GPU. Its times there mean nothing."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from mxfp4_linear import MXFP4Linear, backends, cli, plan, planning, use_table
from mxfp4_linear.planning import Problem, devices, experts, tables
from mxfp4_linear.planning.devices import resolve_activations
from mxfp4_linear.tools import experts_workload, timing, trials
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.tune import shortlist, tune
from tests.gfx950.emulation import emulated

SHAPE = Shape(4, 64, 1024)
GFX950 = devices.family_named("gfx950")
_in_worker = ExitStack()


def emulate_with_faults():
    """In a worker: the first plan of the shortlist kills it, and the second is wrong."""
    _in_worker.enter_context(emulated())
    timing._MAX_COPIES, trials._LEAST_CALLS = 2, 1
    crashing, wrong, *_ = shortlist(Problem(*SHAPE, "mxfp4"), GFX950, 2)
    backend = backends.backend_of(GFX950)
    right = backend.runner

    def runner(problem, chosen):
        if chosen == crashing:
            os.abort()
        run = right(problem, chosen)
        return run if chosen != wrong else lambda *operands: (run(*operands), operands[-1].neg_())

    backend.runner = runner


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "table.json"
    use_table()


def test_survives_bad_plans_writes_a_table_and_resumes(path):
    options = {"candidates": 3, "jobs": 1, "worker_setup": emulate_with_faults}
    with emulated():
        (result,) = tune([SHAPE], path, "cpu", "mxfp4", **options)
        assert tune([SHAPE, SHAPE._replace(m=3)], path, "cpu", "mxfp4", **options) == []
    crashing, wrong, sound = shortlist(Problem(*SHAPE, "mxfp4"), GFX950, 3)
    assert "crashed" in result.trials[crashing].rejection
    assert "wrong" in result.trials[wrong].rejection
    use_table(path)
    chosen = plan(*SHAPE, "mi355x", "mxfp4")
    assert (chosen, chosen.source, chosen.evidence) == (sound, "table", "timed")
    assert plan(*SHAPE, "mi355x", "mxfp8").source == "model"


def test_the_shortlist_tries_every_path_split_and_fused():
    problem = Problem(64, 2048, 4096, "mxfp4")
    plans = shortlist(problem, GFX950, 12)
    assert len(set(plans)) == 12 and plans[0] == planning.ranked(problem, GFX950)[0]
    assert {each.path for each in plans} >= {"triton_decode", "aiter_asm"}
    assert {each.fused for each in plans} == {each.split_k > 1 for each in plans} == {False, True}


WRITER = """
import sys
from pathlib import Path
from mxfp4_linear.planning import Plan, devices
from mxfp4_linear.tools import shapes, table_file
family = devices.family_named("sm90")
print(flush=True), input()
for n in range(1, 41):
    shape = shapes.Shape(1, n, int(sys.argv[2]))
    entry = table_file.timed_entry(shape, "bf16", Plan("x"), 1.0, family)
    table_file.extend(Path(sys.argv[1]), family, [entry])
"""


def test_two_runs_at_once_lose_nothing(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    runs = [subprocess.Popen([sys.executable, "-c", WRITER, path, k], **pipes) for k in "12"]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
    assert [run.wait() for run in runs] == [0, 0]
    assert len(tables.read_table(path).entries) == 80


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 1, "device": "h100", "entries": []}', "tuned for sm90, and this dev"),
        ("my notes", "not a valid tuned table"),
    ],
)
def test_another_file_is_left_as_it_is(path, content, message):
    path.write_text(content)
    with emulated(), pytest.raises(ValueError, match=message):
        tune([SHAPE], path, "cpu")
    assert path.read_text() == content


def test_a_table_for_another_device_is_reported_at_run_time(path, notices):
    path.write_text('{"format_version": 1, "device": "h100", "entries": []}')
    use_table(path)
    MXFP4Linear.from_linear(torch.nn.Linear(32, 8))(torch.ones(32))
    assert "is tuned for sm90, so it is not used on cpu" in notices.text


@pytest.mark.gpu
def test_the_command_on_a_gpu(path):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["tune", "--shape=4,1000,3000", "--candidates=3", "--jobs=1", f"--output={path}"])
    use_table(path)
    assert plan(3, 1000, 3000, backends.detect(torch.device("cuda")).name).source == "table"


@pytest.mark.parametrize(("k", "is_tried"), [(4128, False), (4096, True)])
def test_hoppers_stream_kernel_is_tried_where_k_has_whole_tiles(k, is_tried):
    plans = shortlist(Problem(16, 28672, k), devices.family_named("h100"), 12)
    assert len(plans) == 12 and ("triton_stream" in {each.path for each in plans}) == is_tried


def emulate():
    _in_worker.enter_context(emulated(aiter=False))
    timing._MAX_COPIES, trials._LEAST_CALLS, experts_workload._LEAST_BATCHES = 2, 1, 2


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_experts_are_tuned_on_both_paths_and_join_the_table(path, device):
    shape = ExpertsShape(2, 4, 2, 256, 64)
    options = {"candidates": 3, "jobs": 2, "worker_setup": emulate if device == "cpu" else None}
    with emulated(aiter=False) if device == "cpu" else ExitStack():
        family = backends.detect(torch.device(device))
        (result,) = tune([shape], path, device, **options)
        assert tune([shape], path, device, **options) == []
    assert {plan.path for plan in result.ranking()} == {"triton_pairs", "triton_grouped"}
    assert len(result.ranking()) == 3 and tables.read_table(path).format_version == 2
    use_table(path)
    chosen = experts.choose(shape.problem(resolve_activations("auto", family)), family)
    assert (chosen, chosen.source) == (result.plan, "table")
