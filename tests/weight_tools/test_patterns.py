import pytest

from weight_tools import patterns
from weight_tools.patterns import IgnoreList, NameSet

Q = "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    "pattern",
    [
        Q,
        f"{Q}.weight",
        "q_proj",
        "layers.1",
        "model",
        "*.self_attn.*",
        "?_proj",
        "re:.*[qk]_proj$",
    ],
)
def test_patterns_that_select_a_layer(pattern):
    ignore = IgnoreList([pattern])
    assert ignore.match(Q) == pattern
    assert ignore.complaints() == []


@pytest.mark.parametrize("pattern", ["proj", "layers.11", "k_proj", "re:q_proj", "*.mlp.*"])
def test_a_pattern_that_selects_nothing_is_reported(pattern):
    ignore = IgnoreList([pattern, "lm_head"])
    assert ignore.match(Q) is None
    assert ignore.complaints() == [f"the ignore pattern {pattern!r} matches no layer"]


def test_layer_1_is_not_layer_10():
    assert IgnoreList("model.layers.1").match("model.layers.10.mlp.up_proj") is None


def test_a_broken_expression_is_named():
    with pytest.raises(ValueError, match=r"'re:\(' is not a valid regular expression"):
        IgnoreList(["re:("])


def test_names_in_a_config_are_exact():
    listed = NameSet(["q_proj", "re:.*gate$", "*.visual.*"])
    assert all(listed.has([name]) for name in ("q_proj", "model.mlp.gate", "model.visual.fc"))
    assert not listed.has([Q, "model.mlp.gate_proj"])


@pytest.mark.parametrize("pattern", [r"re:(.*.*)*(.*)\1\2x$", r"re:((a{999}){999}){999}"])
def test_a_pattern_that_would_take_for_ever_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.05)
    with pytest.raises(ValueError, match=r"takes too long|repeats too often"):
        NameSet([pattern]).has([Q * 3 + "x!"])
