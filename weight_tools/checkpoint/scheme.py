"""What a checkpoint's `quantization_config` says about each layer, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from weight_tools.transforms import MAX_BLOCK, hadamard

# The key of our record inside `quantization_config`, and the newest version we read and write.
RECORD = "mxfp4_linear"
FORMAT_VERSION = 1

_BOOKKEEPING = re.compile(
    r"[._]((input|activation|output|prob|prob_output)_scale|[qkv]_zero_point|weight_shape)$"
)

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


@dataclass(frozen=True)
class Contents:
    """What a `quantization_config` that is being written must describe."""

    layers: Mapping[str, LayerScheme]  # under each name that a loader may know them by
    unquantized: Sequence[str]
    stock_can_load: bool = True  # whether plain transformers would get the same model
    kv_cache: dict[str, Any] | None = None
    servers_skip_experts: bool = False  # as plain vLLM would, without a word


class Scheme(ABC):
    """A checkpoint's format. Its methods take all the names by which a layer may be listed."""

    method: str
    groups: Collection[LayerScheme] = ()  # each kind of quantized layer that it declares
    declares_transform: bool = False
    kv_cache: dict[str, Any] | None = None  # compressed-tensors' `kv_cache_scheme`

    @property
    def has_mxfp4(self) -> bool:
        return any(group.weights == "mxfp4" for group in self.groups)

    @abstractmethod
    def declared(self, names: Sequence[str]) -> LayerScheme | None:
        """What the config's lists say of a layer, its transform apart."""

    def transform(self, names: Sequence[str]) -> InputTransform | None:
        return None

    def stored_as(self, weights: Literal["mxfp4", "fp8"], names: Sequence[str]) -> LayerScheme:
        """The scheme of a layer whose header shows `weights`, which no list can overrule."""
        scheme = self.declared(names)
        if scheme is None or scheme.weights != weights:
            fitting = {group for group in self.groups if group.weights == weights}
            if len(fitting) != 1 and weights == "mxfp4":
                raise unsupported(
                    f"packed weights ({names[0]}) that its config does not call MXFP4"
                )
            scheme = fitting.pop() if len(fitting) == 1 else LayerScheme("fp8")
        transform = self.transform(names)
        if transform and weights != "mxfp4":
            raise unsupported(f"an input transform on {names[0]}, whose weight is not MXFP4")
        return replace(scheme, transform=transform) if transform else scheme

    def is_bookkeeping(self, tensor: str) -> bool:
        """Whether `tensor` only serves the writer's own runtime, so that a loader drops it."""
        return _BOOKKEEPING.search(tensor) is not None


class Unquantized(Scheme):
    method = "none"

    def declared(self, names: Sequence[str]) -> None:
        return None


def declared_activations(numbers: str | None) -> str:
    """Our `activations` for inputs that a config describes as `numbers`."""
    # MXFP8 stands in for FP8 with coarser scales, of which it is a refinement.
    known = {None: "bf16", "MXFP4": "mxfp4", "FP8": "mxfp8"}
    if numbers not in known:
        raise unsupported(f"{numbers} activations")
    return known[numbers]


def declared_dtype(config: Mapping[str, Any]) -> str | None:
    """The model's own dtype. Our record has it where the config names one for other tools' sake."""
    quantization = config.get("quantization_config")
    record = quantization.get(RECORD) if isinstance(quantization, dict) else None
    parts = [part for part in (record, config, config.get("text_config")) if isinstance(part, dict)]
    found = (part.get(key) for key in ("dtype", "torch_dtype") for part in parts)
    return next(map(str, filter(None, found)), None)


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint uses {what}, which is not supported: "
        "start from the model's bf16, fp16, FP8 or plain MXFP4 checkpoint"
    )
