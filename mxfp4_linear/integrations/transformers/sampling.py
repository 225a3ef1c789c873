"""Calibration text that the model writes itself: half of it chats, if it has a chat template."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import GenerationConfig, NoRepeatNGramLogitsProcessor

from mxfp4_linear.integrations.transformers.tokenizer import encode, render_chat
from weight_tools.calibration.sample import Sample, spare_windows
from weight_tools.durable import write_whole
from weight_tools.progress import Progress

VERSION = 2  # raise it with any change to the text, so that older work is not resumed
# Passages are written so many at a time and so long at most, which bounds the KV cache.
_BATCH, _PASSAGE = 32, 256
_AS_WRITTEN = 4  # one passage in so many is read from its start, and the others from anywhere
_LONGEST_QUESTION = 48
_NO_REPEAT = 8  # no run of this many tokens is sampled twice in a passage
_DAMPING = 0.1  # since the model's own text is unlike its traffic
_MARK = "MXFP4MARK"


@dataclass(frozen=True)
class SelfWritten:
    """A `SampleSource` whose text comes from the model that `load` returns."""

    load: Callable[[], Any]
    tokenizer: Any
    windows: int
    length: int
    notify: Callable[[str], None]
    progress: Progress

    def record(self) -> dict[str, Any]:
        return {"windows": self.windows, "window_size": self.length, "self_written": VERSION}

    def read(self, work: Path) -> Sample:
        """Each batch is kept under `work`, and an interrupted run goes on from there.

        A passage stays a window of its own: it was written with nothing before it, and each first
        token is one more example of an attention sink.
        """
        parts = -(-self.length // _PASSAGE)
        size, fitted = -(-self.length // parts), self.windows * parts
        passages = fitted + spare_windows(fitted)
        batches = torch.arange(passages).tensor_split(-(-passages // _BATCH))
        paths = [work / f"sampled-{index}" for index in range(len(batches))]
        done = sum(path.exists() for path in paths)
        if done:
            self.notify(f"resuming: {done} of {len(paths)} batches of text are already written")
        model = self.load() if done < len(paths) else None
        for index, (seeds, path) in enumerate(zip(batches, paths, strict=True)):
            if not path.exists():

                def report(step: int, before: int = index * size) -> None:
                    self.progress("Sampling text", before + step, len(paths) * size)

                tokens = _write(model, self.tokenizer, seeds.tolist(), size, report)
                write_whole(path, save({"tokens": tokens}), path.with_suffix(".part"))
        tokens = torch.cat([load_file(path)["tokens"] for path in paths])
        # Texts begin with common tokens, which neither a template nor a random id is.
        for index, passage in enumerate(tokens):
            if index % _AS_WRITTEN:
                passage.copy_(passage.roll(int(random.Random(index).random() * size)))
        sample = Sample.draw(tokens, fitted, len(self.tokenizer), "the text that the model wrote")
        return replace(sample, damping=_DAMPING)


@dataclass(frozen=True)
class _Turns:
    """What the chat template puts before the first question, before an answer, and after one."""

    opening: list[int]
    to_answer: list[int]
    to_question: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "_Turns":
        chat = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        # A template may put today's date in, and the text must be the same on every day.
        text = render_chat(tokenizer, chat, strftime_now=lambda format: "1 January 2025")
        if len(pieces := text.split(_MARK)) != len(chat) + 1:
            raise ValueError(
                f"the chat template in {tokenizer.name_or_path} does not render each message "
                "once: give --calibration a file"
            )
        return cls(*(encode(tokenizer, piece) for piece in pieces[:-1]))


class _Author:
    """Decides one passage's tokens. In a chat, the model writes the questions too."""

    def __init__(self, seed: int, tokenizer: Any, turns: _Turns | None, stops: set[int]) -> None:
        self.draw = random.Random(seed).random
        self._tokenizer, self._turns, self._stops = tokenizer, turns, stops
        self._due = deque(turns.opening if turns and turns.opening else self._new_topic())
        self._is_asking, self._written = True, 0

    def next(self, sampled: int) -> int:
        """The next token: the one that was `sampled`, unless a turn or a text begins here."""
        is_asking = self._turns is not None and self._is_asking
        is_over = sampled in self._stops or (is_asking and self._written >= _LONGEST_QUESTION)
        if is_over and not self._due:
            if self._turns:
                self._due += self._turns.to_answer if is_asking else self._turns.to_question
            else:
                self._due += [sampled, *self._new_topic()]
            self._is_asking, self._written = not is_asking, 0
        if self._due:
            return self._due.popleft()
        self._written += 1
        return sampled

    def first(self) -> int:
        return self._due.popleft()

    def _new_topic(self) -> list[int]:
        bos = self._tokenizer.bos_token_id
        start = [bos] if self._tokenizer("").input_ids[:1] == [bos] else []
        return [*start, int(self.draw() * self._tokenizer.vocab_size)]


def _write(
    model: Any, tokenizer: Any, seeds: list[int], size: int, report: Callable[[int], None]
) -> Tensor:
    """A passage of `size` tokens for each seed, at a temperature of 1."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} cannot write text: give --calibration a file")
    ends = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    turns = _Turns.of(tokenizer) if tokenizer.chat_template else None
    # Thue and Morse's sequence: half are chats, also of the evenly spaced ones that are held out.
    authors = [_Author(s, tokenizer, turns if s.bit_count() % 2 else None, stops) for s in seeds]
    no_repeats = NoRepeatNGramLogitsProcessor(_NO_REPEAT)

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise ValueError("the model's output is NaN, so it cannot write text")
        sums = no_repeats(tokens, logits)[:, : len(tokenizer)].softmax(-1).cumsum(-1)
        draws = sums.new_tensor([[author.draw()] for author in authors]) * sums[:, -1:]
        sampled = torch.searchsorted(sums, draws)[:, 0].tolist()
        chosen = [[author.next(token)] for author, token in zip(authors, sampled, strict=True)]
        report(tokens.shape[1] + 1)
        return torch.zeros_like(logits).scatter_(1, tokens.new_tensor(chosen), 1)

    first = torch.tensor([[author.first()] for author in authors], device=model.device)
    # The model's own settings would stop it early and narrow what it writes.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        return model.generate(
            input_ids=first,
            attention_mask=torch.ones_like(first),
            max_new_tokens=size - 1,
            do_sample=False,
            logits_processor=[choose],
        ).cpu()
    finally:
        model.generation_config = own
