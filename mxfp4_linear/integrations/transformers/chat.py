"""A chat as tokens, and which of them the assistant wrote."""

from collections.abc import Iterator, Sequence
from typing import Any

from mxfp4_linear.integrations.transformers.records import Chat
from mxfp4_linear.integrations.transformers.tokenizer import encode, render_chat


def chat_tokens(tokenizer: Any, chat: Chat, characters: int) -> list[int]:
    """The tokens of the chat's first `characters`, as the template renders it."""
    return encode(tokenizer, _render(tokenizer, chat, chat.messages)[:characters])


def assistant_tokens(tokenizer: Any, chat: Chat, characters: int) -> list[bool]:
    """For each of `chat_tokens`, whether it is part of an answer or of the mark that ends one.

    Few templates tag these for transformers, so they are found by rendering the chat up to each.
    """
    whole = _render(tokenizer, chat, chat.messages)
    tokens = encode(tokenizer, whole[:characters])
    written = [False] * len(tokens)
    for span in _answers(tokenizer, chat, whole):
        if span[0] >= characters:
            break
        before, through = (encode(tokenizer, whole[: min(end, characters)]) for end in span)
        start, stop = _shared(before, tokens), min(len(through), len(tokens))
        written[start:stop] = [True] * (stop - start)
    return written


def _answers(tokenizer: Any, chat: Chat, whole: str) -> Iterator[tuple[int, int]]:
    """Where each of the assistant's messages starts and stops in the rendered chat."""
    stop = 0
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        earlier = chat.messages[:index]
        prompt = _render(tokenizer, chat, earlier, add_generation_prompt=True) if earlier else ""
        through = _render(tokenizer, chat, [*earlier, message]).rstrip()
        if prompt and through.startswith(prompt) and whole.startswith(through):
            start, stop = len(prompt), len(through)
        elif content := message["content"].rpartition("</think>")[2].strip():
            # The template treats the last turn apart, as those do that drop earlier reasoning.
            start = whole.find(content, max(stop, _shared(prompt, whole)))
            if start < 0:
                raise ValueError(f"{chat.place}: the chat template drops message {index + 1}")
            stop = start + len(content)
            if tokenizer.eos_token and whole.startswith(tokenizer.eos_token, stop):
                stop += len(tokenizer.eos_token)
        else:
            continue
        yield start, stop


def _render(tokenizer: Any, chat: Chat, messages: list[dict[str, Any]], **options: Any) -> str:
    try:
        return render_chat(tokenizer, messages, tools=chat.tools, **options)
    except ValueError as error:
        raise ValueError(f"{chat.place}: {error}") from error


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
