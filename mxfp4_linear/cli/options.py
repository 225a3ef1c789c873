"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A folder or a Hugging Face name.")]
Activations = Annotated[
    str, Option(help="mxfp4 (W4A4), mxfp8 (W4A8), bf16 (weight-only) or auto.", metavar="A")
]
Rule = Annotated[str, Option(help="The scale rule: even, floor, ceil or search.", metavar="R")]
TorchDevice = Annotated[
    str, Option(help="cpu, cuda, cuda:N, or auto for the GPU if there is one.", metavar="D")
]
Ignore = Annotated[
    list[str] | None,
    Option(help="Layers to leave: a name, a glob or re:REGEX. Repeatable.", metavar="PATTERN"),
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
