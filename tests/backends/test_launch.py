import subprocess
import sys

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
