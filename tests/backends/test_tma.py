"""Our short cut to a launch against Triton's own way, as NVIDIA's driver would see the two."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia

from mxfp4_linear.backends import backend_of, shortcuts
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.planning import Problem, devices, hopper
from tests.backends.offline import CompilingDriver
from tests.gfx950 import downloads


@pytest.mark.parametrize("oldest", [False, True], ids=["installed Triton", "oldest Triton"])
def test_later_launches_pass_the_bytes_of_the_first_and_encode_nothing_again(oldest, tmp_path):
    source, library = Path(__file__).with_name("recording_libcuda.c"), tmp_path / "libcuda.so.1"
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    folders = [*[str(downloads.oldest_triton())] * oldest, *sys.path]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "TRITON_LIBCUDA_PATH": str(tmp_path),
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
    }
    subprocess.run([sys.executable, __file__, library], env=environment, check=True)


class RecordingDriver(CompilingDriver):
    launcher_cls, stream = nvidia.CudaLauncher, 0

    def __init__(self, library):
        super().__init__(90)
        # Lazily, since the stand-in lacks the driver's functions that no launch calls.
        sys.setdlopenflags(os.RTLD_LAZY)
        self.libcuda = ctypes.CDLL(library)
        self.utils = nvidia.CudaUtils()
        self.utils.load_binary = lambda *_: (1, 1, 0, 0, 1024)
        self.utils.unload_module = lambda module: None
        self.utils.get_device_properties = lambda device: {
            "multiprocessor_count": 132,
            "max_shared_mem": hopper.tiles.SHARED_BYTES,
        }
        triton.knobs.runtime.kernel_load_start_hook = self.learn_arguments

    def get_current_stream(self, device):
        return self.stream

    def learn_arguments(self, module, function, name, files, key):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        found = re.findall(rf"\.param .*?\.[bu](\d+) .*{name}_param_\d+(?:\[(\d+)\])?,?\n", ptx)
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in found]
        assert sizes.count(128) == (0 if name == "decode_kernel" else 3)
        (ctypes.c_int * 64).in_dll(self.libcuda, "argument_sizes")[: len(sizes)] = sizes
        ctypes.c_int.in_dll(self.libcuda, "argument_count").value = len(sizes)

    def record(self, run, operands):
        """What the launch passed, and how many descriptors were encoded for it."""
        launched = (ctypes.c_ubyte * 4096).in_dll(self.libcuda, "launched")
        encodings = ctypes.c_int.in_dll(self.libcuda, "encodings")
        launched[:], encodings.value = bytes(4096), 0
        run(*operands)
        return bytes(launched), encodings.value


def compare_launches(library):
    triton.runtime.driver.set_active(driver := RecordingDriver(library))
    problem, backend = Problem(7, 4400, 1024), backend_of(devices.family_named("sm90"))
    x, other_x, bias, out = (torch.empty(8, dtype=torch.bfloat16) for _ in range(4))
    codes, scales = (torch.empty(8, dtype=torch.int32) for _ in range(2))
    rest = codes, scales, bias, out
    for path in hopper.DECODE, hopper.STREAM, hopper.PIPELINE:
        tile = next(tile for tile in hopper.TILES if tile.path == path)
        plan = replace(tile, stages=hopper.STAGES[path][0])
        run = backend.feed(problem, plan).gemm
        by_triton, _ = driver.record(run, (x, *rest))
        descriptors = 0 if path == hopper.DECODE else 3  # encoded by our first launch alone
        assert driver.record(run, (x, *rest)) == (by_triton, descriptors)
        assert driver.record(run, (x, *rest)) == (by_triton, 0)
        moved, encoded = driver.record(run, (other_x, *rest))
        assert moved != by_triton and encoded == (path != hopper.DECODE)
        assert moved == driver.record(backend.feed(problem, plan).gemm, (other_x, *rest))[0]
        driver.stream += 8
        elsewhere, _ = driver.record(run, (x, *rest))
        assert (
            by_triton != elsewhere == driver.record(backend.feed(problem, plan).gemm, (x, *rest))[0]
        )
        alone = backend.runner(problem, plan)
        operands = x, PackedWeight(codes, scales, bias, None, None), out
        with_pdl, without = (driver.record(alone, operands)[0] for _ in range(2))
        assert with_pdl != without
        with patch.dict(shortcuts.TESTED, triton=()):  # the public route encodes every time
            run = backend.feed(problem, plan).gemm
            for _ in range(3):
                assert driver.record(run, (x, *rest)) == (elsewhere, descriptors)


if __name__ == "__main__":
    compare_launches(sys.argv[1])
