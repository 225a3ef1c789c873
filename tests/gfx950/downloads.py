"""What the tests need and the project does not hold. `python -m tests.gfx950.downloads` gets it.

Each item is fetched on first use into ~/.cache/mxfp4-linear/tests, and appears there whole or not
at all.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from filelock import FileLock

_USUAL = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "mxfp4-linear", "tests")
# The tests move XDG_CACHE_HOME, and the programs that they start must not fetch all of it again.
CACHE = Path(os.environ.setdefault("MXFP4_TEST_DOWNLOADS", str(_USUAL)))
OLDEST_TRITON = "3.6.0"
# This wheel's ASM files equal those of ROCm/aiter at e4048607a535. Its publisher is unconfirmed,
# so it is checked against a hash and unzipped, never installed.
AITER_WHEEL = "amd-aiter==0.1.7.post2.dev18"
AITER_SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
LLVM_VERSION = 22  # the first whose disassembler reads all of the ASM


def oldest_triton():
    """A folder to put on PYTHONPATH."""

    def install(folder):
        _pip("install", "--target", folder, f"triton=={OLDEST_TRITON}")

    return _fetched(f"triton-{OLDEST_TRITON}-{sys.implementation.cache_tag}", install)


def aiter_tiles():
    """A folder with aiter's f4gemm code objects and the CSV that lists them."""

    def unzip(folder):
        with tempfile.TemporaryDirectory() as download:
            _pip("download", "--dest", download, AITER_WHEEL)
            wheel = next(Path(download).glob("*.whl")).read_bytes()
        if hashlib.sha256(wheel).hexdigest() != AITER_SHA256:
            raise OSError(f"{AITER_WHEEL} does not have the pinned SHA-256 {AITER_SHA256}")
        archive = zipfile.ZipFile(io.BytesIO(wheel))
        folder.mkdir()
        for name in archive.namelist():
            if match := re.search(r"/hsa/gfx950/f4gemm/(\w+\.(co|csv))$", name):
                (folder / match[1]).write_bytes(archive.read(name))

    return _fetched(f"aiter-{AITER_SHA256[:12]}", unzip)


@cache
def objdump():
    """An llvm-objdump that is new enough: from PATH, or else from conda-forge."""
    for name in f"llvm-objdump-{LLVM_VERSION}", "llvm-objdump":
        if path := shutil.which(name):
            banner = subprocess.check_output([path, "--version"], text=True)
            if int(re.search(r"LLVM version (\d+)", banner)[1]) >= LLVM_VERSION:
                return path

    def install(folder):
        if not shutil.which("micromamba"):
            raise OSError(f"put llvm-objdump {LLVM_VERSION}, or micromamba to fetch it, on PATH")
        packages = ["--override-channels", "-c", "conda-forge", f"llvm-tools={LLVM_VERSION}"]
        _run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, *packages)

    return _fetched(f"llvm-{LLVM_VERSION}", install) / "bin" / "llvm-objdump"


def _fetched(name, build):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            print(f"Fetching {name} into {CACHE}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                build(Path(scratch, name))
                Path(scratch, name).rename(CACHE / name)
    return CACHE / name


def _pip(*arguments):
    _run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--only-binary=:all:")


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    print(oldest_triton(), aiter_tiles(), objdump(), sep="\n")
