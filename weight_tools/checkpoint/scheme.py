"""What a checkpoint's `quantization_config` says about each layer, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from weight_tools.transforms import MAX_BLOCK, hadamard

# The key of our record inside `quantization_config`, and the newest version we read and write.
RECORD = "mxfp4_linear"
FORMAT_VERSION = 1

_BOOKKEEPING = re.compile(r"\.((input|output|prob|q|k|v|kv)_scale|weight_shape)$")

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class InputTransform:
    """The block transform that a layer's inputs need; its stored weight already has the inverse.

    hadamard: Sylvester's matrix, not read from the checkpoint. rotation: Quark's [size, size]
    tensor. per_block: our [K / size, size, size] tensor.
    """

    kind: Literal["hadamard", "rotation", "per_block"]
    size: int

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_BLOCK or self.size & (self.size - 1):
            raise unsupported(
                f"a {self.kind} transform of size {self.size} (not a power of two "
                f"up to {MAX_BLOCK})"
            )

    @property
    def tensor(self) -> str | None:
        """The name, under the layer, of the tensor that holds the matrices."""
        return {"rotation": "input_rotation", "per_block": "input_transform"}.get(self.kind)

    def matrices(self, stored: Tensor | None) -> Tensor:
        """The layer's `transform`, given the contents of `tensor`."""
        if stored is None:
            return hadamard(self.size)
        if self.kind == "per_block":
            return stored
        # Quark computes x @ R, and stores a Hadamard matrix as unnormalised integers.
        norm = 1 if stored.is_floating_point() else self.size**0.5
        return (stored.double().T / norm).float().contiguous()


@dataclass(frozen=True)
class LayerScheme:
    """How one quantized layer is stored, and the activations it was made for."""

    weights: Literal["mxfp4", "fp8"]
    activations: str = "auto"  # FP8 layers declare none
    codes: str = "weight"  # the tensor's name under the layer; the scales are `weight_scale`
    transform: InputTransform | None = None
    tile: tuple[int, int] | None = None  # of FP8 weights that have one scale for each tile


class Scheme(ABC):
    """A checkpoint's format."""

    method: str
    has_mxfp4: bool = False
    declares_transform: bool = False

    @abstractmethod
    def layer(self, name: str) -> LayerScheme | None:
        """The scheme of the linear layer that the checkpoint calls `name`; None if unquantized."""

    def is_bookkeeping(self, tensor: str) -> bool:
        """Whether `tensor` only serves the writer's own runtime, so that a loader drops it."""
        return _BOOKKEEPING.search(tensor) is not None


class Unquantized(Scheme):
    method = "none"

    def layer(self, name: str) -> None:
        return None

    def is_bookkeeping(self, tensor: str) -> bool:
        return False


def declared_activations(numbers: str | None) -> str:
    """Our `activations` for inputs that a config describes as `numbers`."""
    # MXFP8 stands in for FP8 with coarser scales, of which it is a refinement.
    known = {None: "bf16", "MXFP4": "mxfp4", "FP8": "mxfp8"}
    if numbers not in known:
        raise unsupported(f"{numbers} activations")
    return known[numbers]


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint uses {what}, which is not supported: "
        "start from the model's bf16, fp16, FP8 or plain MXFP4 checkpoint"
    )
