import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mxfp4_linear.cli import console, options, outputs

if TYPE_CHECKING:
    from mxfp4_linear.tools.contest import Row

_MODEL_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)


def command(
    model: Annotated[str | None, Argument(help="Time this model's layer shapes.")] = None,
    shape: options.Shapes = None,
    tp: options.TensorParallel = 1,
    tokens: Annotated[
        list[int] | None, Option(help="An M for MODEL's shapes. Repeatable.", min=1, max=2**20)
    ] = None,
    activations: options.Activations = "auto",
    device: options.TorchDevice = "auto",
    table: Annotated[Path | None, Option(help="A tuned table to use.", metavar="FILE")] = None,
    shipped_tables: Annotated[bool, Option(help="Use the tables that come with it.")] = True,
    turns: Annotated[int, Option(help="How often each contender is timed.", min=1)] = 5,
    plot: Annotated[Path | None, Option(help="Draw speed against M.", metavar="FILE")] = None,
    json: options.Json = False,
    experts: options.Experts = None,
    revision: options.Revision = None,
    report: Annotated[
        Path | None,
        Option(help="Time other plans too, and write all to a file to send back.", metavar="FILE"),
    ] = None,
) -> None:
    """Time the layer beside bf16, the read floor, and each MXFP4 library that is installed.

    With no MODEL, --shape or --experts, the six reference shapes.

    \b
    Example:
      mxfp4 bench --shape 1,4096,4096 --shape 64,4096,4096
      mxfp4 bench --experts 16,128,8,2048,768
      mxfp4 bench --activations mxfp4 --report mi355x.json
    """
    from mxfp4_linear import backends, use_table
    from mxfp4_linear.integrations.devices import usable_device
    from mxfp4_linear.tools import bench, bench_report, shapes
    from mxfp4_linear.tools.workload import Mismatch
    from weight_tools.checkpoint.files import OnHub

    where = usable_device(device)
    typed = shapes.requested(shape or (), experts or (), activations)
    if not (typed or model):
        typed[activations] = [*shapes.REFERENCE_SHAPES]
    groups = [*typed.items()]
    if model:
        source, family = OnHub.of(model, revision=revision), backends.detect(where).name
        counts = tokens or _MODEL_TOKENS
        groups += shapes.model_shapes(source, family, tp, counts, activations).items()
    elif tokens or tp > 1:
        raise ValueError("--tokens and --tp apply to a MODEL: name one, or use --shape M,N,K")
    if plot and experts:
        raise ValueError("--plot draws linear layers only: leave out --experts")
    if plot:
        outputs.require_drawable(plot)
    if report:
        outputs.require_writable(report)
    use_table(table, shipped_tables)
    machine = bench_report.of_machine(where)  # now, because a fault can leave the GPU unusable
    chosen, rows = [shape for _, group in groups for shape in group], []
    try:
        with console.progress() as progress:
            progress("timing", 0, len(chosen))
            for each, group in groups:
                for row in bench.bench(group, where, each, turns):
                    rows.append(row)
                    progress("timing", len(rows), len(chosen))
    except Mismatch as error:
        fault = f"wrong result at {chosen[len(rows)]}: {error}"
        console.say(f"error: {fault}. Run `mxfp4 selftest`")
        if report:
            bench_report.write(report, machine, rows, fault)
        raise Exit(1) from None

    for row in rows:
        for name, failure in row.failures.items():
            console.say(f"warning: {name} is left out at {row.shape}: {failure}")
    name, mean = machine.device, bench.mean_gain(rows)
    if json:
        data = [dataclasses.asdict(row) | {"peer": row.peer, "gain": row.gain} for row in rows]
        console.show_json({"device": name, "mean_gain": mean, "rows": data})
    else:
        for kind, sizes in shapes.HEADINGS.items():
            if of_kind := [row for row in rows if isinstance(row.shape, kind)]:
                _tabulate(of_kind, sizes)
        summary = f"; {mean:.2f} times the best peer (geometric mean)" if mean else ""
        console.show(f"Microseconds a call on {name}{summary}")
    if plot:
        from mxfp4_linear.tools.plots.speed import plot_speed

        plot_speed([row for row in rows if isinstance(row.shape, shapes.Shape)], plot, name)
    if report:
        with console.progress() as progress:
            bench_report.write_with_trials(report, machine, rows, where, progress)
        console.say(f"The report is in {report}. `mxfp4 table` makes a tuned table of it")


def _tabulate(rows: list["Row"], sizes: tuple[str, ...]) -> None:
    names = [*dict.fromkeys(name for row in rows for name in row.microseconds)]
    console.show_table(
        (*sizes, "path", "plan from", *names, "gain", "host"),
        [
            (
                *row.shape,
                row.plan.path,
                row.plan.source,
                *(console.figure(row.microseconds.get(name)) for name in names),
                console.figure(row.gain),
                console.figure(row.host_microseconds),
            )
            for row in rows
        ],
    )
