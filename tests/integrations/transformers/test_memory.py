import subprocess
import sys

import pytest
import torch

from tests.checkpoints import rewrite, tiny_checkpoint, tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PEAK_GROWTH = """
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
    return (status("VmHWM") - before) * 1024

shallow, deep, dest = sys.argv[1:]
text = {"text": ["word " * 200], "activations": "bf16", "windows": 2, "device": "cpu"}
evaluate(shallow, **text)
print(
    growth(convert, deep, dest),
    growth(load_model, deep),
    growth(AutoModelForCausalLM.from_pretrained, deep, quantization_config=MXFP4LinearConfig()),
    growth(evaluate, shallow, **text),
    growth(evaluate, deep, **text),
)
"""


def wide_checkpoint(folder, layers):
    with torch.device("meta"):
        model = tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=layers)
    tensors = {name: torch.full(p.shape, 0.1).bfloat16() for name, p in model.named_parameters()}
    return rewrite(tiny_checkpoint(folder), tensors, **model.config.to_diff_dict())


def test_nothing_holds_the_unquantized_model_and_eval_does_not_grow_with_depth(tmp_path):
    shallow, deep = (wide_checkpoint(tmp_path / str(layers), layers) for layers in (4, 40))
    size = (deep / "model.safetensors").stat().st_size
    command = [sys.executable, "-c", PEAK_GROWTH, shallow, deep, tmp_path / "dest"]
    converting, *loading, few, many = map(int, subprocess.check_output(command).split())
    assert converting < 0.2 * size
    assert max(loading) < 0.39 * size  # MXFP4 itself is 0.27
    assert many < 1.2 * few
