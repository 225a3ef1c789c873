"""What each instruction does. A handler takes (wave, instruction); see `wave.Wave`.

To add a plain ALU instruction, add a row to a table in `scalar` or `vector`. Anything else is a
function under `@handles`, which also lists the modifiers it honours; any other is refused.
"""

from . import control, conversions, cross_lane, lds, loads, matrix, packed, scalar, vector
from .control import Diverged
from .registry import handler_for

__all__ = [
    "Diverged",
    "control",
    "conversions",
    "cross_lane",
    "handler_for",
    "lds",
    "loads",
    "matrix",
    "packed",
    "scalar",
    "vector",
]
