"""compressed-tensors' `quantization_config`, read and written.

Its own package takes seconds to import and cannot express per-block transforms, so the few
fields that matter are declared here; the tests hold what we write to its schema.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, PositiveInt

from weight_tools.checkpoint.scheme import (
    Contents,
    InputTransform,
    LayerScheme,
    Scheme,
    declared_activations,
    unsupported,
)
from weight_tools.codec import BLOCK
from weight_tools.patterns import NameMap, NameSet

CODES = "weight_packed"
PLAIN_FORMAT = "mxfp4-pack-quantized"
# Stock tools validate the format's name, so they refuse these weights instead of misreading them.
PER_BLOCK_FORMAT = "mxfp4-per-block-transform-v1"
# transformers validates a checkpoint's status, and prints a wrong one; vLLM does not read it. So
# this stops the first where it would skip a transform or make up weights, and lets the second load.
_GUARD = "compressed: use mxfp4_linear.load_model"
# vLLM refuses, and prints, a key that it does not know in a group's `weights`.
SERVER_GUARD = "serve with --quantization mxfp4_linear"
HADAMARD_TENSOR = "v_input.weight"
_BAKED_IN = ("weight_input", "weight_output")


class _Numbers(BaseModel):
    num_bits: int = 8
    type: str = "int"
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    symmetric: bool = True

    def describe(self) -> str:
        name = f"{self.type}{self.num_bits}"
        if name == "float4":
            return {BLOCK: "MXFP4", 16: "NVFP4"}.get(self.group_size or 0, "FP4")
        return "FP8" if name == "float8" else name


class _Group(BaseModel):
    targets: list[str]
    format: str | None = None
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None


class _Application(BaseModel):
    targets: list[str]
    location: str
    ignore: list[str] = []


class _Transform(BaseModel):
    type: str
    apply: list[_Application] = []
    head_dim: int | None = None
    randomize: bool = False
    requires_grad: bool = False
    version: int = 1


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform] = {}


class _Config(BaseModel):
    config_groups: dict[str, _Group]
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: dict[str, Any] | None = None
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None


class CompressedTensors(Scheme):
    method = "compressed-tensors"

    def __init__(self, config: dict[str, Any]) -> None:
        parsed = _Config.model_validate(config)
        if (sparse := (parsed.sparsity_config or {}).get("format", "dense")) != "dense":
            raise unsupported(f"the sparse format {sparse!r}")
        if parsed.moe_sparsity_config:
            raise unsupported("experts that were pruned layer by layer (moe_sparsity_config)")
        self._ignore = NameSet(parsed.ignore or ())
        by_target: dict[str, LayerScheme] = {}
        for group in parsed.config_groups.values():
            scheme = _layer_scheme(group, group.format or parsed.format)
            by_target |= dict.fromkeys(group.targets, scheme)
        # compressed-tensors tries its expressions in alphabetical order, and the class last.
        self._by_name = NameMap[LayerScheme | None](dict(sorted(by_target.items())))
        self._default = by_target.get("Linear")
        self.groups, self.kv_cache = list(by_target.values()), parsed.kv_cache_scheme
        transforms = parsed.transform_config.config_groups if parsed.transform_config else {}
        self._transforms = [
            (NameSet(use.targets), NameSet(use.ignore), _input_transform(transform, use))
            for transform in transforms.values()
            for use in transform.apply
            if use.location not in _BAKED_IN
        ]
        self.declares_transform = bool(self._transforms)
        self._matrix_tensors = tuple(f".{name}_input.weight" for name in transforms)

    def declared(self, names: Sequence[str]) -> LayerScheme | None:
        return None if self._ignore.has(names) else self._by_name.get(names, self._default)

    def transform(self, names: Sequence[str]) -> InputTransform | None:
        found = [
            transform
            for targets, ignore, transform in self._transforms
            if targets.has([*names, "Linear"]) and not ignore.has(names)
        ]
        if len(found) > 1:
            raise unsupported(f"several input transforms on {names[0]}")
        return found[0] if found else None

    def is_bookkeeping(self, tensor: str) -> bool:
        return tensor.endswith(self._matrix_tensors) or super().is_bookkeeping(tensor)


def _layer_scheme(group: _Group, stored_as: str | None) -> LayerScheme:
    weights = group.weights.describe() if group.weights else "unquantized"
    if group.weights is None or weights not in ("MXFP4", "FP8"):
        raise unsupported(f"{weights} weights ({stored_as})")
    if not group.weights.symmetric or group.output_activations:
        raise unsupported("asymmetric weights or quantized outputs")
    if weights == "FP8":
        if group.weights.group_size not in (None, -1):
            raise unsupported(f"FP8 weights in groups of {group.weights.group_size} (MXFP8)")
        return LayerScheme("fp8", tile=group.weights.block_structure)
    if stored_as not in (PLAIN_FORMAT, PER_BLOCK_FORMAT):
        raise unsupported(f"MXFP4 weights stored as {stored_as!r}")
    inputs = group.input_activations.describe() if group.input_activations else None
    return LayerScheme("mxfp4", declared_activations(inputs), CODES)


def _input_transform(transform: _Transform, use: _Application) -> InputTransform:
    if use.location != "input":
        raise unsupported(f"a {transform.type!r} transform at {use.location!r}")
    if transform.type not in ("hadamard", "per-block") or transform.version != 1:
        raise unsupported(f"the transform {transform.type!r} (version {transform.version})")
    if transform.randomize or transform.requires_grad or transform.head_dim is None:
        raise unsupported(f"a randomized, trained or full-width {transform.type!r} transform")
    kind = transform.type
    return InputTransform("hadamard" if kind == "hadamard" else "per_block", transform.head_dim)


def write_config(contents: Contents) -> dict[str, Any]:
    layers, ignore = contents.layers, list(contents.unquantized)
    per_block = any(s.transform and s.transform.kind == "per_block" for s in layers.values())
    stored_as = PER_BLOCK_FORMAT if per_block else PLAIN_FORMAT
    guard = {SERVER_GUARD: True} if contents.servers_skip_experts else {}

    def targets(names: list[str]) -> list[str]:
        return ["Linear"] if len(names) == len(layers) else names

    groups = [
        {
            "format": stored_as,
            "targets": targets([name for name, s in layers.items() if s.activations == chosen]),
            "weights": _numbers(4, dynamic=False) | guard,
            "input_activations": {"mxfp4": _numbers(4), "mxfp8": _numbers(8)}.get(chosen),
            "output_activations": None,
        }
        for chosen in sorted({scheme.activations for scheme in layers.values()})
    ]
    transforms = [
        _transform(found, targets([n for n, s in layers.items() if s.transform == found]), ignore)
        for found in dict.fromkeys(s.transform for s in layers.values() if s.transform)
    ]
    named = {f"v{index or ''}": transform for index, transform in enumerate(transforms)}
    return {
        "quant_method": CompressedTensors.method,
        "format": stored_as,
        "quantization_status": "compressed"
        if contents.stock_can_load and not transforms
        else _GUARD,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": contents.kv_cache,
        "transform_config": {"config_groups": named} if named else {},
    }


def _numbers(bits: int, dynamic: bool = True) -> dict[str, Any]:
    return {
        "num_bits": bits,
        "type": "float",
        "strategy": "group",
        "group_size": BLOCK,
        "symmetric": True,
        "dynamic": dynamic,
        "scale_dtype": "torch.uint8",
    }


def _transform(transform: InputTransform, targets: list[str], ignore: list[str]) -> dict[str, Any]:
    apply = [
        {"targets": targets, "ignore": ignore, "location": location, "inverse": inverse}
        for location, inverse in (("input", False), ("weight_input", True))
    ]
    common = {"head_dim": transform.size, "apply": apply}
    if transform.kind == "per_block":
        return {"type": "per-block", "version": 1, **common}
    return {"type": "hadamard", "randomize": False, "precision": "torch.float64", **common}
