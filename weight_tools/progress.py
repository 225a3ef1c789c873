"""How long jobs say how far they are."""

from collections.abc import Callable

# Called with the stage's name, the work done and the stage's total.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller that wants none."""
