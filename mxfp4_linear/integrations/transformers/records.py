"""Reads what a user gives as text: prose, or records that each hold a chat or a text."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from weight_tools.checkpoint.files import Location

# A file, or a list of strings, of records as JSONL has them, or of lists of messages.
Text = Location | Iterable[Any]

MAX_LINE, MAX_JSON = 1 << 22, 1 << 26  # characters
_PIECE = 1 << 21  # characters at a time, since a tokenizer takes hundreds of bytes for each
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_STARTS_AS_MESSAGES = re.compile(r'\s*\[ *\{ *"(role|content)"')
_UNDECODED = re.compile("[\ud800-\udfff]")


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[dict[str, Any]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Tables that are exported as JSON give every message every key."""
        if not isinstance(fields, Mapping):
            return fields
        if fields.get("content") is None and not fields.get("tool_calls"):
            raise ValueError("a message has a role and content")
        return {key: value for key, value in fields.items() if value is not None}

    @field_validator("role", mode="before")
    @classmethod
    def _in_lower_case(cls, role: Any) -> Any:
        return role.strip().lower() if isinstance(role, str) else role

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only text can be read, not images or sound")
        return "\n".join(map(str, texts))

    @field_validator("tool_calls")
    @classmethod
    def _parsed(cls, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """OpenAI's logs hold arguments as a string, and templates expect the object."""
        for call in calls:
            function = call.get("function")
            if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
                call["function"] = function | {"arguments": json.loads(text or "{}")}
        return calls


class _Fields(BaseModel):
    messages: list[Message] | None = None
    text: str | None = None
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Chat:
    place: str  # for errors
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Prose:
    """A piece of a plain text file, which the next piece continues."""

    text: str


def describe(text: Text) -> str:
    return os.fspath(text) if isinstance(text, str | os.PathLike) else "the list"


def read_records(text: Text, characters: int) -> Iterator[Chat | Document | Prose]:
    """Reads only as far as it is asked to, and no more than `characters` of prose."""
    if isinstance(text, Mapping | bytes) or not isinstance(text, os.PathLike | Iterable):
        raise ValueError(f"text is a file's name or a list, not a {type(text).__name__}")
    if not isinstance(text, str | os.PathLike):
        yield from _items(text, "the list")
        return
    path = Path(text).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist: name a text or JSONL file. Data sets are not downloaded"
        )
    # Bytes that are not UTF-8 are kept, to be refused with their line's number.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        head = _checked(stream.read(min(characters, _PIECE)), path, whole=False)
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _STARTS_AS_JSON.match(head):
            yield from _json_records(head, stream, path)
            return
        while head:
            yield Prose(_checked(head, path))
            characters -= len(head)
            head = stream.read(min(characters, _PIECE))


def _json_records(head: str, stream: TextIO, path: Path) -> Iterator[Chat | Document]:
    head += stream.readline(MAX_LINE + 1)
    # One array of records, as against lines that each hold an array of messages.
    if head.lstrip().startswith("[") and not _STARTS_AS_MESSAGES.match(head):
        content = head + stream.read(MAX_JSON + 1)
        if len(content) > MAX_JSON:
            raise ValueError(f"{path} is above the limit of {MAX_JSON} characters: use JSONL")
        yield from _items(_parse(_checked(content, path), path, 1), str(path))
        return
    rest = iter(lambda: stream.readline(MAX_LINE + 1), "")
    for number, line in enumerate(itertools.chain(head.removesuffix("\n").split("\n"), rest), 1):
        place = f"{path}, line {number}"
        if len(line) > MAX_LINE:
            raise ValueError(f"{place} is above the limit of {MAX_LINE} characters: split it")
        # Files that were joined keep their byte order marks.
        if line := _checked(line, place).removeprefix("\ufeff").rstrip():
            yield _record(_parse(line, path, number), place)


def _parse(content: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON ({error.msg}, column "
            f"{error.colno}): each line holds one whole record"
        ) from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path}, line {first_line} cannot be read: {error}") from None


def _items(items: Iterable[Any], name: str) -> Iterator[Chat | Document]:
    for number, item in enumerate(items, 1):
        yield _record(item, f"{name}, item {number}")


def _record(value: Any, place: str) -> Chat | Document:
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list | tuple):
        value = {"messages": value}
    if not isinstance(value, Mapping) or not value.keys() & {"messages", "text"}:
        found = f"the keys {list(value)[:8]}" if isinstance(value, Mapping) else repr(value)[:40]
        raise ValueError(f'{place} has neither "messages" nor "text", but {found}')
    try:
        fields = _Fields.model_validate(dict(value))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"{place}: {where} is {first['input']!r:.60}. {first['msg']}") from None
    if _UNDECODED.search(json.dumps(fields.model_dump(), ensure_ascii=False, default=str)):
        raise ValueError(f"{place} holds half of a surrogate pair, as text that was cut short does")
    if not fields.messages:
        return Document(fields.text or "")
    return Chat(place, [m.model_dump(exclude_none=True) for m in fields.messages], fields.tools)


def _checked(text: str, place: object, whole: bool = True) -> str:
    if "\0" in text:
        raise ValueError(
            f"{place} holds NUL bytes, as UTF-16 and binary files do: save it as UTF-8"
        )
    if whole and _UNDECODED.search(text):
        raise ValueError(f"{place} is not UTF-8 text: save it as UTF-8")
    return text
