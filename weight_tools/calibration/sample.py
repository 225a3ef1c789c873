"""The tokens of a calibration: those that weights are fitted to, and others that judge the fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from weight_tools import provenance

_WINDOWS_FOR_EACH_JUDGE = 24
_CONTEXT = 12  # a token repeats the text if it ends a run of this many that was seen before
_FEWEST_FITTED, _FEWEST_JUDGES = 64, 16


class SampleSource(Protocol):
    def record(self) -> dict[str, Any]:
        """What identifies the tokens, without making them."""

    def read(self, work: Path) -> "Sample":
        """The tokens. Work that is worth resuming goes into the folder `work`."""


@dataclass(frozen=True)
class Sample:
    """Counting through all windows, the first `fitted` tokens are fitted to."""

    tokens: Tensor  # [windows, length]
    fitted: int
    judges: Tensor  # the places of later tokens that do not repeat earlier text
    damping: float = 0.0  # more for GPTQ, which then leans less on how this text's inputs correlate

    @classmethod
    def draw(cls, pool: Tensor, windows: int, vocabulary: int, name: str) -> "Sample":
        """Up to `windows` windows spread over `pool`, and a few more. `name` is for errors."""
        chosen = _spread(list(range(len(pool))), windows)
        spare = sorted(set(range(len(pool))) - set(chosen))
        held_out = _spread(spare, spare_windows(windows))
        tokens, length = pool[chosen + held_out], pool.shape[1]
        # A text with no window to spare gives up its end.
        fitted = len(chosen) * length - (0 if held_out else min(tokens.numel() // 4, length))
        flat = tokens.flatten()
        is_new = _is_new(flat.tolist())
        judges = fitted + is_new[fitted:].nonzero()[:, 0]
        if fitted < _FEWEST_FITTED or len(flat) - fitted < _FEWEST_JUDGES:
            raise ValueError(
                f"{len(flat)} tokens of {name} are too few to calibrate on: "
                "give a longer text, or more or larger windows"
            )
        # A fit to such text is good on all of it, held out or not, and bad on any other.
        if len(judges) < _FEWEST_JUDGES or is_new[:fitted].float().mean() < 0.1:
            raise ValueError(f"{name} repeats itself too much to calibrate on: give varied text")
        if (variety := _variety(flat)) < (least := _least_variety(vocabulary, len(flat))):
            raise ValueError(
                f"{name} is too uniform to calibrate on, with the variety of {variety:.0f} "
                f"different tokens where {least:.0f} are needed: give varied text"
            )
        return cls(tokens, fitted, judges)

    def read(self, work: Path) -> "Sample":
        return self

    def record(self) -> dict[str, Any]:
        length = self.tokens.shape[1]
        digest = provenance.digest(self.tokens.tolist())
        return {
            "windows": -(-self.fitted // length),
            "window_size": length,
            "tokens_sha256": digest,
        }


def spare_windows(windows: int) -> int:
    """How many windows are held out besides the `windows` that are fitted to."""
    return -(-windows // _WINDOWS_FOR_EACH_JUDGE)


def _spread(items: list[int], count: int) -> list[int]:
    places = torch.linspace(0, len(items) - 1, min(count, len(items))).round().long()
    return [items[place] for place in places]


def _is_new(tokens: list[int]) -> Tensor:
    first: dict[tuple[int, ...], int] = {}
    runs = (tuple(tokens[max(0, end - _CONTEXT) : end]) for end in range(1, len(tokens) + 1))
    return torch.tensor([first.setdefault(run, i) == i for i, run in enumerate(runs)])


def _variety(tokens: Tensor) -> float:
    """How many tokens, all equally common, would have the same entropy."""
    shares = tokens.unique(return_counts=True)[1] / len(tokens)
    return torch.special.entr(shares).sum().exp().item()


def _least_variety(vocabulary: int, tokens: int) -> float:
    """More than digits have, and well under what prose or code has with such a vocabulary."""
    return max(12, min(vocabulary ** (1 / 3), tokens / 8))
