"""Our checkpoints in other tools, and theirs in ours."""

import pytest
import torch
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
)

from mxfp4_linear import load_model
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
from tests.integrations.transformers.test_loading import weight_only
from weight_tools.convert import Recipe


def stock(folder, auto=AutoModelForCausalLM):
    quantization = CompressedTensorsConfig(dequantize=True)
    return auto.from_pretrained(folder, quantization_config=quantization).float()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe", "mixtral", "llava"])
def test_stock_transformers_loads_our_output_and_agrees(tmp_path, architecture):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    recipe = Recipe(activations="bf16", ignore=["layers.0.self_attn.o_proj"])
    convert(source, tmp_path / "dest", recipe, max_shard_bytes=50_000)
    auto = AutoModelForImageTextToText if architecture == "llava" else AutoModelForCausalLM
    assert distance(stock(tmp_path / "dest", auto), weight_only(tmp_path / "dest")) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_stock_transformers_runs_a_model_of_any_dtype_and_we_keep_its_own(tmp_path, dtype):
    source = checkpoints.save(checkpoints.tiny_model("llama").to(dtype), tmp_path / "source")
    convert(source, tmp_path / "dest")
    ours = load_model(tmp_path / "dest")
    assert ours.dtype == dtype
    assert distance(AutoModelForCausalLM.from_pretrained(tmp_path / "dest"), ours) < 0.1


def test_stock_transformers_runs_w4a4(tmp_path):
    convert(
        tiny_checkpoint(tmp_path / "source", num_hidden_layers=1),
        tmp_path / "dest",
        Recipe("mxfp4"),
    )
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


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("llama", {"transform": "hadamard"}), ("granitemoe", {}), ("gpt2", {}), ("gpt_oss", {})],
)
def test_stock_transformers_refuses_what_it_would_get_wrong(tmp_path, architecture, recipe):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    convert(source, tmp_path / "dest", Recipe(activations="bf16", **recipe))
    with pytest.raises(ValueError, match=r"use mxfp4_linear\.load_model"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "dest")
