"""Every tensor is used or has a reason, and every parameter is filled, whoever is asked."""

import json

import pytest
import torch
import transformers

from mxfp4_linear import load_model
from mxfp4_linear.tools.check import check
from mxfp4_linear.tools.convert import convert
from tests.checkpoints import DOWN, distance, rewrite, tensors_of, tiny_checkpoint, tiny_model

ONES = torch.ones(64, dtype=torch.bfloat16)
EXPERT = "model.layers.1.mlp.experts"


def assert_all_refuse(folder, message):
    dest = folder.with_name("dest")
    for way in lambda: convert(folder, dest), lambda: load_model(folder):
        with pytest.raises(ValueError, match=message) as caught:
            way()
    assert not dest.exists()
    assert check(folder, "cpu").problems == [str(caught.value)]


@pytest.mark.parametrize(
    ("architecture", "changes", "settings", "message"),
    [
        ("llama", {"model.layers.1.input_layernorm.weight": None}, {}, "lacks .*1.input_layernorm"),
        ("llama", {"lm_head.weight": None}, {}, "lacks lm_head.weight"),
        ("qwen2", {"model.layers.0.self_attn.k_proj.bias": None}, {}, "lacks .*k_proj.bias"),
        ("qwen3_moe", {f"{EXPERT}.3.down_proj.weight": None}, {}, "lacks .*experts.3.down_proj"),
        ("llama", {f"{DOWN}.bias": ONES}, {}, f"holds {DOWN}.bias, for which"),
        ("llama", {"model.stray.weight": ONES}, {}, "holds model.stray.weight, for which"),
        ("llama", {}, {"num_hidden_layers": 1}, "holds model.layers.1.* and 8 more"),
        ("qwen3_moe", {f"{EXPERT}.4.up_proj.weight": ONES.repeat(32, 1)}, {}, "holds .*experts.4"),
        ("llama", {"norm.weight": ONES}, {}, "model.norm.weight twice"),
        ("llama", {f"{DOWN}.weight_scale": ONES}, {}, "weight_scale belongs to a quantized weight"),
        (
            "gpt_oss",
            {},
            {"quantization_config": {"quant_method": "mxfp4"}},
            "no tensor is quantized",
        ),
    ],
)
def test_what_does_not_add_up_is_refused(tmp_path, architecture, changes, settings, message):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    tensors = {key: t for key, t in (tensors_of(source) | changes).items() if t is not None}
    assert_all_refuse(rewrite(source, tensors, **settings), message)


def test_a_layer_past_the_limit_is_refused_before_any_work(tmp_path):
    rows = 2**20 + 32
    model = tiny_model(hidden_size=32, num_hidden_layers=1)
    model.config.intermediate_size = rows
    model.config.save_pretrained(source := tmp_path / "source")
    header, end = {}, 0
    for key, tensor in model.state_dict().items():
        shape = [rows if size == 128 else size for size in tensor.shape]
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (source / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)  # sparse: it takes no room
    assert_all_refuse(source, "mlp.down_proj: a weight of N=32, K=1048608 is out of range")


def test_what_old_releases_of_transformers_stored_is_dropped_with_its_reason(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    clean = load_model(source)
    key = "model.layers.0.self_attn.rotary_emb.inv_freq"
    report = convert(rewrite(source, tensors_of(source) | {key: ONES}), tmp_path / "dest")
    assert any(key in note and "computes it" in note for note in report.notes)
    assert key not in tensors_of(tmp_path / "dest")
    assert check(source, "cpu").ok and distance(load_model(source), clean) == 0


def test_the_heads_of_another_task_are_carried_along(tmp_path):
    """As in bert-base-uncased, which says that it is a masked language model."""
    config = transformers.BertConfig(
        vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.BertForPreTraining(config).save_pretrained(source := tmp_path / "source")
    rewrite(source, architectures=["BertForMaskedLM"])
    report = convert(source, tmp_path / "dest")
    assert len(report.layers) == 6 and check(source, "cpu").ok
    for key in "cls.seq_relationship.weight", "bert.pooler.dense.weight":
        assert torch.equal(tensors_of(tmp_path / "dest")[key], tensors_of(source)[key])
    assert type(load_model(tmp_path / "dest")).__name__ == "BertForMaskedLM"


def test_an_embedding_model_needs_no_head(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    tensors = {
        k.removeprefix("model."): t for k, t in tensors_of(source).items() if "head" not in k
    }
    (rewrite(source, tensors) / "modules.json").write_text('[{"path": ""}]')
    assert len(convert(source, tmp_path / "dest").layers) == 14
    assert type(load_model(tmp_path / "dest")).__name__ == "LlamaModel"
