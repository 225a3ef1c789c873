from typing import Annotated

from typer import Option

from mxfp4_linear.cli import console, options


def command(
    model: options.Model,
    prompt: Annotated[str, Option(help="What to ask, or the text to continue.")],
    max_new_tokens: Annotated[int, Option(help="The longest answer.", min=1)] = 128,
    activations: options.Activations = "auto",
    device: options.TorchDevice = "auto",
    system: Annotated[str | None, Option(help="A system prompt.", metavar="TEXT")] = None,
    temperature: Annotated[float, Option(help="Above 0, tokens are sampled.", min=0)] = 0.0,
    top_p: Annotated[float, Option(help="The share of probability to sample from.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeat.", min=0, max=2**63)] = None,
    revision: options.Revision = None,
) -> None:
    """Answer a prompt with a model in MXFP4.

    \b
    Example:
      mxfp4 generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is the capital of France?"
    """
    from mxfp4_linear.tools.generate import generate

    with console.progress() as progress:
        result = generate(
            model,
            prompt,
            max_new_tokens=max_new_tokens,
            activations=activations,
            device=device,
            system=system,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            revision=revision,
            on_text=lambda text: console.show(text, end=""),
            progress=progress,
        )
    console.show()
    console.say(
        f"weights {console.size(result.bytes_before)} -> {console.size(result.bytes_after)}; "
        f"{result.new_tokens} tokens at {result.tokens_per_second:.1f} tokens/s "
        f"on {result.device}, {' and '.join(result.activations)} activations"
    )
