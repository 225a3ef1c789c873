import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mxfp4_linear.cli import console, options, outputs


def command(
    model: options.Model,
    text: Annotated[
        Path, Option(help="Text to score, or JSONL with chats or texts.", metavar="FILE")
    ],
    reference: Annotated[
        str | None,
        Option(help="The source model; by default MODEL, if it is not MXFP4.", metavar="MODEL"),
    ] = None,
    activations: options.Activations = "auto",
    rule: options.Rule = "even",
    transform: options.Transform = "auto",
    windows: options.Windows = 16,
    window_size: options.WindowSize = None,
    device: options.TorchDevice = "auto",
    plot: Annotated[Path | None, Option(help="Draw the error by layer.", metavar="IMAGE")] = None,
    max_kl: Annotated[
        float | None, Option(help="Exit with 1 if the KL divergence is above this.", min=0)
    ] = None,
    revision: options.Revision = None,
    reference_revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Measure perplexity, KL divergence and top-1 agreement against the source model.

    \b
    Example:
      mxfp4 eval smol-mxfp4 --reference HuggingFaceTB/SmolLM2-135M-Instruct --text prose.txt
    """
    from mxfp4_linear.tools.eval import evaluate
    from weight_tools.checkpoint.files import OnHub
    from weight_tools.checkpoint.reader import Checkpoint

    if plot:
        outputs.require_drawable(plot)
    if (plot or max_kl is not None) and reference is None:
        checkpoint = Checkpoint.open(OnHub.of(model, revision=revision), weights=False)
        if checkpoint.scheme.has_mxfp4:
            option = "--plot" if plot else "--max-kl"
            raise ValueError(f"{option} compares the model with its source: add --reference")
    with console.progress() as progress:
        result = evaluate(
            model,
            text,
            reference=reference,
            activations=activations,
            rule=rule,
            transform=transform,
            windows=windows,
            window_size=window_size,
            device=device,
            revision=revision,
            reference_revision=reference_revision,
            progress=progress,
        )
    if json:
        console.show_json(dataclasses.asdict(result))
    else:
        figures = (
            ("perplexity", result.perplexity, result.perplexity_se),
            ("reference perplexity", result.reference_perplexity, result.reference_perplexity_se),
            ("perplexity ratio", result.perplexity_ratio, result.perplexity_ratio_se),
            ("KL divergence (nats)", result.kl, result.kl_se),
            ("top-1 agreement", result.top1_agreement, result.top1_agreement_se),
        )
        console.show_table(
            ("measure", "value", "standard error"),
            [(name, *("-" if x is None else f"{x:.3f}" for x in pair)) for name, *pair in figures],
        )
        modes = " and ".join(result.activations)
        is_full = result.scored_tokens == result.windows * (result.window_size - 1)
        size = f"{result.window_size} tokens"
        if not is_full:
            size = f"up to {size}, {result.scored_tokens} tokens scored"
        console.show(f"{result.windows} windows of {size}, {modes} activations")
    if result.kl is None:
        console.say("note: the model is already MXFP4; name its source with --reference to compare")
    if plot:
        from mxfp4_linear.tools.plots.errors import plot_errors

        plot_errors(result, plot)
    if max_kl is not None and result.kl is not None and not result.kl <= max_kl:  # or is NaN
        console.say(f"error: the KL divergence is {result.kl:.4f}, and --max-kl is {max_kl}")
        raise Exit(1)
