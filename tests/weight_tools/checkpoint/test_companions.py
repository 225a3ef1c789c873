"""What goes along with the weights, and what must not."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model, quantize_model, save_model
from mxfp4_linear.tools.check import check
from tests.checkpoints import config_of, contents, convert, rewrite, tensors_of, tiny_checkpoint


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source")


def add_pooling(folder):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense")]
    files = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
        "2_Dense/model.safetensors": "weights",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return {name: text.encode() for name, text in files.items()}


WAYS = {
    "convert": convert,
    "load_model": lambda source, dest: load_model(source).save_pretrained(dest),
    "quantize_model": lambda source, dest: quantize_model(
        AutoModelForCausalLM.from_pretrained(source)
    ).save_pretrained(dest),
}
# transformers' `save_pretrained` writes only the model, for ours as for any other.
WITH_FOLDERS = {
    "convert": convert,
    "load_model": lambda source, dest: save_model(load_model(source), dest),
    "quantize_model": lambda source, dest: save_model(
        quantize_model(AutoModelForCausalLM.from_pretrained(source)), dest
    ),
}


@pytest.mark.parametrize(
    "name", ["NOTICE", "config.json", "additional_chat_templates/a.jinja", "2_Dense/extra.bin"]
)
@pytest.mark.parametrize("secret", ["private/key", "source/.git/config"])
def test_a_link_to_a_private_file_is_refused(source, tmp_path, name, secret):
    add_pooling(source)
    (tmp_path / secret).parent.mkdir()
    shutil.copy(source / "config.json", tmp_path / secret)
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to(tmp_path / secret)
    with pytest.raises(ValueError, match=f"{name} is a link to .*{secret}"):
        convert(source, tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize("way", WITH_FOLDERS)
def test_a_linked_pooling_folder_is_refused(source, tmp_path, way):
    add_pooling(source)
    (source / "2_Dense").symlink_to(shutil.move(source / "2_Dense", tmp_path / "private"))
    with pytest.raises(ValueError, match="is a link to"):
        WITH_FOLDERS[way](source, tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


def test_a_link_within_the_source_is_followed(source, tmp_path):
    (source / "legal").mkdir()
    (source / "legal" / "text").write_text("terms")
    (source / "LICENSE").symlink_to("legal/text")
    convert(source, tmp_path / "dest")
    assert contents(tmp_path / "dest")["LICENSE"] == b"terms"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "config.json"])
def test_a_byte_order_mark_is_dropped_and_check_names_what_a_server_would_misread(
    source, tmp_path, name, encoding
):
    (source / "chat_template.jinja").write_text("{{ messages[0].content }} é")
    convert(source, tmp_path / "clean")
    (source / name).write_text((source / name).read_text(), encoding=encoding)
    convert(source, tmp_path / "dest")
    assert contents(tmp_path / "dest") == contents(tmp_path / "clean")
    if name.endswith(".json"):
        assert name in check(source, "cpu").problems[0]


@pytest.mark.parametrize("way", WITH_FOLDERS)
def test_pooling_folders_are_kept(source, tmp_path, way):
    files = add_pooling(source)
    WITH_FOLDERS[way](source, tmp_path / "dest")
    assert files.items() <= contents(tmp_path / "dest").items()


def test_pooling_folders_are_kept_from_a_source_whose_weights_we_do_not_read(source, tmp_path):
    files = add_pooling(source)
    torch.save(tensors_of(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    WITH_FOLDERS["quantize_model"](source, tmp_path / "dest")
    assert files.items() <= contents(tmp_path / "dest").items()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "spelling", ["{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "{0}_cache.scale"]
)
def test_the_caches_scales_are_kept(source, tmp_path, way, spelling):
    scales = {(i, of): torch.rand(()) for i in range(2) for of in "kv"}
    stored = {
        f"model.layers.{i}.self_attn.{spelling.format(of)}": t for (i, of), t in scales.items()
    }
    WAYS[way](rewrite(source, tensors_of(source) | stored), tmp_path / "dest")
    written = tensors_of(tmp_path / "dest")
    for (i, of), scale in scales.items():
        assert written[f"model.layers.{i}.self_attn.{of}_scale"] == scale


@pytest.mark.parametrize("way", ["convert", "load_model"])
def test_the_caches_scheme_is_kept(source, tmp_path, way):
    convert(source, once := tmp_path / "once")
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    quantization = config_of(once)["quantization_config"] | {"kv_cache_scheme": scheme}
    WAYS[way](rewrite(once, quantization_config=quantization), tmp_path / "dest")
    assert config_of(tmp_path / "dest")["quantization_config"]["kv_cache_scheme"] == scheme


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("prefix", ["model.layers.2.", "mtp.layers.0."])
def test_speculative_layers_are_kept(tmp_path, way, prefix):
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe", num_hidden_layers=3)
    tensors = {k.replace("model.layers.2.", prefix): t for k, t in tensors_of(source).items()}
    tensors[f"{prefix}eh_proj.weight"] = torch.randn(64, 128).bfloat16()
    rewrite(source, tensors, num_hidden_layers=2, num_nextn_predict_layers=1)
    WAYS[way](source, tmp_path / "dest")
    written = tensors_of(tmp_path / "dest")
    ours = {key.removesuffix("_packed") for key in written if not key.endswith("weight_scale")}
    assert ours == tensors.keys()
    assert all(torch.equal(t, tensors[key]) for key, t in written.items() if key in tensors)
    assert config_of(tmp_path / "dest")["num_nextn_predict_layers"] == 1
    load_model(tmp_path / "dest").save_pretrained(tmp_path / "again")
    again = tensors_of(tmp_path / "again")
    assert again.keys() == written.keys() and all(torch.equal(again[k], written[k]) for k in again)
