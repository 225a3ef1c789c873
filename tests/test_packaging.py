"""The project as it is installed outside the checkout."""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.checkpoints import SMOLLM2, tiny_checkpoint, write_text

ROOT = Path(__file__).parents[1]
FINDS_TABLES = """
import json, pathlib, sys, mxfp4_linear
assert mxfp4_linear.__file__.startswith(sys.prefix), mxfp4_linear.__file__
assert sys.argv[1:]
for path in map(pathlib.Path, sys.argv[1:]):
    entry = json.loads(path.read_text())["entries"][0]
    shape = entry["m"][0], entry["n"], entry["k"]
    assert mxfp4_linear.plan(*shape, path.stem, entry["activations"][0]).source == "table", path
"""
RUNS_COMMANDS = """
import contextlib, importlib.util, sys, torch, mxfp4_linear.cli
assert not any(map(importlib.util.find_spec, ["triton", "vllm", "pytest"]))
mxfp4_linear.MXFP4Linear.from_linear(torch.nn.Linear(32, 32)).to("meta")
for line in sys.argv[1:]:
    print(end="\\0")
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(sys.stdout):
        mxfp4_linear.cli.main(line.split())
"""


@pytest.fixture(autouse=True)
def without_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_two_packages_and_asks_for_no_gpu_stack(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        info = "".join(archive.read(name).decode() for name in names if ".dist-info/" in name)
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"mxfp4_linear", "weight_tools"}
    assert "mxfp4_linear/kernels/cpu/gemm.c" in names
    assert "mxfp4_linear/kernels/amd/intrinsics.ll" in names
    assert "mxfp4_linear/planning/hopper/rates.json" in names
    assert "vllm.general_plugins" in info and "vllm.platform_plugins" not in info
    assert "sglang.srt.plugins" in info and "sglang.srt.platforms" not in info
    needs = [line for line in info.splitlines() if "Requires-Dist" in line and "extra" not in line]
    assert not [need for need in needs if any(gpu in need for gpu in ("triton", "vllm", "aiter"))]


def lend_dependencies(name, site, extras=("",)):
    """Link into `site` what `name` declares, and no more. A CPU's torch brings no Triton."""
    for need in map(Requirement, next(metadata.distributions(name=name)).requires or ()):
        wanted = not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras)
        if wanted and need.name != "triton":
            package = metadata.distribution(need.name)
            tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
            new = [top for top in tops if not (site / top).exists()]
            for top in new:
                (site / top).symlink_to(package.locate_file(top))
            if new or need.extras:
                lend_dependencies(need.name, site, ("", *need.extras))


def install(target, venv):
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--no-deps", "--python", venv, target)
    lend_dependencies("mxfp4-linear", *venv.glob("lib/*/site-packages"))
    return venv


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("install") / "venv")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_generates_and_finds_its_tables(from_wheel, tmp_path, source):
    venv = from_wheel if source == "wheel" else install(f"git+{ROOT.as_uri()}", tmp_path / "venv")
    tables = ROOT.glob("configs/*.json")
    subprocess.run([venv / "bin/python", "-c", FINDS_TABLES, *tables], cwd=tmp_path, check=True)
    command = [venv / "bin/mxfp4", "generate", SMOLLM2]
    options = ["--prompt", "What is the capital of France?", "--max-new-tokens", "12"]
    assert "Paris" in subprocess.check_output([*command, *options], cwd=tmp_path, text=True)


def test_every_command_does_with_the_declared_dependencies(from_wheel, tmp_path):
    tiny_checkpoint(tmp_path / "source")
    write_text(tmp_path / "text.txt")
    text = "--windows=2 --window-size=64"
    expected = {
        **{
            f"check source --device={name}": "OK: " for name in ("mi355x", "mi300x", "h100", "a100")
        },
        f"convert source dest --transform=wush --calibration=text.txt {text}": "Wrote 14",
        f"eval dest --reference=source --text=text.txt {text}": "KL divergence",
        "eval source --text=text.txt --plot=errors.png": "error: --plot needs matplotlib",
        "selftest --device=cpu --activations=mxfp4": "passed on",
        "bench --device=cpu --shape=1,2048,2048 --turns=1": "Microseconds a call",
        "tune source --device=cpu": "error: the CPU kernel has nothing to tune",
    }
    command = [from_wheel / "bin/python", "-c", RUNS_COMMANDS, *expected]
    outputs = subprocess.check_output(command, cwd=tmp_path, text=True).split("\0")
    for message, output in zip(expected.values(), outputs[1:], strict=True):
        assert message in output
