"""Loads any supported checkpoint into `MXFP4Linear` layers, one layer at a time."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from mxfp4_linear import backends
from mxfp4_linear.integrations.devices import usable_device
from mxfp4_linear.integrations.transformers import heap, modules
from mxfp4_linear.integrations.transformers.saving import make_saveable
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.notices import info_once, logger
from mxfp4_linear.planning.devices import resolve_activations
from weight_tools.checkpoint.files import Location
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.quantizing import quantize_matrix
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.selection import select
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
    checkpoint = Checkpoint.open(name_or_folder)
    selection = select(checkpoint, ignore)
    for note in selection.notes:
        logger.warning(note)
    for name, reason in selection.kept.items():
        logger.debug("%s stays unquantized: %s", name, reason)
    model = assemble(checkpoint, selection.chosen, device, dtype, activations, rule, progress)
    make_saveable(model)
    return model


def assemble(
    checkpoint: Checkpoint,
    chosen: Mapping[str, Matrix],
    device: torch.device,
    dtype: torch.dtype | None,
    activations: str = "auto",
    rule: str = "even",
    progress: Progress = silent,
) -> nn.Module:
    """The checkpoint's model with the `chosen` matrices in MXFP4, and the others dense."""
    skeleton = Skeleton(checkpoint, dtype or checkpoint.dtype)
    if blocked := [name for name in chosen if name in skeleton.obstacles]:
        message = "%d layers are loaded unquantized, such as %s: %s"
        logger.warning(message, len(blocked), blocked[0], skeleton.obstacles[blocked[0]])
    model, empty = skeleton.build(chosen)
    stage = "Quantizing" if chosen and not checkpoint.scheme.has_mxfp4 else "Loading"
    for done, name in enumerate(heap.trimming(empty), 1):
        matrix, path = checkpoint.matrices[name], skeleton.paths[name]
        bias = getattr(model.get_submodule(path), "bias", None)
        if name in chosen:
            layer: nn.Module = _layer(matrix, bias, device, activations, rule)
        else:
            layer = modules.dense_linear(matrix.read().to(skeleton.dtype), bias)
        modules.replace_module(model, path, layer)
        progress(stage, done, len(empty))
    modules.share_transforms(model.to(device))
    return model


def _layer(
    matrix: Matrix, bias: Tensor | None, device: torch.device, activations: str, rule: str
) -> MXFP4Linear:
    if matrix.scheme is None or not matrix.is_mxfp4:
        weight = quantize_matrix(matrix, rule, None, device)
    else:
        weight = matrix.read_mxfp4().to(device)
        if activations == "auto":
            activations = matrix.scheme.activations
            info_once(f"activations='auto' is {activations!r} where the checkpoint says so")
    return MXFP4Linear(weight, bias, activations=activations, transform=matrix.read_transform())
