"""The table from opcode to handler."""

import operator
from functools import partial

HANDLERS = {}
COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def handles(opcode, modifiers="", **bound):
    """Register a handler, with `bound` passed to it as keyword arguments."""

    def register(function):
        HANDLERS[opcode] = partial(function, **bound), set(modifiers.split())
        return function

    return register


def handler_for(instruction):
    handler, known = HANDLERS.get(instruction.opcode, (None, set()))
    return handler if known.issuperset(instruction.modifiers) else None
