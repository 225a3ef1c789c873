"""The two ways in which a run stops short."""


class Unsupported(Exception):
    """The code needs something that the interpreter does not implement."""


class Fault(Exception):
    """The kernel did something that a correct kernel does not do."""
