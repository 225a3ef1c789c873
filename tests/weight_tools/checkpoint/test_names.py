import pytest

from weight_tools.checkpoint.names import IgnoreList, NameSet, is_linear, reason_to_keep

Q = "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    "pattern",
    [
        Q,
        f"{Q}.weight",
        "q_proj",
        "qkv_proj",
        "layers.1",
        "model",
        "*.self_attn.*",
        "?_proj",
        "re:.*[qk]_proj$",
    ],
)
def test_patterns_that_select_a_layer(pattern):
    patterns = IgnoreList([pattern])
    assert patterns.match(Q) == pattern
    assert patterns.complaints() == []


@pytest.mark.parametrize("pattern", ["proj", "layers.11", "k_proj", "re:q_proj", "*.mlp.*"])
def test_a_pattern_that_selects_nothing_is_reported(pattern):
    patterns = IgnoreList([pattern, "lm_head"])
    assert patterns.match(Q) is None
    assert patterns.complaints() == [f"the ignore pattern {pattern!r} matches no layer"]


def test_layer_1_is_not_layer_10():
    assert IgnoreList("model.layers.1").match("model.layers.10.mlp.up_proj") is None


def test_a_broken_expression_is_named():
    with pytest.raises(ValueError, match=r"'re:\(' is not a valid regular expression"):
        IgnoreList(["re:("])


def test_names_in_a_config_are_exact():
    listed = NameSet(["q_proj", "re:.*gate$", "*.visual.*"])
    assert "q_proj" in listed and "model.mlp.gate" in listed and "model.visual.fc" in listed
    assert Q not in listed and "model.mlp.gate_proj" not in listed


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("lm_head", "output head"),
        ("language_model.lm_head", "output head"),
        ("embed_out", "output head"),
        ("transformer.wte", "embedding"),
        ("model.embed_tokens", "embedding"),
        ("model.layers.0.mlp.gate", "router"),
        ("model.layers.0.mlp.router", "router"),
        ("model.layers.0.mlp.shared_expert_gate", "router"),
        ("model.visual.blocks.0.attn.qkv", "vision or audio tower"),
        ("multi_modal_projector.linear_1", "vision or audio tower"),
        ("model.vision_projection", "vision or audio tower"),
        ("qformer.encoder.layer.0.output.dense", "vision or audio tower"),
        ("model.layers.0.self_attn.indexer.wk", "sparse-attention indexer"),
        ("model.layers.61.eh_proj", "input of a speculative layer"),
        ("model.mtp_layers.0.input_proj", "input of a speculative layer"),
        ("model.layers.0.mlp_res_proj", "residual mixing weights"),
        ("model.layers.0.mixer.input_proj", None),
        ("model.layers.0.mlp.features_proj", None),
        ("model.layers.0.mlp.gate_proj", None),
        ("model.layers.0.mlp.shared_experts.up_proj", None),
        ("model.layers.0.block_sparse_moe.experts.3.w1", None),
        ("h.0.attn.c_attn", None),
    ],
)
def test_roles(name, role):
    assert reason_to_keep(name) == role
    assert role or is_linear(name)
