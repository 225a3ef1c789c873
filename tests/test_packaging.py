"""The project as it is installed outside the checkout."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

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
    assert "vllm.general_plugins" in info and "vllm.platform_plugins" not in info
    needs = [line for line in info.splitlines() if "Requires-Dist" in line and "extra" not in line]
    assert not [need for need in needs if any(gpu in need for gpu in ("triton", "vllm", "aiter"))]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_generates_and_finds_its_tables(wheel, tmp_path, source):
    venv = tmp_path / "venv"
    uv("venv", "--python", sys.executable, venv)
    target = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    uv("pip", "install", "--no-deps", "--python", venv, target)
    # Dependencies come from this environment, but not its editable link to the checkout.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    tables = ROOT.glob("configs/*.json")
    subprocess.run([venv / "bin/python", "-c", FINDS_TABLES, *tables], cwd=tmp_path, check=True)
    command = [venv / "bin/mxfp4", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    options = ["--prompt", "What is the capital of France?", "--max-new-tokens", "12"]
    assert "Paris" in subprocess.check_output([*command, *options], cwd=tmp_path, text=True)
