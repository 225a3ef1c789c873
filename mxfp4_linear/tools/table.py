"""A tuned table from the reports that owners of one kind of GPU sent back."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mxfp4_linear import planning
from mxfp4_linear.planning import experts as experts_planning
from mxfp4_linear.planning.devices import Family, family_named
from mxfp4_linear.tools import bench_report, table_file
from mxfp4_linear.tools.bench_report import Machine, Measured
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.table_file import AnyEntry
from mxfp4_linear.tools.trials import AnyPlan, AnyProblem


@dataclass
class Merged:
    entries: list[AnyEntry] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what, and why


def merge(reports: Sequence[Path], output: Path) -> Merged:
    """Add to the table at `output` the fastest plan for each shape, over all of `reports`."""
    read = {path: bench_report.read(path) for path in reports}
    families = {family_named(report.machine.family).name for report in read.values()}
    if len(families) != 1:
        raise ValueError(f"a table is for one device, not for {' and '.join(sorted(families))}")
    family, merged = family_named(*families), Merged()
    by_shape = defaultdict[tuple[Shape | ExpertsShape, str], list[Measured]](list)
    for path, report in read.items():
        for row in report.rows:
            if reason := _unfit_machine(report.machine) or _unfit_row(row):
                merged.left_out.append(f"{path}, with {row.activations}: {reason}")
            else:
                by_shape[row.shape, row.activations].append(row)
        if report.error:
            merged.left_out.append(f"{path} ended early: {report.error}")
    for (shape, activations), rows in by_shape.items():
        if best := _fastest(rows, shape.problem(activations), family):
            merged.entries.append(table_file.timed_entry(shape, activations, *best, family))
        else:
            merged.left_out.append(f"{shape}: no plan of this release worked in every report")
    merged.left_out = [*dict.fromkeys(merged.left_out)]
    table_file.extend(output, family, merged.entries)
    return merged


def _unfit_machine(machine: Machine) -> str | None:
    if not machine.is_gpu:
        return "it was not timed on a GPU"
    if machine.compute_units:
        return f"its GPU has {machine.compute_units} compute units, which is not the usual number"
    return None


def _unfit_row(row: Measured) -> str | None:
    if row.unavailable:  # its winner would displace what may be faster for everyone else
        return f"it was timed without {', '.join(row.unavailable)}"
    return None if row.trials else "it has shapes on which no plans were tried"


def _fastest(
    rows: list[Measured], problem: AnyProblem, family: Family
) -> tuple[AnyPlan, float] | None:
    """Of the plans that worked for everyone. In a geometric mean, a slow machine weighs no more."""
    timed = [{each.plan: each.microseconds for each in row.trials} for row in rows]
    means = {
        plan: statistics.geometric_mean(times)
        for plan in timed[0]
        if len(times := [time for each in timed if (time := each.get(plan))]) == len(rows)
        and _can_run(problem, plan, family)
    }
    return min(means.items(), key=lambda item: item[1], default=None)


def _can_run(problem: AnyProblem, plan: AnyPlan, family: Family) -> bool:
    module = planning if isinstance(plan, planning.Plan) else experts_planning
    is_allowed: bool = module.allows(problem, plan, family)
    return is_allowed
