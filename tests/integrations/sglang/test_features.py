"""SGLang's own features on top of our layers."""

import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef

from tests import checkpoints
from tests.checkpoints import rewrite, tensors_of, tiny_model
from tests.integrations.sglang.host import Refused, call, decode
from tests.integrations.sglang.test_twins import FORMATS, require_match
from tests.integrations.vllm.twins import save_model


def once_loaded(inspect, file):
    """Save `inspect(model)` from within the rank, and stop there."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def load_model(*arguments, original=DefaultModelLoader.load_model, **named):
        torch.save(inspect(original(*arguments, **named)), file)
        raise RuntimeError("inspected")

    DefaultModelLoader.load_model = load_model


@pytest.fixture
def inspect(serve, tmp_path):
    def run(function, folder, **arguments):
        with pytest.raises(Refused, match="RuntimeError: inspected"):
            serve(folder, prepare=partial(once_loaded, function, tmp_path / "seen"), **arguments)
        return torch.load(tmp_path / "seen")

    return run


def first_experts(x, ids, weights, model):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return model.model.layers[0].mlp.experts(x, StandardTopKOutput(weights, ids, None))


@pytest.mark.parametrize("form", ["bf16", "published", "converted"])
def test_gpt_oss_experts_match_transformers(inspect, tmp_path, form):
    """SGLang's attention for a CPU lacks gpt-oss's sinks, so its experts are called alone."""
    if form == "bf16":
        model = tiny_model("gpt_oss", head_dim=32)
        folder, twin = checkpoints.save(model, tmp_path / "source"), checkpoints.twin(model)
    else:
        folder, twin = checkpoints.gpt_oss_checkpoint(tmp_path / "source", head_dim=32)
    if form == "converted":
        checkpoints.convert(folder, folder := tmp_path / "dest")
    x, ids, weights = torch.randn(5, 64) * 8, torch.randint(4, (5, 2)), torch.rand(5, 2)
    found = inspect(partial(first_experts, x, ids, weights), folder)
    with torch.no_grad():
        expected, control = (layer.mlp.experts(x, ids, weights) for layer in twin.model.layers)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (found - control).abs().max() > 1


def scales_of_attention(model):
    layers = [layer.self_attn.attn for layer in model.model.layers]
    return [(layer.k_scale_float, layer.v_scale_float) for layer in layers]


@pytest.mark.parametrize(
    "dtype, expected", [("fp8_e4m3", [(0.25, 0.5), (1.25, 1.5)]), ("auto", [(None, None)] * 2)]
)
def test_the_caches_scales_reach_an_fp8_cache_and_no_other(inspect, tmp_path, dtype, expected):
    save_model(tmp_path, **FORMATS["quark"])
    scales = {
        f"model.layers.{block}.self_attn.{part}_proj.output_scale": torch.tensor(block + value)
        for block in range(2)
        for part, value in (("k", 0.25), ("v", 0.5))
    }
    rewrite(tmp_path, tensors_of(tmp_path) | scales)
    assert inspect(scales_of_attention, tmp_path, kv_cache_dtype=dtype) == expected


def count_unquantized_weights():
    """Print how many are alive, each time that a layer is quantized."""
    from mxfp4_linear.integrations.serving import shards

    seen = []

    def counting(weight, rule, quantize=shards.quantize):
        seen.append(StorageWeakRef(weight.untyped_storage()))
        print("alive:", sum(not storage.expired() for storage in seen), flush=True)
        return quantize(weight, rule)

    shards.quantize = counting


def test_each_layer_is_packed_as_it_arrives_and_its_values_are_freed(serve, tmp_path):
    save_model(tmp_path)
    _, log = serve(tmp_path, prepare=count_unquantized_weights)
    assert re.findall(r"alive: (\d+)", log) == ["1"] * 8


def pin_nothing():
    """SGLang's LoRA pins memory even where there is no GPU to pin it for."""
    torch.Tensor.pin_memory = lambda self: self
    for name in "tensor", "zeros", "empty", "arange":
        make = getattr(torch, name)
        setattr(torch, name, lambda *a, pin_memory=False, make=make, **k: make(*a, **k))


def test_lora_on_a_quantized_base(serve, tmp_path):
    twin, control = save_model(tmp_path, "Llama"), save_model(tmp_path / "base", "Llama")
    targets = ["q_proj", "k_proj", "v_proj", "down_proj"]
    adapted = get_peft_model(twin, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    lora = {"lora_paths": {"it": str(tmp_path / "adapter")}, "lora_backend": "torch_native"}
    decoded, _ = serve(tmp_path, then=partial(decode, lora_path="it"), prepare=pin_nothing, **lora)
    require_match(decoded, adapted.requires_grad_(False), control)


def drafts_method(folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.plugins import load_plugins

    load_plugins()
    return ModelConfig(str(folder), quantization="mxfp4_linear", is_draft_model=True).quantization


def test_a_draft_model_is_left_to_sglang_unless_it_is_in_mxfp4(tmp_path):
    for name in "plain", "fp8", "hadamard":
        save_model(tmp_path / name, **FORMATS.get(name, {}))
    ask = partial(call, tmp_path / "log", drafts_method)
    assert ask(tmp_path / "plain").result is None and ask(tmp_path / "fp8").result == "fp8"
    with pytest.raises(Refused, match="runs no speculative draft model"):
        ask(tmp_path / "hadamard")
