"""Arguments that several commands take."""

import re
from typing import Annotated

from typer import Argument, Option


def _at_commas(values: list[str] | None) -> list[str]:
    """A regular expression may hold commas of its own, and so takes the rest of its value."""
    pattern = re.compile(r"\s*(re:.*|(?:\[[^]]*]|[^,])+)", re.DOTALL)
    return [found.strip() for value in values or () for found in pattern.findall(value) or [value]]


Revision = Annotated[
    str | None, Option(help="A branch, tag or commit of a model on the Hub.", metavar="REV")
]
Model = Annotated[str, Argument(help="A folder or a Hugging Face name.")]
Activations = Annotated[
    str, Option(help="mxfp4 or w4a4, mxfp8 or w4a8, bf16 or w4a16, or auto.", metavar="A")
]
Rule = Annotated[str, Option(help="The scale rule: even, floor, ceil or search.", metavar="R")]
TorchDevice = Annotated[
    str, Option(help="cpu, cuda, cuda:N, or auto for the GPU if there is one.", metavar="D")
]
Ignore = Annotated[
    list[str] | None,
    Option(
        help="Layers to leave: names or globs with commas between, or re:REGEX. Repeatable.",
        metavar="PATTERN",
        callback=_at_commas,
    ),
]
Windows = Annotated[int, Option(help="How many windows of the text to use, at most.", min=1)]
WindowSize = Annotated[
    int | None, Option(help="Tokens in a window; 512 if the model's context allows.", min=2)
]
Json = Annotated[bool, Option("--json", help="Print JSON for scripts.")]
TensorParallel = Annotated[int, Option(help="The tensor-parallel size.", min=1)]
Shapes = Annotated[
    list[str] | None, Option("--shape", help="A product of M tokens. Repeatable.", metavar="M,N,K")
]
Experts = Annotated[
    list[str] | None,
    Option(help="A layer of routed experts on M tokens. Repeatable.", metavar="M,E,TOP_K,H,I"),
]
Transform = Annotated[
    str,
    Option(help="none, hadamard, or wush: fitted at load. auto is wush on an MI355X.", metavar="T"),
]
