"""Tuned tables: JSON files that give the plan for a weight shape and a range of M."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from mxfp4_linear.planning.devices import Family, family_named
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.planning.problem import Evidence, Plan
from weight_tools.codec import Activations

TABLE_VARIABLE = "MXFP4_LINEAR_TABLE"
FORMAT_VERSION = 2  # version 1 has no `experts`
MAX_TABLE_BYTES = 16 << 20

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the tables inside the package; a checkout has them beside it.
SHIPPED = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


class _Range(BaseModel):
    """What an entry covers besides its weights' shape, and how that is known."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    m: tuple[PositiveInt, PositiveInt]  # first and last
    activations: tuple[Activations, ...]
    evidence: Evidence
    microseconds: float | None = None  # at the last M

    @field_validator("m")
    @classmethod
    def _rises(cls, m: tuple[int, int]) -> tuple[int, int]:
        if m[0] > m[1]:
            raise ValueError("the first M is above the last")
        return m

    def covers(self, m: int, activations: str) -> bool:
        return self.m[0] <= m <= self.m[1] and activations in self.activations


class Entry(_Range):
    n: PositiveInt
    k: PositiveInt
    plan: Plan

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n, self.k

    def planned(self) -> Plan:
        return replace(self.plan, source="table", evidence=self.evidence)


class ExpertsEntry(_Range):
    experts: PositiveInt
    top_k: PositiveInt
    hidden: PositiveInt
    intermediate: PositiveInt
    plan: ExpertsPlan

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.experts, self.top_k, self.hidden, self.intermediate

    def planned(self) -> ExpertsPlan:
        return replace(self.plan, source="table", evidence=self.evidence)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int
    device: str
    note: str = ""
    entries: list[Entry]
    experts: list[ExpertsEntry] = []

    @field_validator("format_version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version not in (1, FORMAT_VERSION):
            raise ValueError(f"this release reads versions 1 and 2, not {version}")
        return version

    @field_validator("device")
    @classmethod
    def _names_a_family(cls, device: str) -> str:
        return family_named(device).name

    @functools.cached_property
    def by_shape(self) -> dict[tuple[int, int], list[Entry]]:
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[entry.sizes].append(entry)
        return dict(grouped)

    def to_json(self) -> str:
        """One entry a line, so that changes to a table read well in a diff."""
        versioned = self.model_copy(update={"format_version": FORMAT_VERSION})
        text = versioned.model_dump_json(exclude={"entries", "experts"})[:-1]
        text += _section(
            "entries", sorted(self.entries, key=lambda e: (e.k, e.n, e.activations, e.m))
        )
        if self.experts:
            text += _section(
                "experts", sorted(self.experts, key=lambda e: (e.sizes, e.activations, e.m))
            )
        return text + "}\n"


def _section(name: str, entries: Sequence[_Range]) -> str:
    def line(entry: _Range) -> str:
        fields = entry.model_dump(mode="json", exclude_defaults=True)
        shape = {key: value for key, value in fields.items() if isinstance(value, int)}
        ordered = shape | {key: fields[key] for key in ("m", "activations", "plan")} | fields
        return json.dumps(ordered, separators=(",", ":"))

    lines = ",\n".join(map(line, entries))
    return f',"{name}":[\n{lines}\n]'


def read_table(path: str | os.PathLike[str]) -> Table:
    with open(path, "rb") as file:
        data = file.read(MAX_TABLE_BYTES + 1)
    if len(data) > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is over the {MAX_TABLE_BYTES >> 20} MiB limit for a tuned table")
    try:
        return Table.model_validate_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save the tuned table as UTF-8") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ValueError(
            f"{path} is not a valid tuned table ({where}: {first['msg']}): "
            "repair it, or make a new one with `mxfp4 tune`"
        ) from error


class TableSet:
    """The tables in force: a user's own, if any, ahead of the shipped ones."""

    def __init__(self, path: str | os.PathLike[str] | None = None, shipped: bool = True) -> None:
        self.path, self.shipped = path, shipped
        self.own = None if path is None else read_table(path)

    def entries(self, family: Family, n: int, k: int, shipped: bool = True) -> list[Entry]:
        tables = self._of(family, shipped)
        return [entry for table in tables for entry in table.by_shape.get((n, k), ())]

    def experts_entries(self, family: Family, problem: ExpertsProblem) -> list[ExpertsEntry]:
        """Entries are timed with gated experts that are all on the device, and serve only those."""
        top_k, experts, named = problem.routing
        if named != experts or not problem.nonlinearity.is_gated:
            return []
        sizes = experts, top_k, problem.hidden, problem.intermediate
        tables = self._of(family, not problem.compute_units)
        return [entry for table in tables for entry in table.experts if entry.sizes == sizes]

    def _of(self, family: Family, shipped: bool) -> list[Table]:
        tables = [self.own, _shipped_table(family.name) if shipped and self.shipped else None]
        return [table for table in tables if table and table.device == family.name]


_selected: TableSet | None = None


def select(tables: TableSet | None) -> None:
    """Put `tables` in force. None returns to the environment's table and the shipped ones."""
    global _selected
    _selected = tables


def in_force() -> TableSet:
    return _selected or _from_environment(os.environ.get(TABLE_VARIABLE) or None)


_from_environment = functools.cache(TableSet)


@functools.cache
def _shipped_table(device: str) -> Table | None:
    path = SHIPPED / f"{device}.json"
    return read_table(path) if path.exists() else None
