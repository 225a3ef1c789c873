import subprocess
import sys

import pytest

from mxfp4_linear.integrations.serving.options import COMPILE_KEY, Options, read_options
from mxfp4_linear.integrations.serving.server import SGLANG, VLLM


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


@pytest.mark.parametrize(
    "server, options, message",
    [
        (SGLANG, {"ingore": []}, "--json-model-override-args has no option"),
        (SGLANG, {"experts": "vllm"}, "in SGLang, 'ours' or 'sglang'"),
        (VLLM, {"experts": "sglang"}, "in vLLM, 'ours' or 'vllm'"),
        (SGLANG, {"fuse": True}, "a pass of vLLM's compiler"),
    ],
)
def test_each_server_has_its_own_flag_and_choices(server, options, message):
    with pytest.raises(ValueError, match=message):
        read_options({"mxfp4_linear": options}, server)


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
