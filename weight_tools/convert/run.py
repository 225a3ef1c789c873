"""The steps of a conversion."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from weight_tools import provenance
from weight_tools.checkpoint.companions import copy_companions, require_publishable
from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.files import CONFIG, REPORT, Location, open_files, read_json
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.scheme import Contents
from weight_tools.checkpoint.shards import MAX_SHARD_BYTES, plan_shards
from weight_tools.checkpoint.tensors import raw_bytes
from weight_tools.checkpoint.writer import Writer
from weight_tools.convert.card import CARD, model_card
from weight_tools.convert.layers import Calibrated, Calibrator, output_layer
from weight_tools.convert.recipe import Recipe
from weight_tools.convert.report import Layer, Report, Unquantized, caveats, stock_tools
from weight_tools.durable import write_whole
from weight_tools.model.map import ModelMap
from weight_tools.model.policy import (
    Selection,
    policy_for,
    require_alike,
    require_coverage,
    require_format,
    select,
)
from weight_tools.progress import Progress, silent

_SAMPLE_BYTES = 4096
_LEFT_BY_THE_SYSTEM = ("lost+found", ".DS_Store")


def convert(
    model: ModelMap,
    dest: Location,
    recipe: Recipe | None = None,
    *,
    calibrator: Calibrator | None = None,
    fit: Callable[[], dict[str, Tensor]] | None = None,
    device: torch.device | str = "cpu",
    dry_run: bool = False,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: Progress = silent,
) -> Report:
    """Write the checkpoint of `model` to the folder `dest` in MXFP4.

    Calling it again after an interruption resumes. A `dry_run` reads only headers. `fit`
    gives the transforms for `transform="wush"` where there is no `calibrator` to fit them.
    """
    files = model.checkpoint.files
    job = _Conversion(model, recipe or Recipe(), calibrator, torch.device(device))
    if job.recipe.transform == "wush" and not (fit or calibrator):
        raise ValueError("wush needs a model to run: use mxfp4_linear.tools.convert")
    companions = files.companions()
    require_publishable([files.folder / CONFIG, *companions], files.folder)
    destination = Destination(Path(dest).expanduser(), files.shards)
    if finished := _inspect(destination, job):
        return finished
    if dry_run:
        names = job.selection.chosen if calibrator else ()
        planned = Calibrated(transforms=fit() if fit else {}, planned=names)
        return job.report(job.writer(planned), {})
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in (s.path.stat() for s in files.shards)]
    request = job.record | {
        "source": job.digest,
        "source file's size or date": versions,
        "shard size": max_shard_bytes,
    }
    with destination.claim(request):
        fitted = (
            job.calibrate(destination.work) if calibrator or not fit else _kept(fit, destination)
        )
        writer = job.writer(fitted)
        shards = plan_shards(writer.jobs, max_shard_bytes)
        contents = model.contents(writer.schemes)
        record = job.record | job.provenance(contents)
        card = model_card(files.folder, record, contents, stock_tools(contents, job.recipe))
        report = job.report(writer, destination.write_shards(shards, progress))
        copy_companions(companions, files.folder, destination.folder)
        (destination.folder / CARD).write_bytes(card)
        destination.write_json(destination.folder / REPORT, report.model_dump())
        destination.publish(shards, writer.config(files.config, contents, record))
    return report


class _Conversion:
    def __init__(
        self, model: ModelMap, recipe: Recipe, calibrator: Calibrator | None, device: torch.device
    ) -> None:
        self.model, self.checkpoint, self.recipe = model, model.checkpoint, recipe
        self.calibrator, self.device = calibrator, device
        model.ledger.require_balance()
        self.selection = select(model, policy_for(model, recipe.ignore, for_writing=True))
        require_coverage(model, self.selection)
        require_format(model, self.selection.chosen, recipe.format)
        if recipe.format == "gpt-oss":
            for name in [name for name in self.selection.chosen if not model.entries[name].expert]:
                self.selection.keep(name, "gpt-oss's format holds only experts")
        _require_sense(self.checkpoint, self.selection, recipe, calibrator is not None)
        self.record = recipe.record() | {"calibration": calibrator and calibrator.record()}

    @cached_property
    def digest(self) -> str:
        """Tells models apart by their config and the start of each tensor that is on this disk."""
        digest = hashlib.sha256(json.dumps(self.checkpoint.files.config, sort_keys=True).encode())
        for name, tensor in self.checkpoint.tensors.items():
            digest.update(json.dumps([name, tensor.shape]).encode())
            if tensor.file.path.exists():
                start = replace(
                    tensor, dtype=torch.uint8, shape=(min(tensor.nbytes, _SAMPLE_BYTES),)
                )
                digest.update(raw_bytes(start.read()))
        return digest.hexdigest()

    def provenance(self, contents: Contents) -> dict[str, Any]:
        """What is published besides the recipe. It names no local path."""
        return {
            "source": provenance.origin(self.checkpoint.files.folder)._asdict(),
            "version": provenance.version(),
            "resolved_activations": sorted({s.activations for s in contents.layers.values()}),
        }

    def calibrate(self, work: Path) -> Calibrated:
        if self.calibrator is None:
            return Calibrated()
        selection = self.selection
        calibrated = self.calibrator.run(self.model, selection.chosen, self.recipe, work)
        for name in calibrated.kept:
            selection.keep(name, "among the most sensitive")
        if rounded := [name for name in selection.chosen if name not in calibrated.matrices]:
            selection.notes.append(
                f"{len(rounded)} layers, such as {rounded[0]}, do not take each token once in "
                "a decoder layer, and were rounded to nearest"
            )
        return calibrated

    def writer(self, calibrated: Calibrated) -> Writer:
        entries = self.model.entries
        layers = {
            name: output_layer(entries[name], self.recipe, calibrated, self.device)
            for name in self.selection.chosen
        }
        rest = self.model.remainder(layers) | self.model.cache_scales()
        for name, compensated in calibrated.kept.items():
            rest[f"{name}.weight"] = entries[name].matrix.unquantized(compensated.read)
        writer = Writer(layers, rest, self.recipe.format)
        require_alike(self.model, writer.schemes)
        return writer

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
            + caveats(self.model, self.model.contents(writer.schemes), self.recipe),
        )


def _kept(fit: Callable[[], dict[str, Tensor]], destination: Destination) -> Calibrated:
    """A resumed run must use the very matrices that its finished layers were made for."""
    path = destination.work / "transforms"
    if not path.exists():
        content = save({name: matrices.clone() for name, matrices in fit().items()})
        write_whole(path, content, path.with_suffix(".part"))
    return Calibrated(transforms=load_file(path))


def _require_sense(
    checkpoint: Checkpoint, selection: Selection, recipe: Recipe, calibrated: bool
) -> None:
    if recipe.needs_calibration and not calibrated:
        raise ValueError("mixed precision needs text to measure on: add --calibration auto")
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
        paths = [shard.path for shard in job.checkpoint.files.shards]
        if is_ours and all(p.exists() and p.stat().st_ctime_ns <= written for p in paths):
            finished = Report.model_validate(report)
            _require_whole(folder, finished, job)
            destination.tidy()
            return finished
    elif destination.work.exists() or all(p.name in _LEFT_BY_THE_SYSTEM for p in folder.iterdir()):
        return None
    raise ValueError(
        f"the destination {folder} is not empty, and does not hold this conversion of the "
        "source as it is now: name a new folder, or delete this one yourself"
    )


def _require_whole(folder: Path, report: Report, job: _Conversion) -> None:
    source = job.checkpoint.files
    try:
        size = sum(tensor.nbytes for tensor in open_files(folder).tensors.values())
        if size != report.bytes_after:
            raise ValueError(f"its tensors take {size} bytes, not {report.bytes_after}")
        for path in source.companions():
            (folder / path.relative_to(source.folder)).stat()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{folder} held this conversion, but is damaged now: delete it and convert again "
            f"({error})"
        ) from error
