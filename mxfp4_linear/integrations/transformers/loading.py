"""Loads any supported checkpoint into `MXFP4Linear` layers, one layer at a time."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from mxfp4_linear import backends
from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import heap, modules, skeleton
from mxfp4_linear.integrations.transformers.fitting import Treatment, fit_checkpoint, require_known
from mxfp4_linear.integrations.transformers.inheritance import Inheritance
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_checkpoint
from mxfp4_linear.integrations.transformers.saving import make_saveable
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import logger
from mxfp4_linear.planning.devices import resolve_activations
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.quantizing import quantize_matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model.entries import Entry
from weight_tools.model.policy import policy_for, require_coverage, select
from weight_tools.progress import Progress, silent


def load_model(
    name_or_folder: Location,
    device: torch.device | str = "cpu",
    activations: str = "auto",
    *,
    dtype: torch.dtype | None = None,
    rule: str = "even",
    transform: str = "auto",
    ignore: Iterable[str] = (),
    progress: Progress = silent,
) -> nn.Module:
    """A transformers model in MXFP4. Weights that are not MXFP4 yet are quantized as they load.

    `transform="wush"` fits a transform to each block first, with no text; on an MI355X "auto" does.
    `dtype`, of all that stays unquantized, is the checkpoint's own by default.
    """
    device = usable_device(device)
    family = backends.detect(device)
    resolve_activations(activations, family)
    require_known(transform)
    layout = map_checkpoint(Checkpoint.open(name_or_folder))
    treatment = Treatment.choose(layout, activations, transform, family.has_scaled_cores)
    return Loader(layout, device, dtype, progress).quantized(treatment, rule, ignore)


class Loader:
    def __init__(
        self,
        layout: TransformersMap,
        device: torch.device,
        dtype: torch.dtype | None,
        progress: Progress = silent,
    ) -> None:
        layout.ledger.require_balance()
        self._layout, self._device, self._progress = layout, device, progress
        self._dtype = dtype or layout.checkpoint.dtype

    def unquantized(self) -> nn.Module:
        return self._assemble((), self._dense)

    def quantized(self, treatment: Treatment, rule: str, ignore: Iterable[str] = ()) -> nn.Module:
        layout = self._layout
        selection = select(layout, policy_for(layout, ignore))
        require_coverage(layout, selection)
        treatment = treatment.with_fit(lambda: fit_checkpoint(layout, self._device, self._progress))
        for note in filter(None, [*selection.notes, treatment.note]):
            logger.warning(note)
        for name, reason in selection.kept.items():
            logger.debug("%s stays unquantized: %s", name, reason)
        model = self._assemble(selection.chosen, partial(self._packed, treatment, rule))
        Inheritance.from_map(layout).attach(model)
        make_saveable(model)
        return model

    def _assemble(
        self, chosen: Collection[str], make: Callable[[Entry, Tensor | None], nn.Module]
    ) -> nn.Module:
        """The model, with what `make` gives for the `chosen` entries, and the others dense."""
        model, empty = skeleton.build(self._layout, chosen, self._dtype)
        is_rounding = chosen and not self._layout.checkpoint.scheme.has_mxfp4
        for done, entry in enumerate(heap.trimming(empty), 1):
            layers: dict[tuple[range, int], nn.Module] = {}  # tied modules become one
            biases = [model.get_submodule(slot.path).bias for slot in entry.slots]
            for (path, rows), bias in zip(entry.slots, biases, strict=True):
                if (key := (rows, id(bias))) not in layers:
                    matrix = replace(entry.matrix, rows=entry.matrix.rows[rows.start : rows.stop])
                    maker = make if entry.name in chosen else self._dense
                    layers[key] = maker(replace(entry, matrix=matrix), bias)
                modules.replace_module(model, path, layers[key])
            self._progress("Quantizing" if is_rounding else "Loading", done, len(empty))
        modules.share_transforms(model.to(self._device))
        return model

    def _dense(self, entry: Entry, bias: Tensor | None) -> nn.Module:
        return modules.dense_linear(entry.matrix.read().to(self._dtype), bias)

    def _packed(
        self, treatment: Treatment, rule: str, entry: Entry, bias: Tensor | None
    ) -> nn.Module:
        matrix = entry.matrix
        if matrix.scheme and matrix.is_mxfp4:
            weight, transform = matrix.read_mxfp4().to(self._device), matrix.read_transform()
            activations = treatment.activations(declared=matrix.scheme.activations)
        else:
            transform = treatment.matrices(entry)
            weight = quantize_matrix(matrix, rule, transform, self._device)
            activations = treatment.activations(is_fitted=entry.name in treatment.fitted)
        return MXFP4Linear(
            weight, bias, activations=activations, transform=transform, dtype=self._dtype
        )
