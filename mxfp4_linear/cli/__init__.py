"""The `mxfp4` command: arguments and printing only.

Each command is a module with a function `command`, which imports its tool when it runs, so
that `--help` never waits for torch.
"""

import importlib.metadata
import re
import sys
from typing import Annotated

import typer

from mxfp4_linear.cli import console

COMMANDS = ("generate", "convert", "check", "eval", "selftest", "bench", "tune", "table")
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory|bad_alloc")

app = typer.Typer(
    help="Run, convert and measure language models in MXFP4.",
    epilog='Example: mxfp4 generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Hello"',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        console.show(f"mxfp4-linear {importlib.metadata.version('mxfp4-linear')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None: ...


for _name in COMMANDS:
    app.command(_name)(importlib.import_module(f"{__name__}.{_name}").command)


def main(arguments: list[str] | None = None) -> None:
    try:
        with console.showing_notices():
            app(arguments, prog_name="mxfp4")
    except (ValueError, OSError) as error:
        console.say(f"error: {error}")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        console.say(f"error: out of memory: free some, or use a larger device ({cause})")
        sys.exit(1)
