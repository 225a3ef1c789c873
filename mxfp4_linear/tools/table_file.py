"""Adding timed entries to a tuned table on disk."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from mxfp4_linear import planning
from mxfp4_linear.planning import Plan, tables
from mxfp4_linear.planning.devices import Family, sharing_plans
from mxfp4_linear.planning.experts_problem import ExpertsPlan
from mxfp4_linear.planning.tables import Entry, ExpertsEntry, Table
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from weight_tools.durable import write_whole

AnyEntry = Entry | ExpertsEntry


def timed_entry(
    shape: Shape | ExpertsShape,
    activations: str,
    plan: Plan | ExpertsPlan,
    microseconds: float,
    family: Family,
) -> AnyEntry:
    """It covers that M and the smaller ones of the same bucket."""
    tops = planning.buckets(family) if isinstance(shape, Shape) else planning.BUCKETS
    first = 1 + max((top for top in tops if top < shape.m), default=0)
    fields = shape._asdict() | {
        "m": (first, shape.m),
        "activations": sharing_plans(activations, shape.m, family),
        "plan": plan,
        "evidence": "timed",
        "microseconds": round(microseconds, 2),
    }
    return (Entry if isinstance(plan, Plan) else ExpertsEntry).model_validate(fields)


def extend(path: Path, family: Family, entries: Sequence[AnyEntry]) -> Table:
    """Read, extend and replace the table under a lock, so that other runs lose nothing."""
    path = path.resolve()
    with FileLock(path.with_name(f".{path.name}.lock")):
        empty = Table(format_version=tables.FORMAT_VERSION, device=family.name, entries=[])
        table = tables.read_table(path) if path.exists() else empty
        if table.device != family.name:
            raise ValueError(
                f"{path} is tuned for {table.device}, and this device is {family.name}: "
                "name another file with --output"
            )
        for entry in entries:
            section = "entries" if isinstance(entry, Entry) else "experts"
            others = [old for old in getattr(table, section) if not _replaces(entry, old)]
            table = table.model_copy(update={section: [*others, entry]})
        if entries:
            write_whole(path, table.to_json().encode(), path.with_name(f".{path.name}.draft"))
    return table


def _replaces(new: AnyEntry, old: AnyEntry) -> bool:
    if (new.sizes, new.activations) != (old.sizes, old.activations):
        return False
    overlaps = new.m[0] <= old.m[1] and old.m[0] <= new.m[1]
    return new.m == old.m if old.evidence == "timed" else overlaps
