"""AMD Quark's `quantization_config`, read and written."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, PositiveInt

from weight_tools.checkpoint.scheme import (
    Contents,
    InputTransform,
    LayerScheme,
    Scheme,
    Shapes,
    declared_activations,
    unsupported,
)
from weight_tools.codec import BLOCK
from weight_tools.patterns import NameMap, NameSet

_ROTATION = ".input_rotation"


class _Numbers(BaseModel):
    dtype: str
    qscheme: str | None = None
    group_size: int | None = None
    scale_format: str | None = None
    block_size: tuple[PositiveInt, PositiveInt] | None = None


class _Layer(BaseModel):
    # A list is a two-stage scheme, in which the scales are quantized in turn.
    weight: _Numbers | list[_Numbers] | None = None
    input_tensors: _Numbers | list[_Numbers] | None = None


class _Export(BaseModel):
    weight_format: str = "real_quantized"


class _Algorithm(BaseModel):
    name: str | None = None


class _Config(BaseModel):
    global_quant_config: _Layer
    layer_quant_config: dict[str, _Layer] | None = None
    layer_type_quant_config: dict[str, _Layer] | None = None
    exclude: list[str] | None = None
    export: _Export = _Export()
    algo_config: list[_Algorithm] | _Algorithm | None = None


class Quark(Scheme):
    method = "quark"

    def __init__(self, config: dict[str, Any], shapes: Shapes | None) -> None:
        parsed = _Config.model_validate(config)
        if parsed.export.weight_format != "real_quantized":
            raise unsupported(f"Quark's weight format {parsed.export.weight_format!r}")
        self._exclude = NameSet(parsed.exclude or ())
        by_type = parsed.layer_type_quant_config or {}
        self._default = _layer_scheme(by_type.get("Linear", parsed.global_quant_config))
        overrides = {
            pattern: _layer_scheme(layer)
            for pattern, layer in (parsed.layer_quant_config or {}).items()
        }
        self._overrides = NameMap(overrides)
        self.groups = [scheme for scheme in (self._default, *overrides.values()) if scheme]
        self._rotations = _rotations(parsed, shapes)

    def declared(self, names: Sequence[str]) -> LayerScheme | None:
        return None if self._exclude.has(names) else self._overrides.get(names, self._default)

    def transform(self, names: Sequence[str]) -> InputTransform | None:
        return self._rotations.get(names[0])


def _rotations(config: _Config, shapes: Shapes | None) -> dict[str, InputTransform]:
    listed = config.algo_config or []
    algorithms = listed if isinstance(listed, list) else [listed]
    if shapes is None and any(algorithm.name == "rotation" for algorithm in algorithms):
        raise ValueError("Quark's rotations can only be read together with the tensors' shapes")
    rotations = {}
    for name, shape in (shapes or {}).items():
        if "shared_input_rotation" in name or name.endswith(".input_prescale"):
            raise unsupported(f"Quark's shared rotations or input scaling ({name})")
        if name.endswith(_ROTATION):
            size = shape[-1] if shape else 0
            rotations[name.removesuffix(_ROTATION)] = InputTransform("rotation", size)
    return rotations


def _describe(numbers: _Numbers | list[_Numbers]) -> str:
    if isinstance(numbers, list):
        nvfp4 = any(stage.dtype == "fp4" and stage.group_size == 16 for stage in numbers)
        return "NVFP4" if nvfp4 else "two-stage " + "/".join(stage.dtype for stage in numbers)
    if (numbers.dtype, numbers.group_size, numbers.scale_format) == ("fp4", BLOCK, "e8m0"):
        return "MXFP4"
    return "FP8" if numbers.dtype in ("fp8_e4m3", "fp8_e5m2") else f"{numbers.dtype} (not MXFP4)"


def _layer_scheme(layer: _Layer) -> LayerScheme | None:
    if layer.weight is None:
        return None
    weights = _describe(layer.weight)
    if isinstance(layer.weight, _Numbers) and weights == "FP8":
        if layer.weight.qscheme == "per_group":
            raise unsupported("FP8 weights in groups (MXFP8)")
        return LayerScheme("fp8", tile=layer.weight.block_size)
    if weights != "MXFP4":
        raise unsupported(f"{weights} weights")
    inputs = _describe(layer.input_tensors) if layer.input_tensors else None
    return LayerScheme("mxfp4", declared_activations(inputs))


def write_config(contents: Contents) -> dict[str, Any]:
    layers = contents.layers
    if contents.kv_cache and contents.kv_cache.get("strategy") != "tensor":
        raise ValueError("Quark's format cannot hold KV-cache scales by head: use the default")
    [(usual, _)] = Counter(scheme.activations for scheme in layers.values()).most_common(1)
    return {
        "quant_method": Quark.method,
        "quant_mode": "eager_mode",
        "version": "0.13",
        "global_quant_config": _layer(usual),
        "layer_quant_config": {
            name: _layer(scheme.activations)
            for name, scheme in layers.items()
            if scheme.activations != usual
        },
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "softmax_quant_spec": None,
        "algo_config": None,
        "exclude": list(contents.unquantized),
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }


def _layer(activations: str) -> dict[str, Any]:
    element = {"mxfp4": "fp4", "mxfp8": "fp8_e4m3"}.get(activations)
    return {
        "weight": _numbers("fp4", dynamic=False),
        "input_tensors": element and _numbers(element, dynamic=True),
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }


def _numbers(dtype: str, dynamic: bool) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "is_dynamic": dynamic,
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": BLOCK,
        "symmetric": None,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0",
        "scale_calculation_mode": "even",
        "mx_element_dtype": None,
        "observer_cls": "PerBlockMXObserver",
        "is_scale_quant": False,
    }
