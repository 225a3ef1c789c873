"""Whatever is wrong with a user's file, it is read or refused with one clear line."""

import json
import shutil
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear.integrations.serving.options import read_options
from mxfp4_linear.integrations.transformers import text
from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer
from mxfp4_linear.tools.check import check
from mxfp4_linear.tools.convert import convert
from tests import checkpoints
from tests.fuzzing import damaged, garbled, seeded
from tests.integrations.transformers.test_text import TEMPLATE
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.scheme import Contents
from weight_tools.convert.card import model_card

CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Is it cold?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "-3 °C"},
    {"role": "assistant", "content": "Yes"},
]
RECORDS = [{"messages": MESSAGES, "tools": [CALL]}, {"text": "A document of some length."}]
CARD = b"---\nlicense: mit\nlanguage: [en, fr]\ndatasets:\n- a/b\ntags: {a: 1}\n---\n# Tiny\n"


@contextmanager
def read_or_refused():
    """The command line shows these two kinds as an error, and any other as a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        # A library's subclass, such as JSONDecodeError, would name no file.
        is_ours = type(error).__module__.startswith(("mxfp4_linear", "weight_tools"))
        assert is_ours or type(error) in (ValueError, OSError, FileNotFoundError), repr(error)
        assert "\n" not in str(error) and str(error).count(" ") > 4, repr(error)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A small checkpoint with every kind of file that we read."""
    folder = tmp_path_factory.mktemp("sound")
    source = checkpoints.tiny_checkpoint(folder / "source", "mixtral", num_hidden_layers=1)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    recipe = checkpoints.conversion.Recipe(transform="hadamard")
    checkpoints.convert(source, folder / "dest", recipe, max_shard_bytes=60_000)
    return folder / "dest"


def as_lines(records):
    records = records if isinstance(records, list) else [records]
    return "\n".join(map(json.dumps, records)).encode()


def test_chats(sound, tmp_path, monkeypatch):
    checkpoint, path = Checkpoint.open(sound), tmp_path / "chats.jsonl"
    tokenizer = load_tokenizer(checkpoint)
    monkeypatch.setattr(text, "load_tokenizer", lambda _: tokenizer)  # which takes most of the time
    path.write_bytes(as_lines(RECORDS))
    assert len(text.read_passages(path, checkpoint, 4, 64)) == 2

    @seeded(400)
    @given(
        damaged(RECORDS).map(as_lines)
        | garbled(as_lines(RECORDS))
        | garbled(json.dumps(RECORDS, indent=1).encode())
    )
    def read(content):
        path.write_bytes(content)
        with read_or_refused():
            assert text.read_windows(path, checkpoint, 4, 32).shape[1] == 32
        with read_or_refused():
            for passage in text.read_passages(path, checkpoint, 4, 64):
                assert len(passage.scored) == len(passage.tokens) - 1 and passage.scored.any()

    read()


def header_and_data(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def damage_to(name, content):
    if name.endswith(".json"):
        values = damaged(json.loads(content)).map(lambda value: json.dumps(value).encode())
        return st.one_of(values, values, garbled(content))
    header, data = header_and_data(content)
    headers = damaged(header).map(lambda value: json.dumps(value).encode())
    return headers.map(lambda own: len(own).to_bytes(8, "little") + own + data) | garbled(content)


@pytest.mark.parametrize(
    ("pattern", "examples"),
    [("config.json", 150), ("*.index.json", 40), ("modules.json", 30), ("*01-*.safetensors", 40)],
)
def test_a_checkpoints_files(sound, tmp_path, pattern, examples):
    folder = shutil.copytree(sound, tmp_path / "source")
    (path,) = folder.glob(pattern)
    assert check(folder, "mi355x").ok

    @seeded(examples)
    @given(damage_to(path.name, path.read_bytes()))
    def read(content):
        path.write_bytes(content)
        with read_or_refused():
            check(folder, "mi355x")
        with read_or_refused():
            convert(folder, tmp_path / "dest", dry_run=True)

    read()


def test_a_model_card(tmp_path):
    @seeded(300)
    @given(garbled(CARD))
    def read(content):
        (tmp_path / "README.md").write_bytes(content + b"\nIts own words.")
        with read_or_refused():
            card = model_card(tmp_path, {"source": {"name": "a/b"}}, Contents({}, []), ("", ""))
            assert b"base_model: a/b" in card

    read()


@seeded(200)
@given(damaged({"mxfp4_linear": {"activations": "w4a8", "ignore": ["o_proj"], "fuse": False}}))
def test_a_servers_options(argument):
    with read_or_refused():
        assert read_options(argument).activations in ("auto", "mxfp8")
