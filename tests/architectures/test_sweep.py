"""A sample of the two sweeps: each kind of layer, layout and naming that they have met."""

import importlib.util
from contextlib import ExitStack

import pytest

from tests.architectures import sweep, vllm_sweep
from tests.architectures.tiny import model_class, tiny_model

RIGHT = [
    *("bamba", "nemotron_h", "granitemoehybrid", "aria_text", "rwkv", "bert", "gpt2", "zamba2"),
    *("gemma3n_text", "longcat_flash", "qwen3_next", "xlm", "xlstm", "phi4_multimodal"),
    *("NomicBertModel", "T5ForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
]
REFUSED = ["dbrx", "jetmoe"]


def require(name):
    if model_class(name) is None:
        pytest.skip(f"this transformers has no {name}")


@pytest.mark.parametrize("name", RIGHT + REFUSED)
def test_every_way_into_mxfp4_agrees(tmp_path, name):
    require(name)
    assert sweep.judge(tiny_model(name), tmp_path) == ("right" if name in RIGHT else "refused")


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; scripts/test installs it")
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("ranks")
        yield {tp: stack.enter_context(vllm_sweep.ranks_of(tp, folder)) for tp in (1, 2)}


@pytest.mark.parametrize(
    "name", ["qwen2", "granitemoehybrid", "gpt_oss", "deepseek_v2", "BertForSequenceClassification"]
)
def test_check_says_what_vllm_builds(on_ranks, tmp_path, name):
    vllm_sweep.judge(name, tmp_path, on_ranks)
