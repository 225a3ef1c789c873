"""A text file as windows of a model's tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.reader import Checkpoint

DEFAULT_WINDOW = 512
# Only so much of a file is read for each token wanted, several times what prose needs.
_CHARACTERS_PER_TOKEN = 16


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.files.folder
    names = [path.name for path in checkpoint.files.companions()]
    if not any(word in name for name in names for word in ("token", "vocab", ".model", "tekken")):
        raise FileNotFoundError(
            f"{folder} has no tokenizer: copy the model's tokenizer files there"
        )
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from error


def context_length(checkpoint: Checkpoint) -> int | None:
    length = checkpoint.setting("max_position_embeddings") or checkpoint.setting("n_positions")
    return length if isinstance(length, int) and length > 0 else None


def read_windows(file: Location, checkpoint: Checkpoint, count: int, size: int | None) -> Tensor:
    """The first `count` whole windows, or all there are: [windows, size], no special tokens."""
    context = context_length(checkpoint)
    size = min(DEFAULT_WINDOW, context or DEFAULT_WINDOW) if size is None else size
    if count < 1 or size < 2:
        raise ValueError("at least one window of at least two tokens is needed")
    if context and size > context:
        raise ValueError(
            f"a window of {size} tokens is longer than the model's context of {context}"
        )
    path = Path(file).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(min(count * size * _CHARACTERS_PER_TOKEN, 1 << 30))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 and binary files do: save it as UTF-8")
    tokens = load_tokenizer(checkpoint)(text, add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < size:
        raise ValueError(
            f"{path} has {len(tokens)} tokens, which is shorter than one window of {size}: "
            "give a longer text or a smaller --window-size"
        )
    return torch.tensor(tokens[: min(count, len(tokens) // size) * size]).view(-1, size)
