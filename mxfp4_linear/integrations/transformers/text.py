"""Prose, documents and chats as windows of a model's tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.integrations.transformers.chat import assistant_tokens, chat_tokens
from mxfp4_linear.integrations.transformers.records import Chat, Prose, Text, describe, read_records
from mxfp4_linear.integrations.transformers.tokenizer import encode, load_tokenizer
from mxfp4_linear.notices import logger
from weight_tools.checkpoint.reader import Checkpoint

DEFAULT_WINDOW = 512
# Only so much of a text is read for each token wanted, several times what prose needs.
_CHARACTERS_PER_TOKEN = 16
_WINDOWS_OF_A_RECORD = 8  # at most, so that one long record cannot crowd out the others


@dataclass(frozen=True)
class Passage:
    tokens: Tensor
    scored: Tensor  # for each token after the first, whether its prediction counts


def context_length(checkpoint: Checkpoint) -> int | None:
    length = checkpoint.setting("max_position_embeddings") or checkpoint.setting("n_positions")
    return length if isinstance(length, int) and length > 0 else None


def window_length(checkpoint: Checkpoint, count: int, size: int | None) -> int:
    """`size`, or the default, after checking that the model can read `count` such windows."""
    context = context_length(checkpoint)
    size = min(DEFAULT_WINDOW, context or DEFAULT_WINDOW) if size is None else size
    if count < 1 or size < 2:
        raise ValueError("at least one window of at least two tokens is needed")
    if context and size > context:
        raise ValueError(
            f"a window of {size} tokens is longer than the model's context of {context}"
        )
    return size


def read_windows(text: Text, checkpoint: Checkpoint, count: int, size: int) -> Tensor:
    """The first `count` whole windows, or all there are: [windows, size].

    Records are packed. One that does not fit into the rest of a window fills it up, and then
    starts the next, so that a chat is seen from its beginning.
    """
    tokenizer, tokens = load_tokenizer(checkpoint), list[int]()
    characters = _WINDOWS_OF_A_RECORD * size * _CHARACTERS_PER_TOKEN
    for record in read_records(text, count * size * _CHARACTERS_PER_TOKEN):
        if isinstance(record, Prose):
            tokens += encode(tokenizer, record.text)
        else:
            if isinstance(record, Chat):
                own = chat_tokens(tokenizer, record, characters)
            else:
                own = _document(tokenizer, record.text[:characters])
            if len(own) > (room := -len(tokens) % size):
                tokens += own[:room]
            tokens += own[: _WINDOWS_OF_A_RECORD * size]
        if len(tokens) >= count * size:
            break
    if len(tokens) < size:
        raise _too_short(text, len(tokens), size)
    return _tensor(tokens[: min(count, len(tokens) // size) * size], checkpoint).view(-1, size)


def read_passages(text: Text, checkpoint: Checkpoint, count: int, size: int) -> list[Passage]:
    """The first `count` windows to score: of prose whole ones, of records each one's own."""
    passages = []
    for tokens, scored in _passages(text, load_tokenizer(checkpoint), count, size):
        passages.append(Passage(_tensor(tokens, checkpoint), torch.tensor(scored[1:])))
        if len(passages) == count:
            break
    if not passages:
        raise ValueError(
            f"{describe(text)} has nothing to score: no text, and no answer of the assistant in "
            f"a chat's first {size} tokens. Add some, or raise --window-size"
        )
    return passages


def _passages(
    text: Text, tokenizer: Any, count: int, size: int
) -> Iterator[tuple[list[int], list[bool]]]:
    prose: list[int] = []
    is_prose, windows, skipped = False, 0, 0
    for record in read_records(text, count * size * _CHARACTERS_PER_TOKEN):
        if isinstance(record, Chat):
            arguments = tokenizer, record, size * _CHARACTERS_PER_TOKEN
            scored = assistant_tokens(*arguments)[:size]
            if any(scored[1:]):
                yield chat_tokens(*arguments)[:size], scored
            elif (skipped := skipped + 1) == 1:
                message = "chats with no answer in their first %d tokens are skipped, first %s"
                logger.warning(message, size, record.place)
        elif isinstance(record, Prose):
            is_prose = True
            prose += encode(tokenizer, record.text)
            while len(prose) >= (windows + 1) * size:
                yield prose[windows * size : (windows + 1) * size], [True] * size
                windows += 1
        else:
            most = _WINDOWS_OF_A_RECORD * size
            tokens = encode(tokenizer, record.text[: most * _CHARACTERS_PER_TOKEN])[:most]
            for start in range(0, len(tokens) - 1, size):
                window = tokens[start : start + size]
                yield window, [True] * len(window)
    if is_prose and not windows:
        raise _too_short(text, len(prose), size)


def _document(tokenizer: Any, text: str) -> list[int]:
    tokens, end = encode(tokenizer, text), tokenizer.eos_token_id
    return [*tokens, end] if tokens and end is not None else tokens


def _tensor(tokens: list[int], checkpoint: Checkpoint) -> Tensor:
    vocabulary = checkpoint.setting("vocab_size")
    if isinstance(vocabulary, int) and max(tokens) >= vocabulary:
        raise ValueError(
            f"the tokenizer in {checkpoint.files.folder} gives the token {max(tokens)}, but "
            f"config.json has vocab_size={vocabulary}: its tokenizer.json or "
            "tokenizer_config.json belongs to another model"
        )
    return torch.tensor(tokens)


def _too_short(text: Text, tokens: int, size: int) -> ValueError:
    return ValueError(
        f"{describe(text)} has {tokens} tokens, which is shorter than one window of {size}: "
        "give a longer text or a smaller --window-size"
    )
