"""What each kind of source becomes."""

import json

import pytest
import torch

from tests import checkpoints
from tests.checkpoints import (
    DOWN,
    config_of,
    convert,
    rewrite,
    rounded,
    stored_weight,
    tensors_of,
    tiny_checkpoint,
)
from weight_tools.checkpoint import matrices
from weight_tools.convert import Recipe

E4M3 = torch.ones(2, 32).to(torch.float8_e4m3fn)


@pytest.fixture(autouse=True)
def several_bands(monkeypatch):
    monkeypatch.setattr(matrices, "BAND_ELEMENTS", 1500)


def reasons(report):
    return {kept.name: kept.reason for kept in report.unquantized}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linears_get_torchaos_values_and_the_rest_is_copied(tmp_path, dtype, device):
    source = tensors_of(tiny_checkpoint(tmp_path / "source", "qwen2", dtype=dtype))
    report = convert(tmp_path / "source", tmp_path / "dest", device=device)
    written = tensors_of(tmp_path / "dest")
    assert len(report.layers) == 14
    for layer in report.layers:
        weight = source.pop(f"{layer.name}.weight").float()
        assert torch.equal(stored_weight(written, layer.name), rounded(weight))
        error = (rounded(weight) - weight).norm() / weight.norm()
        assert layer.error == pytest.approx(error.item(), abs=1e-5)
    assert all(written[n].dtype == dtype and torch.equal(written[n], t) for n, t in source.items())
    assert report.worst.error == max(layer.error for layer in report.layers)
    assert report.bytes_after == sum(tensor.nbytes for tensor in written.values())
    assert reasons(report) == {"lm_head": "output head", "model.embed_tokens": "embedding"}


