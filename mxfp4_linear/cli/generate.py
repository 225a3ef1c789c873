from typing import Annotated

from typer import Option

from mxfp4_linear.cli import console, options


def command(
    model: options.Model,
    prompt: Annotated[str, Option(help="What to ask, or the text to continue.")],
    max_new_tokens: Annotated[int, Option(help="The longest answer.", min=1)] = 128,
    activations: options.Activations = "auto",
    device: options.TorchDevice = "auto",
) -> None:
    """Answer a prompt with a model in MXFP4.

    \b
    Example:
      mxfp4 generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is the capital of France?"
    """
    from mxfp4_linear.tools.generate import generate

    with console.progress() as progress:
        result = generate(
            model, prompt, max_new_tokens=max_new_tokens, activations=activations, device=device,
            on_text=lambda text: console.show(text, end=""), progress=progress,
        )  # fmt: skip
    console.show()
    console.say(
        f"weights {console.size(result.bytes_before)} -> {console.size(result.bytes_after)}; "
        f"{result.new_tokens} tokens at {result.tokens_per_second:.1f} tokens/s "
        f"on {result.device}, {' and '.join(result.activations)} activations"
    )
