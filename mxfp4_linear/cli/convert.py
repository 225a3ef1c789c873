from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mxfp4_linear.cli import console, options

if TYPE_CHECKING:
    from weight_tools.convert import Report

_SHARE = "Share of multiply-adds, in the most sensitive layers, "


def command(
    source: options.Model,
    dest: Annotated[Path, Argument(help="A new or empty folder, or an unfinished conversion.")],
    activations: options.Activations = "auto",
    rule: options.Rule = "even",
    transform: Annotated[str, Option(help="none, hadamard or wush.", metavar="T")] = "none",
    calibration: Annotated[
        str | None,
        Option(
            help="What to fit the weights to (GPTQ): a text file, a JSONL file of chats or texts, "
            "or auto for text that the model writes itself.",
            metavar="auto|FILE",
        ),
    ] = None,
    windows: options.Windows = 48,
    window_size: options.WindowSize = None,
    mxfp8_share: Annotated[float, Option(help=_SHARE + "to run with mxfp8 activations.")] = 0.0,
    unquantized_share: Annotated[float, Option(help=_SHARE + "to leave unquantized.")] = 0.0,
    ignore: options.Ignore = None,
    format: Annotated[
        str, Option(help="compressed-tensors, quark or gpt-oss.", metavar="F")
    ] = "compressed-tensors",
    device: options.TorchDevice = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Read headers only, write nothing.")] = False,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Write a bf16, FP8 or MXFP4 checkpoint as an MXFP4 one. Run it again to resume.

    \b
    Examples:
      mxfp4 convert HuggingFaceTB/SmolLM2-135M-Instruct smol-mxfp4
      mxfp4 convert MODEL DEST --transform wush --calibration auto
      mxfp4 convert MODEL DEST --transform hadamard --calibration chats.jsonl
    """
    from mxfp4_linear.tools.convert import convert

    with console.progress() as progress:
        report = convert(
            source,
            dest,
            activations=activations,
            rule=rule,
            transform=transform,
            calibration=calibration,
            windows=windows,
            window_size=window_size,
            mxfp8_share=mxfp8_share,
            unquantized_share=unquantized_share,
            ignore=ignore or (),
            format=format,
            device=device,
            dry_run=dry_run,
            revision=revision,
            progress=progress,
        )
    if json:
        console.show_json(report.model_dump())
    else:
        _summarize(report)
        console.show(
            f"{'Would write' if dry_run else 'Wrote'} {len(report.layers)} MXFP4 layers to {dest}: "
            f"{console.size(report.bytes_before)} -> {console.size(report.bytes_after)}"
        )
    for note in report.notes:
        console.say(f"note: {note}")


def _summarize(report: "Report") -> None:
    layers = {layer.name: layer for layer in report.layers}
    rows = []
    for pattern, names in console.by_pattern(layers).items():
        same = [layers[name] for name in names]
        errors = [layer.error for layer in same if layer.error is not None]
        spread = f"{min(errors):.3f} to {max(errors):.3f}" if errors else "-"
        modes = ", ".join(sorted({layer.activations for layer in same}))
        rows.append((pattern, len(same), modes, same[0].transform or "-", spread))
    console.show_table(("MXFP4", "layers", "activations", "transform", "relative error"), rows)
    if report.worst:
        console.show(f"Worst: {report.worst.name}, {report.worst.error:.3f}")
    console.show_unquantized({kept.name: kept.reason for kept in report.unquantized})
