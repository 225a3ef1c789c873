import contextvars
import subprocess
import sys
from types import SimpleNamespace

import pytest
import triton
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher

from mxfp4_linear.backends.launch import _entry_point
from tests.backends.offline import compiling_for

HASHES = """
import sys
from mxfp4_linear.backends.launch import _hash_callees_first
from mxfp4_linear.kernels.hopper.decode import decode_kernel
from mxfp4_linear.kernels.hopper.pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper.stream import stream_kernel
kernels = decode_kernel, stream_kernel, pipeline_kernel
for kernel in kernels[:: int(sys.argv[1])]:
    _hash_callees_first(kernel)
print([kernel.cache_key for kernel in kernels])
"""


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before():
    first, second = (
        subprocess.check_output([sys.executable, "-c", HASHES, s]) for s in ("1", "-1")
    )
    assert first == second


@pytest.mark.parametrize("scratch_bytes", [0, 64])
@pytest.mark.parametrize("vendors", [CudaLauncher, HIPLauncher])
def test_tritons_c_function_gets_what_its_launcher_would_pass(vendors, scratch_bytes):
    calls = []
    launcher = object.__new__(vendors)  # its constructor needs the vendor's runtime
    vars(launcher).update(
        launch=lambda *passed: calls.append(passed), launch_cooperative_grid=False, launch_pdl=True,
        global_scratch_size=scratch_bytes, global_scratch_align=8, profile_scratch_size=0,
        profile_scratch_align=8, num_ctas=1, warp_size=64, gsan_enabled=False,
        arg_annotations="annotations", kernel_signature="signature",
    )  # fmt: skip
    compiled, arguments = SimpleNamespace(function=11, packed_metadata=(4, 1, 0)), (21, None, 23)

    def launch_both_ways():
        triton.set_allocator(lambda *request: None)
        launcher(2, 3, 4, 5, 11, (4, 1, 0), None, None, None, *arguments)
        call, takes_a_tuple = _entry_point(launcher, compiled, (2, 3, 4), stream=5)
        for _ in range(2):
            call(*([arguments] if takes_a_tuple else arguments))
        return call.func

    with compiling_for():
        called = contextvars.copy_context().run(launch_both_ways)
    assert calls == [calls[0]] * 3
    assert called is (launcher if scratch_bytes else launcher.launch)
