"""The file that `mxfp4 bench --report` writes: a machine, its times, and those of other plans."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mxfp4_linear import backends
from mxfp4_linear.integrations.devices import device_name
from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.devices import family_named
from mxfp4_linear.planning.experts_problem import ExpertsPlan
from mxfp4_linear.tools.contest import Row
from mxfp4_linear.tools.shapes import ExpertsShape, Shape
from mxfp4_linear.tools.tune import race
from mxfp4_linear.tools.versions import installed_versions
from weight_tools.codec import Activations
from weight_tools.durable import write_whole
from weight_tools.progress import Progress, silent

MAX_REPORT_BYTES = 64 << 20


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Machine(_Strict):
    device: str
    family: str
    is_gpu: bool
    compute_units: int  # 0 for the family's usual number
    versions: dict[str, str]


class Trial(_Strict):
    plan: Plan | ExpertsPlan
    microseconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None
    rejection: str | None


class Measured(_Strict):
    """A `Row` of the benchmark, and each plan that was tried on its shape."""

    shape: Shape | ExpertsShape
    activations: Activations
    plan: Plan | ExpertsPlan
    microseconds: dict[str, float]
    spread: dict[str, float]
    failures: dict[str, str]
    host_microseconds: float | None
    unavailable: list[str] = []
    trials: list[Trial] = []

    @model_validator(mode="after")
    def _plans_suit_the_shape(self) -> Self:
        self.shape.problem(self.activations)  # checks the limits
        kind = Plan if isinstance(self.shape, Shape) else ExpertsPlan
        if self.shape.m < 1 or not all(isinstance(each.plan, kind) for each in self.trials):
            raise ValueError(f"its trials are not for the shape {tuple(self.shape)}")
        return self


class Report(_Strict):
    format_version: Literal[1]
    machine: Machine
    error: str | None  # a wrong result, which ended the run
    rows: list[Measured]


def of_machine(device: torch.device) -> Machine:
    family = backends.detect(device)
    return Machine(
        device=device_name(device),
        family=family.name,
        is_gpu=device.type == "cuda",
        compute_units=backends.backend_of(family).compute_units(device),
        versions=installed_versions(),
    )


def write(path: Path, machine: Machine, rows: Sequence[Row], error: str | None = None) -> None:
    _write(path, machine, [Measured(**vars(row)) for row in rows], error)


def write_with_trials(
    path: Path,
    machine: Machine,
    rows: Sequence[Row],
    device: torch.device,
    progress: Progress = silent,
    candidates: int = 12,
    worker_setup: Callable[[], None] | None = None,
) -> None:
    """The file is written again after each shape, so that a run that is stopped leaves one."""
    measured = {(row.shape, row.activations): Measured(**vars(row)) for row in rows}
    _write(path, machine, [*measured.values()])
    if machine.family == "cpu":
        return
    backend = backends.backend_of(family_named(machine.family))
    torch.cuda.empty_cache()  # the trials run in other processes
    for activations in dict.fromkeys(row.activations for row in rows):
        shapes = [row.shape for row in rows if row.activations == activations]
        for result in race(shapes, device, activations, candidates, None, progress, worker_setup):
            row = measured[result.shape, activations]
            row.unavailable = sorted(backend.unavailable(device, activations))
            row.trials = [Trial(plan=p, **each._asdict()) for p, each in result.trials.items()]
            _write(path, machine, [*measured.values()])


def read(path: Path) -> Report:
    with path.open("rb") as file:
        data = file.read(MAX_REPORT_BYTES + 1)
    if len(data) > MAX_REPORT_BYTES:
        raise ValueError(f"{path} is over the {MAX_REPORT_BYTES >> 20} MiB limit for a report")
    try:
        return Report.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ValueError(
            f"{path} is not a report of `mxfp4 bench --report` ({where}: {first['msg']})"
        ) from error


def _write(path: Path, machine: Machine, rows: list[Measured], error: str | None = None) -> None:
    report = Report(format_version=1, machine=machine, error=error, rows=rows)
    text = report.model_dump_json(indent=1) + "\n"
    write_whole(path, text.encode(), path.with_name(f".{path.name}.draft"))
