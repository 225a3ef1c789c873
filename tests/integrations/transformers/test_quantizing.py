import copy
import weakref

import pytest
import torch
import transformers
from torch import nn

from mxfp4_linear import MXFP4Linear, quantize_model
from mxfp4_linear.integrations.transformers.roles import Roles
from tests.checkpoints import DOWN, distance, tiny_model, twin
from weight_tools.model.entries import Role


def swapped(model):
    return {name for name, m in model.named_modules() if isinstance(m, MXFP4Linear)}


@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "gpt_neox", "qwen3_moe", "gpt_oss", "llama4_text", "llava"]
)
def test_it_matches_its_twin(architecture):
    model = tiny_model(architecture).float()
    original = copy.deepcopy(model)
    assert quantize_model(model) is model
    assert distance(model, twin(original)) < 1e-4
    assert distance(model, original) > 1e-2
    assert distance(copy.deepcopy(model), model) == 0


def test_any_module_works_and_a_shared_layer_stays_shared():
    shared = nn.Linear(40, 40)
    model = quantize_model(nn.Sequential(shared, nn.ReLU(), shared), activations="mxfp8")
    assert model[0] is model[2] and model[0].activations == "mxfp8"


def test_layers_whose_weight_is_read_directly_keep_working():
    model = quantize_model(nn.ModuleList([nn.MultiheadAttention(32, 2), nn.Linear(32, 32)]))
    assert swapped(model) == {"1"}
    x = torch.randn(3, 32)
    assert model[0](x, x, x)[0].shape == x.shape


def test_a_model_inside_another_module_keeps_its_routers_and_adapters():
    peft = pytest.importorskip("peft")
    model = tiny_model("llama4_text").float()
    expected = swapped(quantize_model(copy.deepcopy(model)))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=["o_proj"]))
    found = swapped(quantize_model(adapted).base_model.model)
    assert {name.removesuffix(".base_layer") for name in found} == expected


@pytest.mark.parametrize("architecture", ["llama4_text", "granitemoe"])
def test_a_router_is_kept_as_a_router(architecture):
    model = tiny_model(architecture)
    routers = [path for path, _ in model.named_modules() if path.endswith(".router")]
    assert {Roles(model).of(path) for path in routers} == {Role.ROUTER}


def test_a_vision_model_is_quantized():
    config = transformers.ViTConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    assert len(swapped(quantize_model(transformers.ViTForImageClassification(config)))) == 6


def test_ignore(notices):
    model = quantize_model(tiny_model(), ignore=["qkv_proj", "re:.*0.mlp", "typo"])
    assert {name.split(".", 2)[-1] for name in swapped(model)} == {
        "0.self_attn.o_proj",
        "1.self_attn.o_proj",
        "1.mlp.gate_proj",
        "1.mlp.up_proj",
        "1.mlp.down_proj",
        "lm_head",
    }
    assert "'typo' matches no layer" in notices.text


def test_a_tied_head_stays_tied():
    model = quantize_model(tiny_model(tie_word_embeddings=True), ignore=[])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(swapped(model)) == 14


def test_a_non_finite_weight_is_named_and_the_model_is_unchanged():
    model = tiny_model()
    model.get_submodule(DOWN).weight.data[3, 4] = torch.inf
    with pytest.raises(ValueError, match=f"{DOWN} holds non-finite"):
        quantize_model(model)
    assert not swapped(model)


def test_each_weight_is_released_before_the_next_is_quantized():
    model = tiny_model()
    weights = [weakref.ref(p) for name, p in model.named_parameters() if "proj" in name]
    alive = []
    quantize_model(model, progress=lambda *_: alive.append(sum(w() is not None for w in weights)))
    assert alive == list(range(13, -1, -1))
