import importlib.metadata

import pytest
from huggingface_hub import ModelCard

from tests.checkpoints import config_of, contents, convert, tiny_checkpoint
from weight_tools.convert import Recipe

SOURCE = """---
license: apache-2.0
language: [fr]
base_model: someone/pretrained
tags: [onnx]
---
# Café {model}
"""


@pytest.fixture
def source(tmp_path):
    folder = tiny_checkpoint(tmp_path / "models--someone--tiny" / "snapshots" / ("c" * 40))
    (folder / "README.md").write_text(SOURCE, encoding="utf-8")
    return folder


def test_the_card_and_the_config_say_what_it_is_and_name_no_path(source, tmp_path):
    convert(source, tmp_path / "dest", Recipe(transform="hadamard"))
    card = ModelCard.load(tmp_path / "dest" / "README.md")
    assert card.data.to_dict() == {
        "base_model": "someone/tiny",
        "base_model_relation": "quantized",
        "language": ["fr"],
        "license": "apache-2.0",
        "tags": ["mxfp4", "mxfp4-linear"],
    }
    assert card.text.endswith("# Café {model}\n") and "--quantization mxfp4_linear" in card.text
    assert "as W4A16" in card.text and "| transformers without it | No" in card.text
    assert "rounds activations to 4 bits too" in card.text
    record = config_of(tmp_path / "dest")["quantization_config"]["mxfp4_linear"]
    assert record["source"] == {"name": "someone/tiny", "revision": "c" * 40}
    assert record["version"] == importlib.metadata.version("mxfp4-linear")
    assert (record["activations"], record["resolved_activations"]) == ("auto", ["bf16"])
    assert not any(str(tmp_path).encode() in file for file in contents(tmp_path / "dest").values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_as_windows_saves_it_gives_the_same(source, tmp_path, encoding):
    convert(source, tmp_path / "clean")
    (source / "README.md").write_text(SOURCE, encoding=encoding, newline="\r\n")
    convert(source, tmp_path / "dest")
    clean, other = ((tmp_path / name / "README.md").read_text() for name in ("clean", "dest"))
    assert other == clean


def test_unreadable_metadata_is_kept_as_text(source, tmp_path):
    (source / "README.md").write_bytes(broken := b"---\nlicense: [\n---\nCaf\xe9")
    convert(source, tmp_path / "dest")
    assert (tmp_path / "dest" / "README.md").read_bytes().endswith(broken)


def test_a_pattern_stays_text_and_a_second_conversion_has_one_head(source, tmp_path):
    convert(source, tmp_path / "first", Recipe(ignore=["x\n```\n<script>"]))
    convert(tmp_path / "first", tmp_path / "second", Recipe(format="quark"))
    for name in "first", "second":
        text = (tmp_path / name / "README.md").read_text()
        assert text.count("\n```") == 4 and text.count("# Café") == 1
    assert "base_model" not in text and "a local model" in text
