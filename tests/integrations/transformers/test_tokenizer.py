import json

import pytest

from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer, render_chat
from tests.checkpoints import tiny_checkpoint
from weight_tools.checkpoint.reader import Checkpoint

CHAT, TEMPLATE = [{"role": "user", "content": "Hi"}], "<{{ messages[0].content }}>"


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path)


def rendered(source, **options):
    return render_chat(load_tokenizer(Checkpoint.open(source)), CHAT, **options)


def test_a_byte_order_mark_is_dropped_from_every_template(source):
    path = source / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"chat_template": "\ufeff" + TEMPLATE})
    )
    assert rendered(source) == "<Hi>"
    (source / "chat_template.jinja").write_text("1" + TEMPLATE, encoding="utf-8-sig")
    assert rendered(source) == "1<Hi>"
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/two.jinja").write_text("2", encoding="utf-8-sig")
    assert (rendered(source), rendered(source, chat_template="two")) == ("1<Hi>", "2")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", "{}".encode("utf-8-sig")),
        ("merges.txt", "a b".encode("utf-8-sig")),
        ("chat_template.jinja", TEMPLATE.encode("utf-16")),
        ("chat_template.jinja", b"{% if %}"),
        ("tokenizer.json", b"{}"),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b'{"eos_token": 5}'),
        ("special_tokens_map.json", b'{"eos_token": [1]}'),
    ],
)
def test_the_file_at_fault_is_named_and_no_other(source, file, content):
    (source / file).write_bytes(content)
    with pytest.raises(ValueError, match=file) as refusal:
        rendered(source)
    assert str(refusal.value).count(str(source)) == 1 and "no chat" not in str(refusal.value)


def test_a_missing_vocabulary_is_named(source):
    (source / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        rendered(source)
