"""Printing. Results go to stdout and everything else to stderr; all of it is text, never markup."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from mxfp4_linear.notices import logger

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str = "", end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_json(data: Any) -> None:
    print(json.dumps(data))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that the output can be searched."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        show("  ".join(map(str.ljust, line, widths)).rstrip())


def show_unquantized(reasons: Mapping[str, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    rows = [
        (pattern, len(same), reason)
        for reason, names in by_reason.items()
        for pattern, same in by_pattern(names).items()
    ]
    show()
    show_table(("unquantized", "layers", "reason"), rows)
    show()


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def size(count: int) -> str:
    scale, unit = next(
        step
        for step in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
        if count >= step[0] or step[0] == 1e3
    )
    return f"{count / scale:.1f} {unit}"


def by_pattern(names: Iterable[str]) -> dict[str, list[str]]:
    """Layer names, grouped where they differ only in their numbers."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    return {pattern if len(same) > 1 else same[0]: same for pattern, same in groups.items()}


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class ProgressLines:
    """Progress for a log, where a bar would show nothing until its end."""

    _MOST_LINES = 200  # a stage with more steps, which are not layers, gets a line for each tenth

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}
        self._shown: dict[str, int] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        began, first = self._starts.setdefault(stage, (now, done))
        step = done if total <= self._MOST_LINES else 10 * done // total
        if self._shown.get(stage) != step:
            self._shown[stage] = step
            line = f"{stage}: {done} of {total}"
            if done >= total:
                line += f", took {duration(now - began)}"
            elif done > first:
                line += f", {duration((now - began) * (total - done) / (done - first))} left"
            say(line)
        if done >= total:
            del self._starts[stage], self._shown[stage]


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A function of (stage, done, total): a bar for each stage on a terminal, else lines."""
    from rich.console import Console
    from rich.progress import Progress

    if not Console(stderr=True).is_interactive:
        yield ProgressLines()
        return
    bars: dict[str, Progress] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            bars[stage] = Progress(console=Console(stderr=True), redirect_stdout=False)
            bars[stage].add_task(stage)
            bars[stage].start()
        bar = bars[stage]
        bar.update(bar.task_ids[0], completed=done, total=total)
        if done >= total:
            bars.pop(stage).stop()

    try:
        yield report
    finally:
        for bar in bars.values():
            bar.stop()


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning" if record.levelno >= logging.WARNING else "note"
        say(f"{prefix}: {record.getMessage()}")


@contextmanager
def showing_notices() -> Iterator[None]:
    # transformers reports at length on tensors that we leave out or refuse ourselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler, level = _Notices(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
