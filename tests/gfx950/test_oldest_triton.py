"""The tests that compile kernels, again under the oldest Triton that is supported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tests.gfx950 import downloads

MODULES = ("paths", "quantizers", "transforms", "producers", "machine_code", "experts")


@pytest.mark.skipif(triton.__version__ == downloads.OLDEST_TRITON, reason="it is the one in use")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_under_the_oldest_triton(marks):
    modules = (*MODULES, "large_stack") if marks == "slow" else MODULES
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in modules]
    program = (
        f"import sys, pytest, triton; assert triton.__version__ == {downloads.OLDEST_TRITON!r}; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", "-m", marks, *files]
    folders = [str(downloads.oldest_triton()), *filter(None, [os.environ.get("PYTHONPATH")])]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)}, check=True)
