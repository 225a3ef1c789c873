"""Returning freed memory to the system while a model loads.

Each packed weight lands among its own temporaries, and glibc keeps the holes that those leave.
With many small layers, such as experts, the holes would take as much memory as the model.
"""

import ctypes
import sys
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")

_TRIMS = 16  # each one walks the whole heap


def trim() -> None:
    if malloc_trim := sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def trimming(items: list[Item]) -> Iterator[Item]:
    step = -(-len(items) // _TRIMS)
    for done, item in enumerate(items, 1):
        yield item
        if done % step == 0:
            trim()
