import json

import pytest

from mxfp4_linear import cli
from mxfp4_linear.tools import bench, timing
from mxfp4_linear.tools.peers import Variant, limits
from mxfp4_linear.tools.shapes import Shape, model_shapes, parse_shape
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
        (row,) = bench.bench([Shape(2, 32, 256)], "cpu", turns=1)
    assert (row.activations, row.plan.path) == ("mxfp4", "triton_decode")
    assert "read_kernel" in {launch.name for launch in gpu.launches}


def test_a_models_shapes_are_those_of_one_rank():
    shapes = model_shapes("HuggingFaceTB/SmolLM2-135M-Instruct", "sm90", 3, [4])
    assert set(shapes) == {(4, 320, 576), (4, 576, 192), (4, 1024, 576), (4, 576, 512)}


@pytest.mark.parametrize("text", ["4,4", "a,b,c", "0,8,8", "1,8,0", "1,-8,8", "1.5,8,8"])
def test_a_bad_shape_is_named(text):
    with pytest.raises(ValueError, match=r"M,N,K|M must be|out of range"):
        parse_shape(text)
