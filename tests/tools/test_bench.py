import json
from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear import cli
from mxfp4_linear.tools import bench, bench_experts, timing
from mxfp4_linear.tools.peers import Variant, limits, pad_experts, widener
from mxfp4_linear.tools.shapes import ExpertsShape, Shape, model_shapes, parse_experts, parse_shape
from tests.checkpoints import tiny_checkpoint
from tests.gfx950.emulation import emulated


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", 2)


def test_the_command_gives_json_and_a_plot(device, tmp_path, capsys):
    picture = tmp_path / "speed.png"
    shapes = "--shape=1,256,512", "--shape", "8 x 256 x 512"
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            ["bench", *shapes, f"--device={device}", "--turns=2", f"--plot={picture}", "--json"]
        )
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["shape"] for row in rows] == [[1, 256, 512], [8, 256, 512]]
    for row in rows:
        assert all(row["microseconds"][name] > 0 for name in ("mxfp4_linear", "bf16", "read_floor"))
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_only_a_peer_that_is_right_counts(monkeypatch, notices):
    def absent(x, weight):
        raise ModuleNotFoundError("No module named 'absent'")

    def wrong(x, weight):
        weights, run = next(limits.bf16(x, weight))
        yield Variant(weights, lambda w: run(w) * 1.05)

    peers = {"absent": absent, "wrong": wrong, "right": limits.bf16}
    monkeypatch.setattr(bench, "_peers", lambda workload: peers)
    (row,) = bench.bench([Shape(2, 64, 128)], "cpu", turns=1)
    assert row.peer == "right" and "relative error" in row.failures["wrong"]
    assert bench.mean_gain([row]) == pytest.approx(
        row.microseconds["right"] / row.microseconds["mxfp4_linear"]
    )
    assert "absent is left out" in notices.text


def test_the_mi355x_branch_in_emulation():
    with emulated() as gpu:
        (row,) = bench.bench([Shape(2, 32, 256)], "cpu", "mxfp4", turns=1)
    assert (row.activations, row.plan.path) == ("mxfp4", "triton_decode")
    assert "read_kernel" in {launch.name for launch in gpu.launches}


def test_a_models_shapes_are_those_of_one_rank():
    (shapes,) = model_shapes("HuggingFaceTB/SmolLM2-135M-Instruct", "sm90", 3, [4]).values()
    assert set(shapes) == {(4, 320, 576), (4, 576, 192), (4, 1024, 576), (4, 576, 512)}


@pytest.mark.parametrize(("asked", "served"), [("auto", "mxfp4"), ("mxfp8", "mxfp8")])
def test_a_models_shapes_come_with_the_activations_that_it_is_served_with(asked, served):
    groups = model_shapes("HuggingFaceTB/SmolLM2-135M-Instruct", "gfx950", 1, [4], asked)
    assert [*groups] == [served]


@pytest.mark.parametrize("text", ["4,4", "a,b,c", "0,8,8", "1,8,0", "1,-8,8", "1.5,8,8"])
def test_a_bad_shape_is_named(text):
    with pytest.raises(ValueError, match=r"M,N,K|M must be|out of range"):
        parse_shape(text)


def test_the_command_times_experts_beside_a_linear_layer(device, capsys):
    shapes = "--experts=1,4,2,64,32", "--experts=9,4,2,64,32", "--shape=1,64,64"
    with pytest.raises(SystemExit, match="0"):
        cli.main(["bench", *shapes, f"--device={device}", "--turns=1", "--json"])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["shape"] for row in rows] == [[1, 64, 64], [1, 4, 2, 64, 32], [9, 4, 2, 64, 32]]
    assert all(
        row["microseconds"][name] > 0 for row in rows for name in ("mxfp4_linear", "read_floor")
    )
    with pytest.raises(SystemExit, match="0"):
        cli.main(["bench", *shapes, f"--device={device}", "--turns=1"])
    assert "top k" in capsys.readouterr().out


def test_only_experts_that_are_right_count_as_a_peer(monkeypatch):
    def padded(up, down):
        run, widen = limits.experts_bf16(*pad_experts(up, down, 128, 64)), widener(128)
        return lambda x, batch: run(widen(x), batch)[:, :64]

    def unweighted(up, down):
        run = limits.experts_bf16(up, down)
        return lambda x, batch: run(x, batch._replace(weights=torch.ones_like(batch.weights)))

    adapters = {"padded": padded, "unweighted": unweighted}
    peers = SimpleNamespace(ADAPTERS=adapters, ACTIVATIONS="bf16", TOLERANCE=0.02)
    monkeypatch.setitem(bench_experts._PEERS, "cpu", peers)
    (row,) = bench.bench([ExpertsShape(3, 4, 2, 64, 32)], "cpu", turns=1)
    assert row.peer == "padded" and "relative error" in row.failures["unweighted"]


@pytest.mark.parametrize("text", ["1,8,2,64", "1,8,9,64,64", "1,5000,2,64,64", "1,8,2,0,64"])
def test_bad_experts_are_named(text):
    with pytest.raises(ValueError, match=r"M,E,TOP_K,H,I|9 of 8|not 5000|out of range"):
        parse_experts(text)


def test_a_models_shapes_include_its_experts(tmp_path):
    (shapes,) = model_shapes(tiny_checkpoint(tmp_path, "mixtral"), "sm90", 2, [1, 8]).values()
    experts = [shape for shape in shapes if isinstance(shape, ExpertsShape)]
    assert experts == [(1, 4, 2, 64, 64), (8, 4, 2, 64, 64)] and len(shapes) == 6
