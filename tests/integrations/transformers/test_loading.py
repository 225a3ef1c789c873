import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    Mxfp4Config,
)

from mxfp4_linear import MXFP4Experts, MXFP4Linear, load_model
from mxfp4_linear.integrations.transformers.modules import packed_modules
from tests import checkpoints
from tests.checkpoints import (
    DOWN,
    convert,
    distance,
    rewrite,
    tensors_of,
    tiny_checkpoint,
    tiny_model,
    twin,
)
from weight_tools.convert import Recipe


def weight_only(folder, device="cpu"):
    return load_model(folder, device, "bf16", dtype=torch.float32)


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, MXFP4Linear)}


@pytest.mark.parametrize("architecture", checkpoints.ARCHITECTURES)
def test_loaded_or_converted_first_it_matches_its_twin(tmp_path, architecture):
    original = tiny_model(architecture)
    convert(checkpoints.save(original, tmp_path / "source"), tmp_path / "dest")
    for folder in "source", "dest":
        model = weight_only(tmp_path / folder)
        assert type(model) is type(original) and not model.training
        assert distance(model, twin(original)) < 1e-4
    assert distance(model, original.float()) > 1e-2
    assert model.generate(checkpoints.TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (1, 26)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_on_a_gpu(tmp_path, architecture):
    original = tiny_model(architecture)
    model = weight_only(checkpoints.save(original, tmp_path), "cuda")
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {"cuda"}
    assert distance(model, twin(original)) < 1e-3


def test_gpt_oss_as_published_and_carried_over(tmp_path):
    source, reference = checkpoints.gpt_oss_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "dest")
    for folder in source, tmp_path / "dest":
        model = load_model(folder, dtype=torch.float32)
        assert [type(m).__base__ for m in packed_modules(model)] == [MXFP4Experts] * 2
        assert distance(model, reference) < 1e-4


def test_gpt_oss_can_be_written_in_its_own_format(tmp_path):
    published, _ = checkpoints.gpt_oss_checkpoint(tmp_path / "published")
    convert(published, tmp_path / "carried")
    convert(tmp_path / "carried", tmp_path / "back", Recipe(format="gpt-oss"))
    before, after = tensors_of(published), tensors_of(tmp_path / "back")
    assert before.keys() == after.keys() and all(torch.equal(before[n], after[n]) for n in before)

    original = tiny_model("gpt_oss")
    source = checkpoints.save(original, tmp_path / "source")
    report = convert(source, tmp_path / "dest", Recipe(format="gpt-oss"))
    assert len({layer.error for layer in report.layers}) > 20
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dest", quantization_config=Mxfp4Config(dequantize=True)
    )
    assert distance(theirs.float(), twin(original, keep=["self_attn"])) < 1e-4
    with pytest.raises(ValueError, match="holds all experts"):
        convert(source, tmp_path / "part", Recipe(format="gpt-oss", ignore=["layers.0"]))


def test_experts_are_ignored_together(tmp_path):
    original = tiny_model("gpt_oss")
    convert(
        checkpoints.save(original, tmp_path / "source"),
        tmp_path / "dest",
        Recipe(ignore=["down_proj"]),
    )
    assert distance(weight_only(tmp_path / "dest"), twin(original, keep=["experts"])) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])  # MI300X's own
def test_fp8_is_quantized_as_it_loads(tmp_path, dtype):
    source, values = checkpoints.fp8_checkpoint(tmp_path, (48, 48), dtype)
    model = load_model(source, ignore=[DOWN])
    assert torch.equal(model.get_submodule(DOWN).weight, values.pop(DOWN))
    for name, weight in values.items():
        assert torch.equal(model.get_submodule(name).dequantize(), checkpoints.rounded(weight))


@pytest.mark.parametrize(("preset", "activations"), [("MXFP4", "mxfp4"), ("MXFP4A16", "bf16")])
def test_auto_follows_the_checkpoint(tmp_path, preset, activations):
    folder = checkpoints.compressed_tensors_checkpoint(tiny_model(), tmp_path, preset)
    assert {layer.activations for layer in layers_of(load_model(folder)).values()} == {activations}
    chosen = load_model(folder, activations="mxfp8").get_submodule(DOWN)
    assert chosen.activations == "mxfp8"
    assert torch.equal(chosen.dequantize(), checkpoints.stored_weight(tensors_of(folder), DOWN))


def test_a_tied_model_stays_tied(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", tie_word_embeddings=True)
    convert(source, tmp_path / "dest")
    assert not any("lm_head" in name for name in tensors_of(tmp_path / "dest"))
    for model in load_model(source), load_model(tmp_path / "dest"):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model.lm_head.weight, tensors_of(source)["model.embed_tokens.weight"])


def test_an_odd_width_is_padded(tmp_path):
    layer = load_model(tiny_checkpoint(tmp_path, intermediate_size=100)).get_submodule(DOWN)
    padded = torch.nn.functional.pad(tensors_of(tmp_path)[f"{DOWN}.weight"], (0, 28))
    assert torch.equal(layer.dequantize(), checkpoints.rounded(padded)[:, :100])


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({f"{DOWN}.weight": torch.full((64, 128), torch.nan)}, {}, f"{DOWN} holds non-finite"),
        ({f"{DOWN}.weight": None}, {}, f"lacks {DOWN}"),
        ({"model.norm.weight": torch.ones(3)}, {}, r"model.norm.weight is \[3\]"),
        ({}, {"intermediate_size": 96}, r"down_proj.weight is \[64, 128\].*\[64, 96\]"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({}, {"vocab_size": 10**10, "tie_word_embeddings": True}, "config.json makes it"),
        ({}, {"hidden_act": "novel"}, "config.json does not describe.*novel"),
        ({}, {"model_type": "novel"}, "'novel'.*code is not run"),
        ({}, {"hidden_size": "wide"}, "config.json does not describe"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, tensors, settings, message):
    merged = tensors_of(tiny_checkpoint(tmp_path)) | tensors
    rewrite(tmp_path, {name: t for name, t in merged.items() if t is not None}, **settings)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    tensors = tensors_of(tiny_checkpoint(tmp_path, "qwen3_moe"))
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    with pytest.raises(ValueError, match=r"lacks.*experts\.2\.up_proj"):
        load_model(rewrite(tmp_path, tensors))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "h100"}, "unknown device"),
        ({"device": "cuda:99"}, "no device"),
        ({"activations": "int8"}, "unknown activations"),
    ],
)
def test_bad_options_are_refused_before_any_download(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "absent", **options)


def test_smollm2_converted_equals_smollm2_quantized_at_load(tmp_path):
    convert(checkpoints.SMOLLM2, tmp_path)
    converted, direct = load_model(tmp_path), load_model(checkpoints.SMOLLM2)
    assert len(layers_of(converted)) == 210
    ours, theirs = converted.state_dict(), direct.state_dict()
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)
    assert distance(converted, direct) == 0


@pytest.mark.slow
def test_gpt2s_real_weights(tmp_path):
    name = "openai-community/gpt2"
    convert(name, tmp_path)
    assert distance(weight_only(tmp_path), twin(AutoModelForCausalLM.from_pretrained(name))) < 1e-3
