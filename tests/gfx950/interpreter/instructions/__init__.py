"""What each instruction does. A handler takes (wave, instruction); see `wave.Wave`.

To add a plain ALU instruction, add a row to a table in `scalar` or `vector`. Anything else is a
function under `@handles`, which also lists the modifiers it honours; any other is refused.
"""

import importlib
import pkgutil

from .control import Diverged
from .registry import handler_for

__all__ = ["Diverged", "handler_for"]

for module in pkgutil.iter_modules(__path__):  # importing a module registers its handlers
    importlib.import_module(f"{__name__}.{module.name}")
