import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    experts: options.Experts = None,
    revision: options.Revision = None,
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
    from weight_tools.checkpoint.files import OnHub

    if not (model or shape or experts):
        raise ValueError("name a MODEL, a --shape M,N,K, or --experts M,E,TOP_K,H,I")
    where = usable_device(device)
    groups = [*shapes.requested(shape or (), experts or (), activations).items()]
    if model:
        source, family = OnHub.of(model, revision=revision), backends.detect(where).name
        tops = planning.buckets(backends.detect(where))
        counts = [top for top in tops if top <= planning.bucket(max_tokens, tops)]
        groups += shapes.model_shapes(source, family, tp, counts, activations).items()
    outputs.require_writable(output)
    with console.progress() as progress:
        results = [
            result
            for each, group in groups
            for result in tune(group, output, where, each, candidates, jobs, progress)
        ]

    for result in results:
        for plan, (_, rejection) in result.trials.items():
            if rejection:
                console.say(f"note: rejected at {result.shape}: {plan}: {rejection}")
    if json:
        console.show_json([_as_data(result) for result in results])
    else:
        for kind, sizes in shapes.HEADINGS.items():
            if of_kind := [result for result in results if isinstance(result.shape, kind)]:
                _tabulate(of_kind, sizes)
    if failed := [result.shape for result in results if result.plan is None]:
        console.say(f"error: no plan worked at {failed[0]}. Run `mxfp4 selftest`")
        raise Exit(1)
    known = sum(len(set(group)) for _, group in groups) - len(results)
    console.say(
        f"Tuned {len(results)} shapes; {known} were in the table already."
        f" Set MXFP4_LINEAR_TABLE to {output.resolve()} to use it."
    )


def _as_data(result: "Tuned") -> dict[str, object]:
    trials = [{"plan": dataclasses.asdict(p), **o._asdict()} for p, o in result.trials.items()]
    best = result.plan and dataclasses.asdict(result.plan)
    return {
        "shape": result.shape,
        "activations": result.activations,
        "plan": best,
        "trials": trials,
    }


def _tiles(plan: Any) -> tuple[str, int]:
    """In words, and the split of K. Experts have a tile for each projection."""
    tiles = (plan.up, plan.down) if hasattr(plan, "up") else (plan,)
    return ", ".join(f"{t.block_m}x{t.block_n}x{t.block_k}" for t in tiles), tiles[0].split_k


def _tabulate(results: list["Tuned"], sizes: tuple[str, ...]) -> None:
    console.show_table(
        (*sizes, "path", "tile", "split K", "microseconds", "untuned"),
        [
            (
                *result.shape,
                plan.path,
                *_tiles(plan),
                console.figure(result.trials[plan].microseconds),
                console.figure(next(iter(result.trials.values())).microseconds),
            )
            for result in results
            if (plan := result.plan)
        ],
    )
