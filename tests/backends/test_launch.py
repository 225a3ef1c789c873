import subprocess
import sys

import pytest
import torch

from mxfp4_linear.backends import backend_of, shortcuts
from mxfp4_linear.planning.devices import family_named

HASHES = """
import sys
from mxfp4_linear.backends.shortcuts import hash_callees_first
from mxfp4_linear.kernels.hopper.decode import decode_kernel
from mxfp4_linear.kernels.hopper.pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper.stream import stream_kernel
kernels = decode_kernel, stream_kernel, pipeline_kernel
for kernel in kernels[:: int(sys.argv[1])]:
    hash_callees_first(kernel)
print([kernel.cache_key for kernel in kernels])
"""


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before():
    first, second = (
        subprocess.check_output([sys.executable, "-c", HASHES, s]) for s in ("1", "-1")
    )
    assert first == second


@pytest.mark.parametrize(("version", "is_known"), [("2.11.0+cu130", True), ("2.110.0", False)])
def test_an_untested_torch_keeps_to_the_dispatcher(monkeypatch, notices, version, is_known):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(shortcuts, "_is_torch_tested", lambda: shortcuts.is_tested(torch))
    assert shortcuts.is_unobserved(torch.ones(1)) == is_known
    assert ("torch 2.110 has not been tested" in notices.text) != is_known
    sm90 = backend_of(family_named("sm90"))
    assert ("cublas_fp8" in sm90.unavailable(torch.device("cpu"), "mxfp8")) != is_known
    assert ("cublas_fp8 is left out" in notices.text) != is_known
