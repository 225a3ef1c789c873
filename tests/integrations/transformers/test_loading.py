import subprocess
import sys

import pytest
import torch
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CompressedTensorsConfig

from mxfp4_linear import MXFP4Linear, load_model
from tests import checkpoints
from tests.checkpoints import DOWN, distance, rewrite, tensors_of, tiny_checkpoint, tiny_model, twin
from weight_tools.convert import Recipe, convert

# Mamba's own code multiplies by these layers' weights.
READ_DIRECTLY = ("dt_proj", "x_proj", "out_proj")


def weight_only(folder, device="cpu"):
    return load_model(folder, device, "bf16", dtype=torch.float32)


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, MXFP4Linear)}


def stock(folder, auto=AutoModelForCausalLM):
    quantization = CompressedTensorsConfig(dequantize=True)
    return auto.from_pretrained(folder, quantization_config=quantization).float()


@pytest.mark.parametrize("architecture", sorted(checkpoints.ARCHITECTURES.keys() - {"mamba"}))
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


def test_layers_whose_weight_the_model_reads_stay_dense_and_are_named(tmp_path, notices):
    original = tiny_model("mamba")
    model = weight_only(checkpoints.save(original, tmp_path))
    dense = [part for part in READ_DIRECTLY if not any(part in name for name in layers_of(model))]
    assert "dt_proj" in dense and "reads its weight directly" in notices.text
    assert distance(model, twin(original, keep=dense)) < 1e-4


def test_gpt_oss_as_published_and_carried_over(tmp_path):
    source, reference = checkpoints.gpt_oss_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "dest")
    for folder in source, tmp_path / "dest":
        model = load_model(folder, dtype=torch.float32)
        assert len(layers_of(model)) == 2 * 4 * 3
        assert distance(model, reference) < 1e-4


def test_experts_can_be_ignored_in_part(tmp_path):
    original = tiny_model("gpt_oss")
    convert(
        checkpoints.save(original, tmp_path / "source"),
        tmp_path / "dest",
        Recipe(ignore=["down_proj"]),
    )
    assert distance(weight_only(tmp_path / "dest"), twin(original, keep=["down_proj"])) < 1e-4


def test_fp8_is_quantized_as_it_loads(tmp_path):
    source, values = checkpoints.fp8_checkpoint(tmp_path, (48, 48))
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


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe", "mixtral", "llava"])
def test_stock_transformers_loads_our_output_and_agrees(tmp_path, architecture):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    recipe = Recipe(activations="bf16", ignore=["layers.0.self_attn.o_proj"])
    convert(source, tmp_path / "dest", recipe, max_shard_bytes=50_000)
    auto = AutoModelForImageTextToText if architecture == "llava" else AutoModelForCausalLM
    assert distance(stock(tmp_path / "dest", auto), weight_only(tmp_path / "dest")) < 1e-4


def test_stock_transformers_runs_the_default_recipe(tmp_path):
    convert(tiny_checkpoint(tmp_path / "source", num_hidden_layers=1), tmp_path / "dest")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "dest")
    layer = "model.layers.0.mlp.down_proj"
    checkpoints.log_probabilities(theirs)  # it decompresses on its first run
    x = torch.randn(5, 128).bfloat16()
    ours = load_model(tmp_path / "dest").get_submodule(layer)(x)
    torch.testing.assert_close(theirs.get_submodule(layer)(x), ours)
    assert not torch.allclose(
        load_model(tmp_path / "dest", "cpu", "bf16").get_submodule(layer)(x), ours, atol=0.02
    )


@pytest.mark.parametrize(
    ("name", "activations", "tolerance"),
    [
        ("llama-ct-mxfp4a16", "bf16", 0.01),
        ("llama-quark-mxfp4-weight-only", "bf16", 0.01),
        ("llama-ct-mxfp4", "mxfp4", 0.05),
        ("llama-ct-mxfp4-hadamard", "mxfp4", 0.05),
        ("llama-quark-mxfp4", "mxfp4", None),
    ],
)
def test_other_tools_checkpoints(external_data, tmp_path, name, activations, tolerance):
    folder, expected = checkpoints.fixture_copy(external_data, name, tmp_path)
    model = load_model(folder)
    for path in "model.layers.0.self_attn.k_proj", DOWN:
        layer = model.get_submodule(path)
        assert torch.equal(layer.dequantize(), expected[f"{path}.weight"].float())
        assert layer.activations == activations
    if tolerance:
        logits, want = model(expected["input_ids"]).logits.float(), expected["logits"].float()
        assert (logits - want).norm() / want.norm() < tolerance


@pytest.mark.parametrize("trained", [False, True])
def test_quarks_online_rotations(tmp_path, trained):
    """Quark rotates inputs and weight rows alike, by `x @ R`."""
    original = tiny_model(dtype=torch.float32)
    signs = deterministic_hadamard_matrix(64, torch.float64) * torch.randn(64).sign()
    stored = torch.linalg.qr(torch.randn(64, 64).double())[0] if trained else signs.to(torch.int8)
    rotation = (stored if trained else signs / 8).float()

    def rotate(x):
        return (x.unflatten(-1, (-1, 64)) @ rotation).flatten(-2)

    down = original.get_submodule(DOWN)
    down.weight.data = rotate(down.weight.data)
    source, folder = checkpoints.save(original, tmp_path / "source"), tmp_path / "quark"
    convert(source, folder, Recipe(format="quark", activations="bf16"))
    quantization = checkpoints.config_of(folder)["quantization_config"]
    quantization["algo_config"] = [{"name": "rotation"}]
    rewrite(
        folder,
        tensors_of(folder) | {f"{DOWN}.input_rotation": stored},
        quantization_config=quantization,
    )
    convert(folder, tmp_path / "carried")
    reference = twin(original)
    reference.get_submodule(DOWN).register_forward_pre_hook(lambda _, x: rotate(x[0]))
    assert distance(weight_only(folder), reference) < 1e-4
    assert distance(weight_only(tmp_path / "carried"), reference) < 1e-4
    assert distance(weight_only(folder), twin(original)) > 0.1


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
        ({}, {"intermediate_size": 96}, r"down_proj is \[64, 128\].*\[64, 96\]"),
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


PEAK_GROWTH = """
import re, sys
from pathlib import Path
from mxfp4_linear import load_model
from weight_tools.convert import convert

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
    assert loading < 0.5 * size  # MXFP4 itself is 0.27


def test_smollm2_converted_equals_smollm2_quantized_at_load(tmp_path):
    convert(checkpoints.SMOLLM2, tmp_path)
    converted, direct = load_model(tmp_path), load_model(checkpoints.SMOLLM2, "cpu", "mxfp4")
    assert len(layers_of(converted)) == 210
    ours, theirs = converted.state_dict(), direct.state_dict()
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)
    assert distance(converted, direct) == 0


@pytest.mark.slow
def test_gpt2s_real_weights(tmp_path):
    name = "openai-community/gpt2"
    convert(name, tmp_path)
    assert distance(weight_only(tmp_path), twin(AutoModelForCausalLM.from_pretrained(name))) < 1e-3
