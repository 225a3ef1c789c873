"""Layer names as configs and users list them: exact, globs, or `re:` expressions."""

import fnmatch
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

import regex

T = TypeVar("T")

_MAX_LENGTH, _MAX_REPEATS = 100_000, 100_000
# A set of patterns may use this much processor time, and this much more for each layer.
_SECONDS, _SECONDS_A_LAYER = 2.0, 0.002


class Expressions:
    """Regular expressions, by the text that the user wrote. Matching cannot hang."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._compiled = {text: _compile(text, source) for text, source in sources.items()}
        self._seconds_left = _SECONDS

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns that match the start of any of one layer's `names`."""
        if not self._compiled:
            return []
        deadline = time.thread_time() + self._seconds_left + _SECONDS_A_LAYER
        found = list(self._search(list(names), deadline))
        self._seconds_left = min(_SECONDS, deadline - time.thread_time())
        return found

    def _search(self, names: list[str], deadline: float) -> Iterator[str]:
        for text, expression in self._compiled.items():
            try:
                timeout = max(deadline - time.thread_time(), 0)
                if any(expression.match(name, timeout=timeout) for name in names):
                    yield text
            except TimeoutError:
                raise ValueError(
                    f"the pattern {text[:200]!r} takes too long to match {names[0]}: simplify it"
                ) from None


class NameMap(Generic[T]):
    def __init__(self, entries: Mapping[str, T]) -> None:
        self._entries = entries
        self._patterns = Expressions(
            {
                key: key.removeprefix("re:") if key.startswith("re:") else fnmatch.translate(key)
                for key in entries
                if key.startswith("re:") or not {"*", "?", "["}.isdisjoint(key)
            }
        )

    def get(self, names: Iterable[str], default: T) -> T:
        """The value for a layer of these `names`: by an exact one, else by the first pattern."""
        names = list(names)
        keys = [name for name in names if name in self._entries] or self._patterns.matching(names)
        return self._entries[keys[0]] if keys else default


class NameSet:
    def __init__(self, entries: Iterable[str]) -> None:
        self._members = NameMap(dict.fromkeys(entries, True))

    def has(self, names: Iterable[str]) -> bool:
        return self._members.get(names, False)


class IgnoreList:
    """A user's patterns of layers to leave alone. It remembers which ones matched nothing.

    A name or glob matches any run of a layer name's dotted parts, so `q_proj`, `layers.0` and
    `*.mlp.*` all work. `re:` matches from the start.
    """

    def __init__(self, patterns: Iterable[str] | str) -> None:
        given = [patterns] if isinstance(patterns, str) else list(patterns)
        self._patterns = Expressions({text: _expression(text) for text in given})
        # A tied head has no tensor of its own, and it is left alone in any case.
        self._unused = set(given).difference(self._patterns.matching(["lm_head"]))

    def match(self, *names: str) -> str | None:
        """The first pattern that selects the layer of these `names`."""
        found = self._patterns.matching([*names, f"{names[0]}.weight"])
        self._unused.difference_update(found)
        return found[0] if found else None

    def complaints(self) -> list[str]:
        return [f"the ignore pattern {text!r} matches no layer" for text in sorted(self._unused)]


def _expression(pattern: str) -> str:
    if pattern.startswith("re:"):
        return pattern.removeprefix("re:")
    globs = pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"
    return "|".join(map(fnmatch.translate, globs))


def _compile(text: str, source: str) -> regex.Pattern[str]:
    # The library unrolls counted repeats as it compiles, which no time limit covers.
    counts = regex.findall(r"\{[\s0]*(\d[\d\s]{0,8})", source[:_MAX_LENGTH])
    repeats = math.prod(max(1, int("".join(count.split()))) for count in counts)
    if len(source) > _MAX_LENGTH or repeats > _MAX_REPEATS:
        raise ValueError(f"the pattern {text[:200]!r} is too long, or repeats too often")
    try:
        return regex.compile(source)
    except (regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a valid regular expression: {error}") from None
