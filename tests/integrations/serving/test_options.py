import subprocess
import sys

import pytest

from mxfp4_linear.integrations.serving.options import COMPILE_KEY, Options, read_options


def test_other_plugins_keys_and_our_own_compile_key_are_left_alone():
    assert (
        read_options({"torchair_graph_config": {}, "fp8_linear": 1, COMPILE_KEY: "0"}) == Options()
    )


@pytest.mark.parametrize(
    "config, message",
    [
        ({"mxfp4_linear": {"ingore": []}}, "mxfp4_linear.ingore: did you mean 'ignore'"),
        ({"mxfp4_linear": {"rule": "rceil"}}, "bad mxfp4_linear.rule: .*'ceil'.*not 'rceil'"),
        ({"mxfp4_linear": "bf16"}, "bad mxfp4_linear: .*dictionary"),
        ({"MXFP4-linear": {}}, "did you mean 'mxfp4_linear'"),
        ({"mxfp4": {}}, "did you mean 'mxfp4_linear'"),
        ({"activations": "bf16"}, 'write {"mxfp4_linear": {"activations"'),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(ValueError, match=message):
        read_options(config)


def test_registering_twice_is_harmless_and_starts_nothing():
    script = """
import sys, torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from mxfp4_linear.integrations.vllm import register
register(), register()
assert QUANTIZATION_METHODS.count("mxfp4_linear") == 1
assert not {"aiter", "mxfp4_linear.ops"} & sys.modules.keys() and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
