"""A text file as windows of a model's tokens."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.reader import Checkpoint

DEFAULT_WINDOW = 512
# Only so much of a file is read for each token wanted, several times what prose needs.
_CHARACTERS_PER_TOKEN = 16
_PIECE = 1 << 21  # characters at a time, since a tokenizer takes hundreds of bytes for each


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
    path, tokenizer = Path(file).expanduser(), load_tokenizer(checkpoint)
    tokens: list[int] = []
    for piece in _pieces(path, count * size * _CHARACTERS_PER_TOKEN):
        tokens += tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) >= count * size:
            break
    if len(tokens) < size:
        raise ValueError(
            f"{path} has {len(tokens)} tokens, which is shorter than one window of {size}: "
            "give a longer text or a smaller --window-size"
        )
    return torch.tensor(tokens[: min(count, len(tokens) // size) * size]).view(-1, size)


def _pieces(path: Path, characters: int) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            while piece := stream.read(min(characters, _PIECE)):
                if "\0" in piece:
                    raise ValueError(
                        f"{path} holds NUL bytes, as UTF-16 and binary files do: save it as UTF-8"
                    )
                characters -= len(piece)
                yield piece
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
