"""A checkpoint's tokenizer and chat template, with errors that name the file at fault."""

import codecs
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mxfp4_linear.integrations.transformers.architecture import blaming, read_config
from weight_tools.checkpoint.files import MAX_JSON_BYTES, read_json, require_at_most
from weight_tools.checkpoint.reader import Checkpoint

_IN_NAMES = ("token", "vocab", ".model", "tekken", "merges")
_TEXT_SUFFIXES = (".json", ".txt", ".tiktoken", ".jinja")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder, companions = checkpoint.files.folder, checkpoint.files.companions()
    files = [
        path
        for path in companions
        if path.suffix not in (".py", ".md", ".jinja") and any(w in path.name for w in _IN_NAMES)
    ]
    if not files:
        raise FileNotFoundError(
            f"{folder} has no tokenizer: copy the model's tokenizer.json and "
            "tokenizer_config.json there"
        )
    for path in *files, *(path for path in companions if path.suffix == ".jinja"):
        require_at_most(path, MAX_JSON_BYTES)
        if path.suffix in _TEXT_SUFFIXES:
            _require_utf8(path)
    config = read_config(checkpoint)
    try:
        tokenizer = _load(folder, config)
    except ValueError as error:
        culprits = " or ".join(map(str, _suspects(files, config)))
        raise ValueError(f"cannot load the tokenizer from {culprits}: {error}") from error
    tokenizer.chat_template = _without_mark(tokenizer.chat_template)
    return tokenizer


def encode(tokenizer: Any, text: str) -> list[int]:
    """With no special tokens but those that the text spells out."""
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def render_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
    """`messages` as the model reads them. `options` are those of `apply_chat_template`."""
    folder = Path(tokenizer.name_or_path)
    if not tokenizer.chat_template:
        raise ValueError(
            f"the model has no chat template, in {folder / 'chat_template.jinja'} or in "
            "tokenizer_config.json: give plain text, or add the template"
        )
    files = folder / "chat_template.jinja", folder / "additional_chat_templates"
    source = next((path for path in files if path.exists()), folder / "tokenizer_config.json")
    with blaming(f"{source}: the chat template fails"):
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def _require_utf8(path: Path) -> None:
    content = path.read_bytes()
    # transformers would fail on the mark, or take it for a part of the first token.
    if content.startswith(codecs.BOM_UTF8) and path.suffix != ".jinja":
        raise ValueError(f"{path} starts with a byte order mark: save it as UTF-8 without one")
    try:
        content.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _without_mark(template: Any) -> Any:
    if isinstance(template, dict):
        return {name: _without_mark(each) for name, each in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def _load(folder: Path, config: Any) -> Any:
    with blaming("transformers refuses it"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _suspects(files: list[Path], config: Any) -> list[Path]:
    """Which of the files keep the tokenizer from loading, as transformers' errors name none."""
    for path in files:
        if path.suffix == ".json":
            read_json(path)
        if path.name == "tokenizer.json":
            with blaming(f"cannot load the tokenizer from {path}"):
                Tokenizer.from_file(str(path))
    settings = [path for path in files if path.name in _SETTINGS]
    vocabulary = [path for path in files if path not in settings]
    if not vocabulary:
        raise FileNotFoundError(f"{files[0].with_name('tokenizer.json')} is missing: restore it")
    for suspect in settings:
        if _loads([path for path in files if path != suspect], config):
            return [suspect]
    return settings if settings and _loads(vocabulary, config) else vocabulary


def _loads(files: list[Path], config: Any) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            Path(folder, path.name).symlink_to(path.resolve())
        try:
            _load(Path(folder), config)
        except ValueError:
            return False
    return True
