import json

import pytest
from transformers import AutoTokenizer

from mxfp4_linear.integrations.transformers import records
from mxfp4_linear.integrations.transformers.text import read_passages, read_windows
from tests.checkpoints import rewrite, tiny_checkpoint
from weight_tools.checkpoint.reader import Checkpoint

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}|\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


CHATS = [chat("Ça va?", "Oui", "Oui", "Bien\u2028sûr"), chat("1+1", "2")]
RECORDS = [{"messages": messages} for messages in CHATS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
SCORED = [
    ("<u>Ça va?|\n<a>Oui|\n<u>Oui|\n<a>Bien\u2028sûr|\n", "Oui|Bien\u2028sûr|"),
    ("<u>1+1|\n<a>2|\n", "2|"),
]


@pytest.fixture
def source(tmp_path):
    (tiny_checkpoint(tmp_path / "source") / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "source"


def scored(source, text, size=128):
    decode = AutoTokenizer.from_pretrained(source).decode
    passages = read_passages(text, Checkpoint.open(source), 9, size)
    return [(decode(p.tokens), decode(p.tokens[1:][p.scored])) for p in passages]


def test_chats_are_rendered_and_only_answers_are_scored(source):
    assert scored(source, RECORDS) == scored(source, CHATS) == scored(source, iter(CHATS)) == SCORED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(LINES) + " \r\n\r\n"),
        ("a.jsonl", "".join(f"\ufeff{line}\n" for line in LINES)),
        ("a.jsonl", "\n".join(LINES).replace("user", "User ")),
        ("a.txt", "\n" + "\n".join(LINES)),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(CHATS) + "\n"),
        ("a.jsonl", "\n".join(map(json.dumps, CHATS))),
        ("a.jsonl", "\n".join(json.dumps(r | {"text": None, "id": 1}) for r in RECORDS)),
    ],
)
@pytest.mark.parametrize("piece", [5, len(LINES[0]) + 1, 1000])
def test_files_as_people_save_them(tmp_path, monkeypatch, name, content, piece):
    monkeypatch.setattr(records, "_PIECE", piece)
    (tmp_path / name).write_bytes(content.encode())
    assert [record.messages for record in records.read_records(tmp_path / name, 999)] == CHATS


def test_parts_and_tool_calls_as_openais_api_logs_them(source):
    call = {"function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hot?"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    assert scored(source, [messages]) == [("<u>Hot?|\n<a>Rome|\n", "Rome|")]
    assert isinstance(call["function"]["arguments"], str)


def test_a_template_that_drops_earlier_reasoning(source):
    content = "m.content if loop.last else m.content.split('</think>')[-1]"
    (source / "chat_template.jinja").write_text(TEMPLATE.replace("m.content", content))
    messages = chat("a", "<think>x</think>a", "b", "<think>y</think>c")
    assert scored(source, [messages])[0][1] == "a<think>y</think>c|"


def test_chats_are_cut_at_the_window_and_skipped_if_no_answer_is_left(source, notices):
    assert scored(source, [chat("x" * 20, "y"), chat("a", "bcdef")], 12) == [
        ("<u>a|\n<a>bcd", "bcd")
    ]
    assert "skipped, first the list, item 1" in notices.text
    with pytest.raises(ValueError, match="nothing to score"):
        scored(source, [chat("only a question")])


def test_each_text_is_scored_apart(source):
    assert scored(source, ["abcdef", {"text": ""}, {"text": None}, {"text": "xyz"}], 4) == [
        ("abcd", "bcd"),
        ("ef", "f"),
        ("xyz", "yz"),
    ]


def test_calibration_packs_chats_and_sees_each_from_its_start(source):
    chats = [chat("a", "b"), chat("c", "d"), chat("e", "f")]
    windows = read_windows(chats, Checkpoint.open(source), 9, 16)
    assert AutoTokenizer.from_pretrained(source).batch_decode(windows) == [
        "<u>a|\n<a>b|\n<u>c",
        "<u>c|\n<a>d|\n<u>e",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "is not valid JSON"),
        (b'{"conversations": []}', "neither .* the keys .'conversations'"),
        (b"7", "neither"),
        (b'{"text": 7}', "text is 7"),
        (b'{"messages": [{"role": "gpt", "content": "x"}]}', "messages.0.role is 'gpt'"),
        (b'{"messages": [{"role": "user"}]}', "has a role and content"),
        (b'{"messages": [{"role": "user", "content": [{"image": "x"}]}]}', "not images"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        pytest.param(b"[" * 100_000, "cannot be read", id="deep"),
        pytest.param(b" " * (records.MAX_LINE + 1), "above the limit", id="long"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3\b.*{message}"):
        list(records.read_records(tmp_path / "a.jsonl", 999))


def test_the_template_and_the_chat_that_it_refuses_are_named(source):
    refusing = "{{ raise_exception('too long') if messages[2] }}" + TEMPLATE
    (source / "chat_template.jinja").write_text(refusing)
    with pytest.raises(ValueError, match=r"item 2: .*chat_template\.jinja.*too long"):
        scored(source, CHATS[::-1])
    (source / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match="no chat template"):
        scored(source, CHATS)


def test_a_tokenizer_with_more_tokens_than_the_model(source):
    with pytest.raises(ValueError, match=r"vocab_size=50: its tokenizer\.json"):
        scored(rewrite(source, vocab_size=50), ["text"])