def test_tokenizer_templates_and_recipe_go_along(tmp_path):
    source, dest = tiny_checkpoint(tmp_path / "source"), tmp_path / "dest"
    (source / "additional_chat_templates").mkdir()
    extras = ["chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"]
    for name in (*extras, "pytorch_model.bin", "quantize_config.json"):
        (source / name).write_text(name)
    convert(source, dest, Recipe(rule="search", activations="bf16"))
    copied = {*extras, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert checkpoints.contents(dest).keys() == copied | {
        "README.md",
        "config.json",
        "model.safetensors",
        "mxfp4_report.json",
    }
    assert all((dest / name).read_bytes() == (source / name).read_bytes() for name in copied)
    record = config_of(dest)["quantization_config"]["mxfp4_linear"]
    assert (record["format_version"], record["rule"], record["activations"]) == (
        1,
        "search",
        "bf16",
    )
    searched, even = (
        stored_weight(tensors_of(dest), DOWN),
        rounded(w := tensors_of(source)[f"{DOWN}.weight"]),
    )
    assert (searched - w).norm() < (even - w).norm()


@pytest.mark.parametrize("tile", ["tensor", "channel", (32, 32), (48, 48)])
def test_fp8(tmp_path, tile):
    source, values = checkpoints.fp8_checkpoint(tmp_path / "source", tile)
    convert(source, tmp_path / "dest", Recipe(ignore=[DOWN]))
    written = tensors_of(tmp_path / "dest")
    assert torch.equal(written[f"{DOWN}.weight"], values.pop(DOWN))
    assert all(torch.equal(stored_weight(written, n), rounded(v)) for n, v in values.items())
    assert {t.dtype for t in written.values()} == {torch.uint8, torch.bfloat16}


def test_fp8_whose_rows_are_dealt_out_to_ranks_is_refused(tmp_path):
    source, _ = checkpoints.fp8_checkpoint(tmp_path / "source", (32, 32))
    tensors = tensors_of(source)
    for key in [key for key in tensors if ".q_proj." in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[key.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    rewrite(source, tensors, model_type="mimo_v2")
    assert len(convert(source, tmp_path / "in order").layers) == 10
    rewrite(source, attention_projection_layout="fused_qkv")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.qkv_proj.*dealt out to ranks"):
        convert(source, tmp_path / "dest")


def test_fp8_as_compressed_tensors_writes_it(tmp_path):
    source = checkpoints.compressed_tensors_checkpoint(
        checkpoints.tiny_model(), tmp_path / "source", "FP8_DYNAMIC"
    )
    convert(source, tmp_path / "dest")
    fp8 = tensors_of(source)
    values = (fp8[f"{DOWN}.weight"].float() * fp8[f"{DOWN}.weight_scale"]).bfloat16()
    assert torch.equal(stored_weight(tensors_of(tmp_path / "dest"), DOWN), rounded(values))


def test_we_give_compressed_tensors_values_and_carry_its_bytes_through_quarks_form(tmp_path):
    model = checkpoints.tiny_model()
    theirs = tensors_of(
        checkpoints.compressed_tensors_checkpoint(model, tmp_path / "theirs", "MXFP4A16")
    )
    report = convert(checkpoints.save(model, tmp_path / "source"), tmp_path / "ours")
    ours = tensors_of(tmp_path / "ours")
    assert ours.keys() == theirs.keys()
    assert all(
        torch.equal(stored_weight(ours, x.name), stored_weight(theirs, x.name))
        for x in report.layers
    )

    convert(tmp_path / "theirs", tmp_path / "quark", Recipe(format="quark", rule="floor"))
    assert torch.equal(
        tensors_of(tmp_path / "quark")[f"{DOWN}.weight"], theirs[f"{DOWN}.weight_packed"]
    )
    report = convert(tmp_path / "quark", tmp_path / "back")
    back = tensors_of(tmp_path / "back")
    assert back.keys() == theirs.keys() and all(torch.equal(back[n], t) for n, t in theirs.items())
    assert {(layer.activations, layer.error) for layer in report.layers} == {("bf16", None)}


@pytest.mark.parametrize(
    ("peer", "recipe"),
    [
        ("llama-ct-mxfp4", Recipe()),
        ("llama-ct-mxfp4-hadamard", Recipe(transform="hadamard")),
        ("llama-quark-mxfp4", Recipe(format="quark")),
    ],
)
def test_we_give_the_values_and_tensor_names_of_other_tools(external_data, tmp_path, peer, recipe):
    fixtures = external_data / "fixtures"
    report = convert(fixtures / "llama-bf16", tmp_path / "dest", recipe)
    ours, theirs = tensors_of(tmp_path / "dest"), tensors_of(fixtures / peer)
    our_matrix, their_matrix = (
        [side.pop(name).tolist() for name in list(side) if name.endswith(".v_input.weight")]
        for side in (ours, theirs)
    )
    assert our_matrix == their_matrix and ours.keys() == theirs.keys()
    assert all(
        torch.equal(stored_weight(ours, x.name), stored_weight(theirs, x.name))
        for x in report.layers
    )


def test_conv1d_is_blocked_along_its_inputs(tmp_path):
    source = tensors_of(tiny_checkpoint(tmp_path / "source", "gpt2"))
    report = convert(tmp_path / "source", tmp_path / "dest")
    written = tensors_of(tmp_path / "dest")
    assert len(report.layers) == 8 and "stock transformers" in report.notes[0]
    for layer in report.layers:
        assert torch.equal(
            stored_weight(written, layer.name), rounded(source[f"{layer.name}.weight"].T)
        )


def test_stacked_experts_become_what_separate_experts_do(tmp_path):
    model = checkpoints.tiny_model("qwen3_moe")
    stacked = checkpoints.save(model, tmp_path / "stacked", save_original_format=False)
    assert tensors_of(stacked)["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    report = convert(stacked, tmp_path / "a")
    convert(checkpoints.save(model, tmp_path / "separate"), tmp_path / "b")
    a, b = tensors_of(tmp_path / "a"), tensors_of(tmp_path / "b")
    assert a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
    assert sum("experts" in layer.name for layer in report.layers) == 2 * 4 * 3
    assert reasons(report)["model.layers.0.mlp.gate"] == "router"


def test_whatever_is_left_is_listed_with_its_reason(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", intermediate_size=100)
    report = convert(source, tmp_path / "dest", Recipe(ignore=["layers.0.*.q_proj", "typo"]))
    left = reasons(report)
    assert left[DOWN] == "K=100 is no multiple of 32"
    assert left["model.layers.0.self_attn.q_proj"] == "ignored by 'layers.0.*.q_proj'"
    assert "as one layer with q_proj" in left["model.layers.0.self_attn.v_proj"]
    assert "model.layers.0.self_attn.v_proj.weight" in tensors_of(tmp_path / "dest")
    assert report.notes == ["the ignore pattern 'typo' matches no layer"]
    assert DOWN in config_of(tmp_path / "dest")["quantization_config"]["ignore"]


def test_shards_and_their_index(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "one")
    convert(source, tmp_path / "many", max_shard_bytes=40_000)
    one, many = tensors_of(tmp_path / "one"), tensors_of(tmp_path / "many")
    index = json.loads((tmp_path / "many" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 3
    assert index["weight_map"].keys() == one.keys() and all(
        torch.equal(one[n], many[n]) for n in one
    )


def test_a_dry_run_predicts_the_size_and_writes_nothing(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    predicted = convert(source, tmp_path / "dest", dry_run=True)
    assert not (tmp_path / "dest").exists()
    assert predicted.bytes_after == convert(source, tmp_path / "dest").bytes_after


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_weight_is_named_and_leaves_nothing(tmp_path, value):
    tensors = tensors_of(source := tiny_checkpoint(tmp_path / "source"))
    tensors[f"{DOWN}.weight"][-1, -1] = value
    with pytest.raises(ValueError, match=f"{DOWN} holds non-finite"):
        convert(rewrite(source, tensors), tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({f"{DOWN}.qweight": torch.ones(2, 2).int()}, "GPTQ or AWQ"),
        (
            {f"{DOWN}.weight": torch.ones(2, 16).byte(), f"{DOWN}.weight_scale_2": torch.ones(())},
            "NVFP4",
        ),
        ({f"{DOWN}.weight": E4M3}, "scales are missing"),
        # Forms that a server's code for one model reads: HY-V4's, Qwen4's tables, Ling's experts.
        ({f"{DOWN}.weight": E4M3, f"{DOWN}.scale": torch.ones(1, 1).byte()}, "scales are missing"),
        ({"table.shard_0.weight": E4M3, "table.weight_scale": torch.ones(1)}, "scales are missing"),
        (
            {f"{DOWN}.weight": E4M3.char(), f"{DOWN}.weight_scale_inv": torch.ones(2, 2).byte()},
            "in a form that is not supported",
        ),
    ],
)
def test_quantized_tensors_that_the_config_hides_are_refused(tmp_path, extra, message):
    source = tiny_checkpoint(tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        convert(rewrite(source, tensors_of(source) | extra), tmp_path / "dest")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "int8"}, "unknown activations 'int8'"),
        ({"unquantized_share": 0.1}, "--calibration"),
        ({"mxfp8_share": 25}, "fractions"),
        ({"mxfp8_share": 0.2, "activations": "bf16"}, "needs mxfp4 activations"),
        ({"format": "quark", "transform": "hadamard"}, "only in the compressed-tensors"),
        ({"ignore": ["*"]}, "no layer"),
    ],
)
def test_recipes_that_make_no_sense(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(tiny_checkpoint(tmp_path / "source"), tmp_path / "dest", Recipe(**options))


def test_a_transform_that_matches_no_layer_is_not_dropped(tmp_path):
    source, rotated = tiny_checkpoint(tmp_path / "source"), tmp_path / "rotated"
    convert(source, rotated, Recipe(transform="hadamard"))
    quantization = config_of(rotated)["quantization_config"]
    quantization["transform_config"]["config_groups"]["v"]["apply"][0]["targets"] = ["linear"]
    with pytest.raises(ValueError, match="transform whose targets match no layer"):
        convert(rewrite(rotated, quantization_config=quantization), tmp_path / "dest")


def test_mxfp4_is_never_rounded_twice(tmp_path):
    convert(tiny_checkpoint(tmp_path / "source"), tmp_path / "once")
    with pytest.raises(ValueError, match="already MXFP4"):
        convert(tmp_path / "once", tmp_path / "twice", Recipe(transform="hadamard"))
