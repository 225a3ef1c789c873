"""The steps of a conversion."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from weight_tools.checkpoint import names
from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.files import CONFIG, REPORT, Location, read_json
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.selection import Selection, select
from weight_tools.checkpoint.shards import MAX_SHARD_BYTES, plan_shards
from weight_tools.checkpoint.tensors import raw_bytes
from weight_tools.checkpoint.writer import Writer
from weight_tools.convert.layers import Calibrated, Calibrator, kept_weight, output_layer
from weight_tools.convert.recipe import Recipe
from weight_tools.convert.report import Layer, Report, Unquantized, caveats
from weight_tools.progress import Progress, silent

_SAMPLE_BYTES = 4096
_LEFT_BY_THE_SYSTEM = ("lost+found", ".DS_Store")


def convert(
    source: Location,
    dest: Location,
    recipe: Recipe | None = None,
    *,
    calibrator: Calibrator | None = None,
    device: torch.device | str = "cpu",
    dry_run: bool = False,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: Progress = silent,
) -> Report:
    """Write `source`, a folder or a Hugging Face name, to the folder `dest` in MXFP4.

    Calling it again after an interruption resumes. A `dry_run` reads only headers.
    """
    checkpoint = Checkpoint.open(source, weights=not dry_run)
    job = _Conversion(checkpoint, recipe or Recipe(), calibrator, torch.device(device))
    destination = Destination(Path(dest).expanduser())
    if finished := _inspect(destination, job):
        return finished
    if dry_run:
        return job.report(job.writer(Calibrated()), {})
    companions = checkpoint.files.companions()
    request = job.record | {"source": job.source_state(), "shard size": max_shard_bytes}
    with destination.claim(request):
        writer = job.writer(job.calibrate(destination.work))
        shards = plan_shards(writer.jobs, max_shard_bytes)
        report = job.report(writer, destination.write_shards(shards, progress))
        for path in companions:
            copy = destination.folder / path.relative_to(checkpoint.files.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        destination.write_json(destination.folder / REPORT, report.model_dump())
        destination.publish(
            shards, writer.config(checkpoint.files.config, job.selection.kept, job.record)
        )
    return report


class _Conversion:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        calibrator: Calibrator | None,
        device: torch.device,
    ) -> None:
        self.checkpoint, self.recipe = checkpoint, recipe
        self.calibrator, self.device = calibrator, device
        self.selection = select(checkpoint, recipe.ignore, padding=False)
        if recipe.format == "gpt-oss":
            for name in [name for name in self.selection.chosen if not names.EXPERT.match(name)]:
                self.selection.keep(name, "gpt-oss's format holds only experts")
        _require_sense(checkpoint, self.selection, recipe, calibrator is not None)
        self.record = recipe.record() | {"calibration": calibrator and calibrator.record()}
        self.shards = sorted({tensor.path for tensor in checkpoint.tensors.values()})

    @cached_property
    def digest(self) -> str:
        """Tells models apart by their config and the start of each tensor that is on this disk."""
        digest = hashlib.sha256(json.dumps(self.checkpoint.files.config, sort_keys=True).encode())
        for name, tensor in self.checkpoint.tensors.items():
            digest.update(json.dumps([name, tensor.shape]).encode())
            if tensor.path.exists():
                start = replace(
                    tensor, dtype=torch.uint8, shape=(min(tensor.nbytes, _SAMPLE_BYTES),)
                )
                digest.update(raw_bytes(start.read()))
        return digest.hexdigest()

    def source_state(self) -> list[Any]:
        """Changes whenever the source does, without reading its weights."""
        stats = (path.stat() for path in self.shards)
        return [
            self.digest,
            *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats),
        ]

    def calibrate(self, work: Path) -> Calibrated:
        if self.calibrator is None:
            return Calibrated()
        selection = self.selection
        calibrated = self.calibrator.run(self.checkpoint, selection.chosen, self.recipe, work)
        for name in calibrated.kept:
            selection.keep(name, "among the most sensitive")
        if rounded := [name for name in selection.chosen if name not in calibrated.matrices]:
            selection.notes.append(
                f"{len(rounded)} layers, such as {rounded[0]}, are experts or lie outside the "
                "decoder layers, and were rounded to nearest"
            )
        return calibrated

    def writer(self, calibrated: Calibrated) -> Writer:
        layers = {
            name: output_layer(matrix, self.recipe, calibrated, self.device)
            for name, matrix in self.selection.chosen.items()
        }
        rest = self.checkpoint.remainder(layers) | {
            f"{name}.weight": kept_weight(self.checkpoint.matrices[name], matrix)
            for name, matrix in calibrated.kept.items()
        }
        return Writer(layers, rest, self.recipe.format)

    def report(self, writer: Writer, errors: Mapping[str, float]) -> Report:
        layers = [
            Layer(
                name=name,
                n=self.selection.chosen[name].n,
                k=self.selection.chosen[name].k,
                activations=scheme.activations,
                transform=scheme.transform.kind if scheme.transform else None,
                error=round(errors[name], 5) if name in errors else None,
            )
            for name, scheme in writer.schemes.items()
        ]
        return Report(
            recipe=self.record,
            source_digest=self.digest,
            bytes_before=sum(tensor.nbytes for tensor in self.checkpoint.tensors.values()),
            bytes_after=sum(job.nbytes for job in writer.jobs),
            layers=layers,
            unquantized=[Unquantized(name=n, reason=r) for n, r in self.selection.kept.items()],
            notes=self.selection.notes
            + caveats(self.checkpoint, self.selection, writer.schemes, self.recipe.format),
        )


def _require_sense(
    checkpoint: Checkpoint, selection: Selection, recipe: Recipe, calibrated: bool
) -> None:
    if recipe.needs_calibration and not calibrated:
        raise ValueError("wush and mixed precision need text to measure on: add --calibration FILE")
    if checkpoint.scheme.has_mxfp4 and (calibrated or recipe.transform != "none"):
        raise ValueError(
            "the source is already MXFP4, and a transform or calibration would round it twice: "
            "start from the unquantized model"
        )
    if recipe.format == "gpt-oss" and (calibrated or checkpoint.setting("model_type") != "gpt_oss"):
        raise ValueError("the gpt-oss format is for gpt-oss models, without calibration")
    if not selection.chosen:
        reasons = ", ".join(sorted(set(selection.kept.values()))) or "it has no matrices"
        raise ValueError(f"no layer of the source is left to quantize ({reasons})")
    conv1d = any(matrix.transposed and not matrix.stack for matrix in selection.chosen.values())
    if conv1d and recipe.format == "quark":
        raise ValueError("loaders would transpose Conv1D codes in Quark's format: use the default")


def _inspect(destination: Destination, job: _Conversion) -> Report | None:
    """Refuse a folder that is not ours to write. Returns the report if the job is already done."""
    folder, source = destination.folder, job.checkpoint.files.folder
    if folder.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"the destination {folder} is inside the source: choose another folder")
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise ValueError(f"the destination {folder} is a file: name a new folder")
    if (folder / CONFIG).exists():
        report = read_json(folder / REPORT) if (folder / REPORT).exists() else {}
        is_ours = (report.get("recipe"), report.get("source_digest")) == (job.record, job.digest)
        written = (folder / CONFIG).stat().st_mtime_ns
        # The digest only samples the weights, so no file may have changed since, either.
        if is_ours and all(p.exists() and p.stat().st_ctime_ns <= written for p in job.shards):
            destination.tidy()
            return Report.model_validate(report)
    elif destination.work.exists() or all(p.name in _LEFT_BY_THE_SYSTEM for p in folder.iterdir()):
        return None
    raise ValueError(
        f"the destination {folder} is not empty, and does not hold this conversion: "
        "name a new folder, or delete this one yourself"
    )
