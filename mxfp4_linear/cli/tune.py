import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mxfp4_linear.cli import console, options, outputs

if TYPE_CHECKING:
    from mxfp4_linear.tools.tune import Tuned


def command(
    model: Annotated[str | None, Argument(help="Tune this model's layer shapes.")] = None,
    shape: options.Shapes = None,
    tp: options.TensorParallel = 1,
    output: Annotated[
        Path, Option(help="The table to make or extend.", metavar="FILE", dir_okay=False)
    ] = Path("mxfp4-table.json"),
    max_tokens: Annotated[int, Option(help="The largest M for MODEL's shapes.", min=1)] = 4096,
    activations: options.Activations = "auto",
    device: options.TorchDevice = "auto",
    candidates: Annotated[int, Option(help="Plans to time for each shape.", min=1)] = 12,
    jobs: Annotated[int | None, Option(help="Processes that compile.", min=1, max=256)] = None,
    json: options.Json = False,
) -> None:
    """Time the most promising plans on this GPU, and write a table for the planner.

    Stop it at any time: the same command carries on where it was.

    \b
    Example:
      mxfp4 tune HuggingFaceTB/SmolLM2-135M-Instruct --output table.json
    """
    from mxfp4_linear import backends, planning
    from mxfp4_linear.integrations.devices import usable_device
    from mxfp4_linear.tools import shapes
    from mxfp4_linear.tools.tune import tune

    if not model and not shape:
        raise ValueError("name a MODEL, or a --shape M,N,K")
    where = usable_device(device)
    chosen = [shapes.parse_shape(text) for text in shape or ()]
    if model:
        counts = [top for top in planning.BUCKETS if top <= planning.bucket(max_tokens)]
        chosen += shapes.model_shapes(model, backends.detect(where).name, tp, counts)
    outputs.require_writable(output)
    with console.progress() as progress:
        results = tune(chosen, output, where, activations, candidates, jobs, progress)

    for result in results:
        for plan, (_, rejection) in result.trials.items():
            if rejection:
                console.say(f"note: rejected at {result.shape}: {plan}: {rejection}")
    if json:
        console.show_json([_as_data(result) for result in results])
    elif results:
        _tabulate(results)
    if failed := [result.shape for result in results if result.plan is None]:
        console.say(f"error: no plan worked at {failed[0]}. Run `mxfp4 selftest`")
        raise Exit(1)
    console.say(
        f"Tuned {len(results)} shapes; {len(set(chosen)) - len(results)} were in the table already."
        f" Set MXFP4_LINEAR_TABLE to {output.resolve()} to use it."
    )


def _as_data(result: "Tuned") -> dict[str, object]:
    trials = [{"plan": dataclasses.asdict(p), **o._asdict()} for p, o in result.trials.items()]
    best = result.plan and dataclasses.asdict(result.plan)
    return {"shape": result.shape, "plan": best, "trials": trials}


def _tabulate(results: list["Tuned"]) -> None:
    console.show_table(
        ("M", "N", "K", "path", "tile", "split K", "microseconds", "untuned"),
        [
            (
                *result.shape, plan.path, f"{plan.block_m}x{plan.block_n}x{plan.block_k}",
                plan.split_k, console.figure(result.trials[plan].microseconds),
                console.figure(next(iter(result.trials.values())).microseconds),
            )
            for result in results
            if (plan := result.plan)
        ],
    )  # fmt: skip
