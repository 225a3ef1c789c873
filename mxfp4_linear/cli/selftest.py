import dataclasses
import json as json_format
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from mxfp4_linear.cli import console, options, outputs


def command(
    device: options.TorchDevice = "auto",
    activations: Annotated[
        list[str] | None, Option(help="Test only these, not all three. Repeatable.", metavar="A")
    ] = None,
    report: Annotated[
        Path, Option(help="Where to write the report.", metavar="FILE", dir_okay=False)
    ] = Path("mxfp4-selftest.json"),
    json: options.Json = False,
    tiles: Annotated[bool, Option(help="Run every tile of a GPU, which takes minutes.")] = True,
) -> None:
    """Check every kernel path of this device against the reference, and write a report.

    \b
    Example:
      mxfp4 selftest --report selftest.json
    """
    from mxfp4_linear import backends
    from mxfp4_linear.integrations.devices import usable_device
    from mxfp4_linear.planning.devices import resolve_activations
    from mxfp4_linear.tools.selftest import selftest
    from weight_tools.codec import ACTIVATIONS

    where = usable_device(device)
    chosen = [
        resolve_activations(each, backends.detect(where)) for each in activations or ACTIVATIONS
    ]
    outputs.require_writable(report)
    with console.progress() as progress:
        outcome = selftest(where, tuple(chosen), progress, tiles)
    data = dataclasses.asdict(outcome)
    report.write_text(json_format.dumps(data, indent=1) + "\n", encoding="utf-8")
    if json:
        console.show_json(data)
    else:
        console.show_table(
            ("activations", "shape", "what", "result"),
            [(r.activations, tuple(r.shape), r.what, r.error or "ok") for r in outcome.results],
        )
        passed = sum(not result.error for result in outcome.results)
        console.show(f"{passed} of {len(outcome.results)} passed on {outcome.device}")
    if outcome.unavailable:
        console.say(f"note: not available here, so not tested: {', '.join(outcome.unavailable)}")
    console.say(f"The report is in {report}")
    if not outcome.ok:
        raise Exit(1)
