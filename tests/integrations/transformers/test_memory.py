import subprocess
import sys

import pytest
import torch

from tests.checkpoints import rewrite, tiny_checkpoint, tiny_model

PEAK_GROWTH = """
import re, sys
from pathlib import Path
from mxfp4_linear import load_model
from tests.checkpoints import convert

def growth(function, *arguments):
    def status(key):
        return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function(*arguments)
    return (status("VmHWM") - before) * 1024

small, large, dest = sys.argv[1:]
load_model(small)
print(growth(convert, large, dest), growth(load_model, large))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_neither_converting_nor_loading_holds_the_unquantized_model(tmp_path):
    with torch.device("meta"):
        model = tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=40)
    large = tiny_checkpoint(tmp_path / "large")
    tensors = {name: torch.full(p.shape, 0.1).bfloat16() for name, p in model.named_parameters()}
    rewrite(large, tensors, **model.config.to_diff_dict())
    size = (large / "model.safetensors").stat().st_size
    command = [
        sys.executable,
        "-c",
        PEAK_GROWTH,
        tiny_checkpoint(tmp_path / "small"),
        large,
        tmp_path / "dest",
    ]
    converting, loading = map(int, subprocess.check_output(command).split())
    assert converting < 0.2 * size
    assert loading < 0.39 * size  # MXFP4 itself is 0.27
