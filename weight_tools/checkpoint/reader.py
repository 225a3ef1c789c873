"""Sorts a checkpoint's tensors into layers' matrices and the rest, from its headers alone."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from weight_tools.checkpoint import names
from weight_tools.checkpoint.files import Files, Location, open_files
from weight_tools.checkpoint.formats import read_scheme
from weight_tools.checkpoint.matrices import Matrix, fp8_tile
from weight_tools.checkpoint.scheme import LayerScheme, unsupported
from weight_tools.checkpoint.tensors import LazyTensor, StoredTensor
from weight_tools.codec import BLOCK

MAX_EXPERTS = 4096

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_WEIGHT = re.compile(r"(?P<layer>.+)\.weight(_packed)?$")
_STACK = re.compile(
    r"(?P<layer>(?P<experts>.*\bexperts)\.(?P<part>(gate_up|gate|up|down)_proj))"
    r"(_blocks|\.weight|\.weight_packed)?$"
)
_SCALES = (".weight_scale", ".weight_scale_inv", "_scales", "_scale", "_scale_inv")
_FOREIGN = {
    "qweight": "GPTQ or AWQ integer weights",
    "weight_global_scale": "NVFP4 weights",
    "weight_scale_2": "NVFP4 weights",
    "weight_zero_point": "weights with zero points",
    "weight_g_idx": "reordered weight groups",
}
# These models' Conv1D layers are linear layers that store [K, N].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


class Checkpoint:
    """`matrices` holds every two-dimensional weight, and stacked experts one by one."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.tensors = dict(sorted(files.tensors.items(), key=lambda item: _in_order(item[0])))
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.scheme = read_scheme(self.setting("quantization_config"), shapes)
        self.dtype = self._model_dtype()
        self.dropped = [name for name in self.tensors if self.scheme.is_bookkeeping(name)]
        self._conv1d = self._has_conv1d()
        self.matrices: dict[str, Matrix] = {}
        for name in self.tensors:
            if foreign := _FOREIGN.get(name.rpartition(".")[2]):
                raise unsupported(f"{foreign} ({name})")
        dropped = set(self.dropped)
        for name, tensor in self.tensors.items():
            if name not in dropped and tensor.nbytes:
                self.matrices.update((matrix.name, matrix) for matrix in self._find(tensor))
        self._refuse_unread_quantization()

    @classmethod
    def open(cls, model: Location, weights: bool = True) -> "Checkpoint":
        return cls(open_files(model, weights))

    def setting(self, key: str) -> Any:
        """A value of the config, which multimodal models keep under `text_config`."""
        for config in self.files.config, self.files.config.get("text_config"):
            if isinstance(config, dict) and config.get(key) is not None:
                return config[key]
        return None

    def remainder(self, taken: Collection[str]) -> dict[str, StoredTensor | LazyTensor]:
        """The tensors that an unquantized model would hold besides the weights of `taken`."""
        cut = {m.stack for m in self.matrices.values() if m.name in taken or m.scheme}
        rest: dict[str, StoredTensor | LazyTensor] = {}
        used = set(self.dropped)
        for name, matrix in self.matrices.items():
            if not (name in taken or matrix.scheme or (matrix.stack and matrix.stack in cut)):
                continue
            used.update(part.name for part in _parts(matrix))
            if name not in taken:
                rest[f"{name}.weight"] = LazyTensor(matrix.dtype, (matrix.n, matrix.k), matrix.read)
            if bias := matrix.stack_bias:
                rest[f"{name}.bias"] = LazyTensor(bias.dtype, (matrix.n,), matrix.read_bias)
        return {name: t for name, t in self.tensors.items() if name not in used} | rest

    def _model_dtype(self) -> torch.dtype:
        declared = str(self.setting("dtype") or self.setting("torch_dtype"))
        floats = [t for t in self.tensors.values() if t.dtype in _FLOATS and "scale" not in t.name]
        usual = max(floats, key=lambda tensor: tensor.nbytes).dtype if floats else torch.bfloat16
        return next((dtype for dtype in _FLOATS if str(dtype) == f"torch.{declared}"), usual)

    def _has_conv1d(self) -> bool:
        """Known by the model's type or, in a derived model, by a bias as long as a stored row."""
        for name, weight in self.tensors.items():
            layer = name.removesuffix(".weight")
            bias = self.tensors.get(f"{layer}.bias")
            candidate = layer.endswith(_CONV1D_LAYERS) and weight.dtype in _FLOATS
            if candidate and bias and bias.shape == weight.shape[1:] != weight.shape[:1]:
                return True
        return self.setting("model_type") in _CONV1D_MODELS

    def _find(self, tensor: StoredTensor) -> Iterator[Matrix]:
        if (stack := _STACK.match(tensor.name)) and len(tensor.shape) >= 3:
            yield from self._unstack(tensor, stack["layer"], stack["experts"], stack["part"])
        elif (weight := _WEIGHT.match(tensor.name)) and len(tensor.shape) == 2:
            layer = weight["layer"]
            transposed = self._conv1d and layer.endswith(_CONV1D_LAYERS)
            matrix = self._matrix(layer, tensor, self._beside(layer, _SCALES), transposed)
            if names.EXPERT.match(layer) and layer.endswith(".gate_up_proj"):
                bias = self.tensors.get(f"{layer}.bias")
                yield from self._split(replace(matrix, stack=layer, stack_bias=bias))
            else:
                yield matrix

    def _unstack(
        self, stack: StoredTensor, layer: str, experts: str, part: str
    ) -> Iterator[Matrix]:
        scale, bias = self._beside(layer, _SCALES), self._beside(layer, ("_bias", ".bias"))
        count, rows, *row = stack.shape
        if count > MAX_EXPERTS:
            raise ValueError(f"{layer} has {count} experts, more than the limit of {MAX_EXPERTS}")
        stack = replace(stack, shape=(count, rows, math.prod(row)))  # gpt-oss has a blocks axis
        transposed = stack.dtype != torch.uint8 and self._stack_is_transposed(experts)
        if transposed is None:
            return
        if any(other and other.shape[:1] != (count,) for other in (scale, bias)):
            raise ValueError(f"the scales or biases of {layer} are not one for each expert")
        for index in range(count):
            name = f"{experts}.{index}.{part}"
            matrix = self._matrix(
                name, stack.select(index), scale and scale.select(index), transposed
            )
            matrix = replace(matrix, stack=experts, stack_bias=bias and bias.select(index))
            yield from self._split(matrix) if part == "gate_up_proj" else [matrix]

    def _stack_is_transposed(self, experts: str) -> bool | None:
        """Whether the experts are [E, K, N]; None when their shapes do not tell."""
        down, gate_up = (
            self._beside(f"{experts}.{part}_proj", ("", ".weight")) for part in ("down", "gate_up")
        )
        if down is None or len(down.shape) != 3:
            return None
        count, a, b = down.shape
        if gate_up is not None:
            plain, transposed = (count, 2 * b, a), (count, b, 2 * a)
            return gate_up.shape == transposed if gate_up.shape in (plain, transposed) else None
        hidden = self.setting("hidden_size")
        return hidden == b if a != b and hidden in (a, b) else None

    def _split(self, gate_up: Matrix) -> Iterator[Matrix]:
        rows, half = gate_up.rows, gate_up.n // 2
        if gate_up.n % 2 or (gate_up.stack_bias and gate_up.stack_bias.shape != (gate_up.n,)):
            raise ValueError(f"{gate_up.name} does not divide into a gate and an up projection")
        interleaved = self.setting("model_type") == "gpt_oss"
        halves = (rows[0::2], rows[1::2]) if interleaved else (rows[:half], rows[half:])
        for part, own in zip(names.FUSED["gate_up_proj"], halves, strict=True):
            yield replace(gate_up, name=gate_up.name.removesuffix("gate_up_proj") + part, rows=own)

    def _beside(self, layer: str, suffixes: tuple[str, ...]) -> StoredTensor | None:
        return next(filter(None, (self.tensors.get(layer + end) for end in suffixes)), None)

    def _matrix(
        self, name: str, stored: StoredTensor, scale: StoredTensor | None, transposed: bool
    ) -> Matrix:
        is_linear = names.is_linear(name) or names.reason_to_keep(name) == names.HEAD
        declared = self.scheme.layer(name) if is_linear or stored.dtype not in _FLOATS else None
        if stored.dtype in _FLOATS:
            if declared and (declared.transform or (scale and declared.weights == "mxfp4")):
                raise unsupported(f"a transform or scales on the unpacked weight of {name}")
            rows = range(stored.shape[transposed])
            return Matrix(name, stored, stored.dtype, rows, transposed=transposed)
        if scale is None:
            raise ValueError(f"{stored.name} is {stored.dtype}, and its scales are missing")
        if stored.dtype in _FP8:
            scheme = LayerScheme("fp8", tile=declared.tile if declared else None)
            if fp8_tile(stored.shape, scale.shape, scheme.tile) is None:
                raise _misfit(scale, stored)
            rows = range(stored.shape[transposed])
            return Matrix(name, stored, self.dtype, rows, scheme, scale, transposed=transposed)
        if stored.dtype != torch.uint8 or declared is None or declared.weights != "mxfp4":
            raise unsupported(
                f"{stored.dtype} weights ({name}) that its config does not call MXFP4"
            )
        n, k = stored.shape[0], stored.shape[1] * 2
        is_e8m0 = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if k % BLOCK or scale.shape != (n, k // BLOCK) or not is_e8m0:
            raise _misfit(scale, stored)
        transform = self._transform_tensor(name, declared, k)
        return Matrix(name, stored, self.dtype, range(n), declared, scale, transform)

    def _transform_tensor(self, name: str, scheme: LayerScheme, k: int) -> StoredTensor | None:
        if (transform := scheme.transform) is None:
            return None
        size = transform.size
        if k % size:
            raise ValueError(
                f"{name} has K={k}, which its transform's blocks of {size} do not divide"
            )
        if transform.tensor is None:
            return None
        shape = (k // size, size, size) if transform.kind == "per_block" else (size, size)
        tensor = self.tensors.get(f"{name}.{transform.tensor}")
        if tensor is None or tensor.shape != shape:
            raise ValueError(f"{name}.{transform.tensor} is missing, or is not {list(shape)}")
        return tensor

    def _refuse_unread_quantization(self) -> None:
        """Passing over a transform or a quantized tensor would change the model in silence."""
        transformed = any(m.scheme and m.scheme.transform for m in self.matrices.values())
        if self.scheme.declares_transform and not transformed:
            raise ValueError(
                "config.json declares a transform whose targets match no layer: correct them"
            )
        for name, tensor in self.remainder(()).items():
            packed = tensor.dtype == torch.uint8 and name.endswith(("weight", "_packed", "_blocks"))
            if packed or tensor.dtype in _FP8 or name.endswith(".input_transform"):
                raise unsupported(f"a quantized tensor of an unknown arrangement ({name})")


def _parts(matrix: Matrix) -> Iterator[StoredTensor]:
    return filter(None, (matrix.stored, matrix.scale, matrix.transform_tensor, matrix.stack_bias))


def _misfit(scale: StoredTensor, weight: StoredTensor) -> ValueError:
    return ValueError(
        f"{scale.name} ({scale.dtype} {list(scale.shape)}) does not fit {weight.name} "
        f"({weight.dtype} {list(weight.shape)}) in the format that config.json declares"
    )


def _in_order(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
