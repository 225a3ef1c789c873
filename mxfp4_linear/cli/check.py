import dataclasses
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mxfp4_linear.cli import console, options

if TYPE_CHECKING:
    from mxfp4_linear.tools.check import Layer


def command(
    model: options.Model,
    device: Annotated[str, Option(help="mi355x, mi300x, h100, cpu, ...", metavar="D")],
    tp: options.TensorParallel = 1,
    activations: options.Activations = "auto",
    ignore: options.Ignore = None,
    transform: options.Transform = "auto",
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Tell, without a GPU or the weights, how a model would load and run on a device.

    \b
    Example:
      mxfp4 check HuggingFaceTB/SmolLM2-135M-Instruct --device mi355x --tp 3
    """
    from mxfp4_linear.tools.check import check

    result = check(
        model,
        device,
        tp,
        activations=activations,
        ignore=ignore or (),
        transform=transform,
        revision=revision,
    )
    if json:
        console.show_json(dataclasses.asdict(result))
    elif result.layers:
        _tabulate(result.layers)
        console.show_unquantized(result.unquantized)
        console.show(
            f"{'OK' if result.ok else 'NOT OK'}: {console.size(result.weight_bytes_per_gpu)} of "
            f"weights on each of {tp} x {device}"
        )
    for note in result.notes:
        console.say(f"note: {note}")
    for problem in result.problems:
        console.say(f"problem: {problem}")
    if not result.ok:
        raise Exit(1)


def _tabulate(layers: list["Layer"]) -> None:
    alike: dict[Layer, list[str]] = {}
    for layer in layers:
        alike.setdefault(dataclasses.replace(layer, name=""), []).append(layer.name)
    console.show_table(
        ("MXFP4", "layers", "N", "K", "activations", "decode", "prefill", "padding", "memory"),
        [
            (
                pattern,
                len(same) * layer.count,
                layer.n,
                layer.k,
                layer.activations,
                layer.decode,
                layer.prefill,
                f"{layer.padding:.1%}",
                console.size(len(same) * layer.bytes),
            )
            for layer, names in alike.items()
            for pattern, same in console.by_pattern(names).items()
        ],
    )
