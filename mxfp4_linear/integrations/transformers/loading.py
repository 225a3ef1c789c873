"""Loads any supported checkpoint into `MXFP4Linear` layers, one layer at a time."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from mxfp4_linear import backends
from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import heap, modules, skeleton
from mxfp4_linear.integrations.transformers.inheritance import Inheritance
from mxfp4_linear.integrations.transformers.mapping import TransformersMap, map_checkpoint
from mxfp4_linear.integrations.transformers.saving import make_saveable
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import info_once, logger
from mxfp4_linear.planning.devices import resolve_activations
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.quantizing import quantize_matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.model.policy import policy_for, require_coverage, select
from weight_tools.progress import Progress, silent


def load_model(
    name_or_folder: Location,
    device: torch.device | str = "cpu",
    activations: str = "auto",
    *,
    dtype: torch.dtype | None = None,
    rule: str = "even",
    ignore: Iterable[str] = (),
    progress: Progress = silent,
) -> nn.Module:
    """A transformers model in MXFP4. Weights that are not MXFP4 yet are quantized as they load.

    `activations="auto"` is what an MXFP4 checkpoint declares, and otherwise the device's fastest.
    `dtype`, of all that stays unquantized, is the checkpoint's own by default.
    """
    device = usable_device(device)
    resolve_activations(activations, backends.detect(device))
    layout = map_checkpoint(Checkpoint.open(name_or_folder))
    layout.ledger.require_balance()
    selection = select(layout, policy_for(layout, ignore))
    require_coverage(layout, selection)
    for note in selection.notes:
        logger.warning(note)
    for name, reason in selection.kept.items():
        logger.debug("%s stays unquantized: %s", name, reason)
    model = assemble(layout, selection.chosen, device, dtype, activations, rule, progress)
    Inheritance.from_map(layout).attach(model)
    make_saveable(model)
    return model


def assemble(
    layout: TransformersMap,
    chosen: Collection[str],
    device: torch.device,
    dtype: torch.dtype | None,
    activations: str = "auto",
    rule: str = "even",
    progress: Progress = silent,
) -> nn.Module:
    """The checkpoint's model with the `chosen` entries in MXFP4, and the others dense."""
    dtype = dtype or layout.checkpoint.dtype
    model, empty = skeleton.build(layout, chosen, dtype)
    stage = "Quantizing" if chosen and not layout.checkpoint.scheme.has_mxfp4 else "Loading"
    packed = partial(_layer, device=device, dtype=dtype, activations=activations, rule=rule)

    def dense(matrix: Matrix, bias: Tensor | None) -> nn.Module:
        return modules.dense_linear(matrix.read().to(dtype), bias)

    for done, entry in enumerate(heap.trimming(empty), 1):
        layers: dict[tuple[range, int], nn.Module] = {}  # tied modules become one
        biases = [model.get_submodule(slot.path).bias for slot in entry.slots]
        for (path, rows), bias in zip(entry.slots, biases, strict=True):
            matrix = replace(entry.matrix, rows=entry.matrix.rows[rows.start : rows.stop])
            if (key := (rows, id(bias))) not in layers:
                layers[key] = (packed if entry.name in chosen else dense)(matrix, bias)
            modules.replace_module(model, path, layers[key])
        progress(stage, done, len(empty))
    modules.share_transforms(model.to(device))
    return model


def _layer(
    matrix: Matrix,
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    activations: str,
    rule: str,
) -> MXFP4Linear:
    if matrix.scheme is None or not matrix.is_mxfp4:
        weight = quantize_matrix(matrix, rule, None, device)
    else:
        weight = matrix.read_mxfp4().to(device)
        if activations == "auto":
            activations = matrix.scheme.activations
            info_once(f"activations='auto' is {activations!r} where the checkpoint says so")
    transform = matrix.read_transform()
    return MXFP4Linear(weight, bias, activations=activations, transform=transform, dtype=dtype)
