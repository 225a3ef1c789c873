import os
import subprocess
import sys

import pytest
import torch

from tests.checkpoints import rewrite, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import re, sys
from pathlib import Path
from transformers import AutoModelForCausalLM
from mxfp4_linear import MXFP4LinearConfig, load_model
from mxfp4_linear.integrations.transformers.heap import trim
from mxfp4_linear.tools.eval import evaluate
from tests.checkpoints import convert

def growth(function, *arguments, **options):
    def status(key):
        return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

    trim()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function(*arguments, **options)
    print((status("VmHWM") - before) * 1024)

shallow, deep = sys.argv[1:]
text = {"text": ["word " * 200], "activations": "bf16", "windows": 2, "device": "cpu"}
evaluate(shallow, **text)
"""


def wide_checkpoint(folder, layers):
    with torch.device("meta"):
        model = tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=layers)
    tensors = {name: torch.full(p.shape, 0.1).bfloat16() for name, p in model.named_parameters()}
    return rewrite(tiny_checkpoint(folder), tensors, **model.config.to_diff_dict())


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [wide_checkpoint(tmp_path_factory.mktemp("wide") / "model", n) for n in (4, 40)]


def peak_growths(checkpoints, *calls, **environment):
    """Of a new process, in bytes, during each of `calls`."""
    program = PRELUDE + "\n".join(f"growth({call})" for call in calls)
    command = [sys.executable, "-c", program, *checkpoints]
    return map(int, subprocess.check_output(command, env=os.environ | environment).split())


def test_nothing_holds_the_unquantized_model(checkpoints, tmp_path):
    size = (checkpoints[1] / "model.safetensors").stat().st_size
    converting, *loading, evaluating = peak_growths(
        checkpoints,
        f"convert, deep, {str(tmp_path / 'dest')!r}",
        "load_model, deep",
        "AutoModelForCausalLM.from_pretrained, deep, quantization_config=MXFP4LinearConfig()",
        "evaluate, deep, **text",
    )
    assert max(converting, evaluating) < 0.2 * size
    assert max(loading) < 0.39 * size  # MXFP4 itself is 0.27


def test_eval_keeps_no_weights_or_hidden_states_of_earlier_blocks(checkpoints):
    # Tensors stay out of glibc's heap, whose holes move each block's peak by up to a fifth.
    calls = "evaluate, shallow, **text", "evaluate, deep, **text"
    few, many = peak_growths(checkpoints, *calls, MALLOC_MMAP_THRESHOLD_=str(128 << 10))
    assert many < 1.2 * few
