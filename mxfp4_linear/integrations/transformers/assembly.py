"""Fills a skeleton with MXFP4 layers, one at a time, each on its device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor, nn

from mxfp4_linear import backends
from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import heap, modules, routed
from mxfp4_linear.integrations.transformers.fitting import Treatment, fit_checkpoint
from mxfp4_linear.integrations.transformers.inheritance import Inheritance
from mxfp4_linear.integrations.transformers.mapping import TransformersMap
from mxfp4_linear.integrations.transformers.modules import Piece
from mxfp4_linear.integrations.transformers.skeleton import Skeleton, stack_path
from mxfp4_linear.notices import logger
from weight_tools.checkpoint.quantizing import quantize_matrix
from weight_tools.model.entries import Entry
from weight_tools.model.policy import policy_for, require_coverage, select
from weight_tools.progress import Progress, silent


@dataclass(frozen=True)
class Choices:
    activations: str = "auto"
    rule: str = "even"
    transform: str = "auto"
    ignore: Sequence[str] = ()


class Filler:
    """Makes modules from entries: in MXFP4 from those that are `chosen`, and dense from others."""

    def __init__(self, chosen: Iterable[str], treatment: Treatment, rule: str) -> None:
        self._chosen, self._treatment, self._rule = set(chosen), treatment, rule

    def modules(
        self, model: Any, entries: Sequence[Entry], dtype: torch.dtype, device: torch.device
    ) -> dict[str, nn.Module]:
        """By their paths, for one of `units`. `model` holds the empty ones, with their biases."""
        if entries[0].expert:
            pieces = {
                entry.slots[0].path: self._piece(entry, model, entry.slots[0].path, dtype, device)
                for entry in entries
            }
            path = stack_path(entries[0])
            return {path: routed.assemble(model.get_submodule(path), path, pieces, dtype)}
        [entry], made = entries, {}
        tied: dict[tuple[range, int], nn.Module] = {}  # tied modules become one
        for path, rows in entry.slots:
            if (key := (rows, id(model.get_submodule(path).bias))) not in tied:
                matrix = replace(entry.matrix, rows=entry.matrix.rows[rows.start : rows.stop])
                piece = self._piece(replace(entry, matrix=matrix), model, path, dtype, device)
                tied[key] = piece.module(dtype)
            made[path] = tied[key]
        return made

    def _piece(
        self, entry: Entry, model: Any, path: str, dtype: torch.dtype, device: torch.device
    ) -> Piece:
        matrix, treatment = entry.matrix, self._treatment
        bias: Tensor | None = model.get_submodule(path).bias
        bias = None if bias is None else bias.detach().to(device)
        if entry.name not in self._chosen:
            return Piece(matrix.read().to(device, dtype), bias)
        if matrix.scheme and matrix.is_mxfp4:
            activations = treatment.activations(declared=matrix.scheme.activations)
            return Piece(matrix.read_mxfp4().to(device), bias, matrix.read_transform(), activations)
        transform = treatment.matrices(entry)
        activations = treatment.activations(is_fitted=entry.name in treatment.fitted)
        weight = quantize_matrix(matrix, self._rule, transform, device)
        return Piece(weight, bias, transform, activations)


def units(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries that become modules together: a linear layer's, or all of a stack of experts."""
    found: dict[str, list[Entry]] = {}
    for entry in entries:
        found.setdefault(stack_path(entry) if entry.expert else entry.name, []).append(entry)
    return list(found.values())


def choose_layers(layout: TransformersMap, ignore: Iterable[str] = ()) -> list[str]:
    selection = select(layout, policy_for(layout, ignore))
    require_coverage(layout, selection)
    for note in selection.notes:
        logger.warning(note)
    for name, reason in selection.kept.items():
        logger.debug("%s stays unquantized: %s", name, reason)
    return list(selection.chosen)


def fitted_treatment(
    layout: TransformersMap,
    choices: Choices,
    scaled_cores: bool,
    device: torch.device,
    progress: Progress,
) -> Treatment:
    treatment = Treatment.choose(layout, choices.activations, choices.transform, scaled_cores)
    treatment = treatment.with_fit(lambda: fit_checkpoint(layout, device, progress))
    if treatment.note:
        logger.warning(treatment.note)
    return treatment


class Assembly(Skeleton):
    """`source` maps the checkpoint's own model, and `layout` the one that is being loaded."""

    def __init__(
        self,
        layout: TransformersMap,
        source: TransformersMap,
        choices: Choices,
        progress: Progress = silent,
    ) -> None:
        super().__init__(layout, choose_layers(layout, choices.ignore))
        self.source, self._choices, self.progress = source, choices, progress

    def finish(self, model: Any, dtype: torch.dtype, device_map: dict[str, Any]) -> None:
        super().finish(model, dtype, device_map)
        devices = {path: usable_device(device) for path, device in device_map.items()}
        main = min(devices.values(), key=lambda device: device.type == "cpu")
        scaled_cores = backends.detect(main).has_scaled_cores
        treatment = fitted_treatment(self.source, self._choices, scaled_cores, main, self.progress)
        filler, work = Filler(self.chosen, treatment, self._choices.rule), units(self.entries)
        stage = "Loading" if self.layout.checkpoint.scheme.has_mxfp4 else "Quantizing"
        for done, unit in enumerate(heap.trimming(work), 1):
            device = _device_of(unit[0], devices)
            for path, module in filler.modules(model, unit, dtype, device).items():
                if len(set(devices.values())) > 1:
                    # It runs where it is, even on the CPU, where other layers are only stored.
                    add_hook_to_module(module, AlignDevicesHook(device, io_same_device=True))
                modules.replace_module(model, path, module)
            self.progress(stage, done, len(work))
        modules.share_transforms(model)
        Inheritance.from_map(self.source).attach(model)


def _device_of(entry: Entry, devices: dict[str, torch.device]) -> torch.device:
    """A device map names modules or parameters, and the innermost counts."""
    path = stack_path(entry) if entry.expert else entry.slots[0].path
    around = [key for key in devices if f".{path}.".startswith(f".{key}.") or not key]
    inside = [key for key in devices if key.startswith(f"{path}.")]
    if not (around or inside):
        raise ValueError(f"device_map gives {path} no device: add it, or a module around it")
    return devices[max(around + inside, key=len)]
