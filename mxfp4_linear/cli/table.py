from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mxfp4_linear.cli import console, outputs


def command(
    reports: Annotated[list[Path], Argument(help="Files of `mxfp4 bench --report`.")],
    output: Annotated[
        Path, Option(help="The table to make or extend.", metavar="FILE", dir_okay=False)
    ] = Path("mxfp4-table.json"),
) -> None:
    """Turn benchmark reports from one kind of GPU into a tuned table. It needs no GPU.

    \b
    Example:
      mxfp4 table reports/*.json --output configs/gfx950.json
    """
    from mxfp4_linear.tools.table import merge

    outputs.require_writable(output)
    merged = merge(reports, output)
    for note in merged.left_out:
        console.say(f"note: left out: {note}")
    if not merged.entries:
        raise ValueError(f"nothing in these reports can go into {output}")
    console.say(f"Wrote {len(merged.entries)} timed entries to {output}")
