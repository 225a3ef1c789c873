"""How a checkpoint stores each of its model's tensors, from the headers alone."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from weight_tools.checkpoint.files import CONFIG, Files, Location, open_files
from weight_tools.checkpoint.formats import read_scheme
from weight_tools.checkpoint.matrices import Matrix, fp8_tile
from weight_tools.checkpoint.scheme import LayerScheme, declared_dtype, unsupported
from weight_tools.checkpoint.tensors import StoredTensor
from weight_tools.codec import BLOCK

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_SCALES = ("_scale", "_scale_inv", "_scales")
_TRANSFORMS = (".input_transform", ".input_rotation")
_FOREIGN = {
    "qweight": "GPTQ or AWQ integer weights",
    "weight_global_scale": "NVFP4 weights",
    "weight_scale_2": "NVFP4 weights",
    "weight_zero_point": "weights with zero points",
    "weight_g_idx": "reordered weight groups",
}


@dataclass(frozen=True)
class Weight:
    """One tensor of the unquantized model, and the stored tensors that stand for it."""

    key: str  # its name in an unquantized checkpoint
    values: StoredTensor  # or codes
    scale: StoredTensor | None = None
    transform: StoredTensor | None = None

    @property
    def storage(self) -> Literal["mxfp4", "fp8"] | None:
        if self.scale is None:
            return None
        return "mxfp4" if self.values.dtype == torch.uint8 else "fp8"

    @property
    def shape(self) -> tuple[int, ...]:
        """In MXFP4 it is [..., N, K], whichever way round the model holds it."""
        shape = self.values.shape
        return (*shape[:-1], shape[-1] * 2) if self.storage == "mxfp4" else shape

    @property
    def parts(self) -> list[StoredTensor]:
        return [part for part in (self.values, self.scale, self.transform) if part]

    def select(self, index: int) -> "Weight":
        """One matrix of a stack."""
        return Weight(self.key, self.values.select(index), self.scale and self.scale.select(index))


class Checkpoint:
    """`weights` holds every stored tensor exactly once, alone or as a part of a quantized one."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.tensors = dict(sorted(files.tensors.items(), key=lambda item: in_order(item[0])))
        self.quantization = self.setting("quantization_config") or files.quantization
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.scheme = read_scheme(self.quantization, shapes)
        self.dtype = self._model_dtype()
        for name in self.tensors:
            if foreign := _FOREIGN.get(name.rpartition(".")[2]):
                raise unsupported(f"{foreign} ({name})")
        self.weights = self._group()
        self._require_rows_in_order()
        self.is_quantized = any(weight.storage for weight in self.weights.values())
        if self.tensors and self.scheme.groups and not self.is_quantized:
            raise ValueError(
                f"{CONFIG} declares {self.scheme.method} weights, but no tensor is quantized: "
                "if the model was saved unquantized, delete its quantization_config"
            )

    @classmethod
    def open(cls, model: Location, weights: bool = True) -> "Checkpoint":
        return cls(open_files(model, weights))

    def setting(self, key: str) -> Any:
        """A value of the config, which multimodal models keep under `text_config`."""
        for config in self.files.config, self.files.config.get("text_config"):
            if isinstance(config, dict) and config.get(key) is not None:
                return config[key]
        return None

    def matrix(self, weight: Weight, names: Sequence[str], transposed: bool = False) -> Matrix:
        """A two-dimensional `weight`. The config may know its layer by any of `names`."""
        name, stored, scale = names[0], weight.values, weight.scale
        if weight.storage is None or scale is None:
            rows = range(stored.shape[transposed])
            return Matrix(name, stored, stored.dtype, rows, transposed=transposed)
        scheme = self.scheme.stored_as(weight.storage, names)
        if weight.storage == "fp8":
            if fp8_tile(stored.shape, scale.shape, scheme.tile) is None:
                raise _misfit(scale, stored)
            rows = range(stored.shape[transposed])
            return Matrix(name, stored, self.dtype, rows, scheme, scale, transposed=transposed)
        n, k = weight.shape
        is_e8m0 = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if k % BLOCK or scale.shape != (n, k // BLOCK) or not is_e8m0:
            raise _misfit(scale, stored)
        _require_transform(name, scheme, weight.transform, k)
        transform = weight.transform
        return Matrix(name, stored, self.dtype, range(n), scheme, scale, transform, transposed)

    def _model_dtype(self) -> torch.dtype:
        declared = declared_dtype(self.files.config)
        floats = [t for t in self.tensors.values() if t.dtype in _FLOATS and "scale" not in t.name]
        usual = max(floats, key=lambda tensor: tensor.nbytes).dtype if floats else torch.bfloat16
        return next((dtype for dtype in _FLOATS if str(dtype) == f"torch.{declared}"), usual)

    def _require_rows_in_order(self) -> None:
        """Servers sort MiMo-V2's rows only while they are FP8, and would misread our values."""
        if self.setting("attention_projection_layout") != "fused_qkv":
            return
        for key, weight in self.weights.items():
            if weight.storage == "fp8" and key.endswith(".qkv_proj.weight"):
                raise ValueError(
                    f"{key} holds q, k and v in FP8, already dealt out to ranks, which is not "
                    "supported: start from a checkpoint that has q_proj, k_proj and v_proj apart"
                )

    def _group(self) -> dict[str, Weight]:
        quantized = {weight.values.name: weight for weight in self._quantized()}
        parts = {part.name for weight in quantized.values() for part in weight.parts}
        weights: dict[str, Weight] = {}
        for name, tensor in self.tensors.items():
            if name in parts and name not in quantized:
                continue
            if name.endswith((*_TRANSFORMS, ".weight_scale", ".weight_scale_inv")):
                raise ValueError(
                    f"{name} belongs to a quantized weight, which the checkpoint lacks or holds "
                    "in a form that is not supported"
                )
            weight = quantized.get(name) or Weight(name, tensor)
            if weights.setdefault(weight.key, weight) is not weight:
                raise ValueError(f"the checkpoint holds {weight.key} both packed and unpacked")
        return weights

    def _quantized(self) -> Iterator[Weight]:
        for name, tensor in self.tensors.items():
            is_codes = tensor.dtype == torch.uint8 and name.endswith(("weight", "_blocks"))
            if not (is_codes or tensor.dtype in _FP8 or name.endswith(".weight_packed")):
                continue
            key = unpacked_name(name)
            if (scale := self._beside(key, _SCALES)) is None:
                raise ValueError(f"{name} is {tensor.dtype}, and its scales are missing")
            if name.endswith("_blocks") and len(shape := tensor.shape) > 2:
                tensor = replace(tensor, shape=(*shape[:-2], math.prod(shape[-2:])))
            is_matrix = len(tensor.shape) == 2 and key.endswith(".weight")
            is_stack = len(tensor.shape) == 3 and scale.shape[:1] == tensor.shape[:1]
            is_known = tensor.dtype in (torch.uint8, *_FP8) and tensor.nbytes
            if not (is_known and (is_matrix or is_stack)):
                raise unknown_arrangement(name)
            can_transform = is_matrix and tensor.dtype == torch.uint8
            transform = self._beside(key.removesuffix(".weight"), _TRANSFORMS)
            yield Weight(key, tensor, scale, transform if can_transform else None)

    def _beside(self, stem: str, suffixes: tuple[str, ...]) -> StoredTensor | None:
        return next(filter(None, (self.tensors.get(stem + end) for end in suffixes)), None)


def unpacked_name(name: str) -> str:
    return name.removesuffix("_packed").removesuffix("_blocks")


def unknown_arrangement(name: str) -> ValueError:
    return unsupported(f"a quantized tensor of an unknown arrangement ({name})")


def _require_transform(name: str, scheme: LayerScheme, tensor: StoredTensor | None, k: int) -> None:
    transform = scheme.transform
    if transform and k % transform.size:
        raise ValueError(
            f"{name} has K={k}, which its transform's blocks of {transform.size} do not divide"
        )
    if transform is None or transform.tensor is None:
        if tensor:
            raise ValueError(f"{tensor.name} is a transform that {CONFIG} does not declare")
        return
    size = transform.size
    shape = (k // size, size, size) if transform.kind == "per_block" else (size, size)
    if tensor is None or tensor.shape != shape:
        raise ValueError(f"{name}.{transform.tensor} is missing, or is not {list(shape)}")


def _misfit(scale: StoredTensor, weight: StoredTensor) -> ValueError:
    return ValueError(
        f"{scale.name} ({scale.dtype} {list(scale.shape)}) does not fit {weight.name} "
        f"({weight.dtype} {list(weight.shape)}) in the format that {CONFIG} declares"
    )


def in_order(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
