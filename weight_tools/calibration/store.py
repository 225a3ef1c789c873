"""One decoder layer's results on disk, so that memory stays flat and a conversion can resume."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from weight_tools.calibration.choice import Fitted
from weight_tools.checkpoint.matrices import Matrix
from weight_tools.checkpoint.scheme import InputTransform, LayerScheme
from weight_tools.checkpoint.tensors import read_header
from weight_tools.codec import BLOCK
from weight_tools.durable import write_whole


def store(path: Path, fitted: Mapping[str, Fitted]) -> None:
    tensors = {}
    for name, result in fitted.items():
        if isinstance(result.weight, Tensor):
            tensors[f"{name}.weight"] = result.weight
        else:
            tensors[f"{name}.codes"] = result.weight.codes
            tensors[f"{name}.scales"] = result.weight.scales
        tensors[f"{name}.error"] = torch.tensor(result.error, dtype=torch.float64)
        if result.transform is not None:
            tensors[f"{name}.transform"] = result.transform
    content = save({key: t.cpu().contiguous().clone() for key, t in tensors.items()})
    write_whole(path, content, path.with_suffix(".part"))


def recall(path: Path, activations: Mapping[str, str | None]) -> dict[str, tuple[Matrix, float]]:
    """Each stored matrix, to be read when it is needed, and its error."""
    tensors, found = read_header(path), {}
    for name, chosen in activations.items():
        error = tensors[f"{name}.error"].read().item()
        if chosen is None:
            dense = tensors[f"{name}.weight"]
            found[name] = Matrix(name, dense, dense.dtype, range(dense.shape[0])), error
            continue
        codes, matrices = tensors[f"{name}.codes"], tensors.get(f"{name}.transform")
        per_block = matrices if matrices and len(matrices.shape) == 3 else None
        kind = InputTransform("per_block" if per_block else "hadamard", BLOCK)
        scheme = LayerScheme("mxfp4", chosen, transform=kind if matrices else None)
        scales = tensors[f"{name}.scales"]
        matrix = Matrix(
            name, codes, torch.float32, range(codes.shape[0]), scheme, scales, per_block
        )
        found[name] = matrix, error
    return found
