"""Which method runs each of a model's layers, and with what recipe."""

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from mxfp4_linear import ops
from mxfp4_linear.integrations.vllm import NAME
from mxfp4_linear.integrations.vllm.checkpoint import Checkpoint, Stored
from mxfp4_linear.integrations.vllm.experts import load_time_mxfp4
from mxfp4_linear.integrations.vllm.loading import Recipe
from mxfp4_linear.integrations.vllm.method import MXFP4LinearMethod
from mxfp4_linear.integrations.vllm.options import read_options
from mxfp4_linear.integrations.vllm.startup import Startup
from weight_tools.checkpoint.names import FUSED, IgnoreList, reason_to_keep
from weight_tools.checkpoint.scheme import InputTransform
from weight_tools.codec import BLOCK

_IGNORED = "ignore list"


class Router:
    def __init__(self, checkpoint: Checkpoint) -> None:
        vllm_config = get_current_vllm_config()
        self.checkpoint = checkpoint
        self.options = read_options(vllm_config.additional_config)
        self.ignore = IgnoreList(self.options.ignore)
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        self.startup = Startup(vllm_config, self.ignore)
        if self.options.table is not None:
            ops.use_table(self.options.table)
        idle = {"rule", "transform"} & self.options.model_dump(exclude_defaults=True).keys()
        if idle and checkpoint.scheme.has_mxfp4 and not self._is_source():
            raise ValueError(
                f"the option {NAME}.{min(idle)} is for weights that are quantized at load, and "
                "this checkpoint is in MXFP4 already: drop it, or serve the original model"
            )

    def method_for(self, layer: torch.nn.Module, prefix: str, fused: dict[str, list[str]]) -> Any:
        if self.checkpoint.stock:
            self.checkpoint.stock.packed_modules_mapping = fused
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix, self._parts(prefix, fused))
        is_ignored = self.ignore.match(prefix) is not None
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix, is_ignored)
        return self._stock_method(layer, prefix)

    def _linear_method(self, layer: LinearBase, prefix: str, parts: list[str]) -> Any:
        choices = {part: (self.checkpoint.stored(part), self._ignores(part)) for part in parts}
        if len(set(choices.values())) > 1:
            raise ValueError(_parts_differ(prefix, choices))
        stored, is_ignored = choices[parts[0]]
        is_packed = stored.scheme is not None and stored.scheme.weights == "mxfp4"
        if is_packed and is_ignored:
            raise ValueError(
                f"{NAME}.ignore selects {prefix}, which the checkpoint holds only in MXFP4: "
                "drop the pattern, or convert the original model with --ignore"
            )
        reason = None if is_packed else _IGNORED if is_ignored else reason_to_keep(prefix)
        if reason is None and stored.scheme is None and not self._is_source():
            reason = "unquantized in the checkpoint"
        if reason is not None:
            self.startup.kept[prefix] = reason
            return self._stock_method(layer, prefix) if stored.scheme else UnquantizedLinearMethod()
        unused = {name for part in parts for name in self.checkpoint.unused_tensors(part)}
        return MXFP4LinearMethod(self._recipe(prefix, stored, frozenset(unused)), self.startup)

    def _recipe(self, prefix: str, stored: Stored, unused: frozenset[str]) -> Recipe:
        activations: str = self.options.activations
        transform = InputTransform("hadamard", BLOCK) if self.options.transform != "none" else None
        if stored.scheme and stored.scheme.weights == "mxfp4":
            transform = stored.scheme.transform
            activations = stored.scheme.activations if activations == "auto" else activations
        if prefix.endswith("kv_b_proj"):
            # MLA recovers this weight by running an identity matrix through it, and decodes with
            # that copy. Rounded activations would distort the copy, and set prefill apart from it.
            activations = "bf16"
        if self.is_dummy:  # random bytes make no scales, so quantize random weights instead
            stored, unused = Stored(), frozenset()
            transform = transform and replace(transform, kind="hadamard")
        invariant, rule = envs.VLLM_BATCH_INVARIANT, self.options.rule
        return Recipe(stored, unused, activations, rule, transform, invariant, self.is_dummy)

    def _experts_method(self, layer: RoutedExperts, prefix: str, is_ignored: bool) -> Any:
        if self.checkpoint.experts_have_transform(prefix):
            raise ValueError(
                f"{prefix}: the checkpoint transforms the inputs of routed experts, which vLLM's "
                "expert kernels cannot do: convert the original model with `mxfp4 convert`"
            )
        if self.checkpoint.stock:
            layer.quant_config = self.checkpoint.stock  # its loader asks what the format is
            method, note = self._stock_method(layer, prefix), "as the checkpoint has them"
        elif is_ignored:
            method, note = None, _IGNORED
        else:
            method, note = load_time_mxfp4(layer, prefix, self.options.activations)
        runner = type(method).__name__ if method else "unquantized method"
        self.startup.experts[prefix] = f"vLLM's {runner} ({note})"
        return method

    def _stock_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.checkpoint.stock and self.checkpoint.stock.get_quant_method(layer, prefix)

    def _is_source(self) -> bool:
        """Whether the checkpoint's unquantized linear layers are ours to quantize."""
        return self.checkpoint.scheme.method in ("none", "gpt-oss")

    def _ignores(self, name: str) -> bool:
        return self.ignore.match(name) is not None

    def _parts(self, prefix: str, fused: dict[str, list[str]]) -> list[str]:
        """The checkpoint's layers that vLLM stacks into the layer `prefix`."""
        parent, dot, leaf = prefix.rpartition(".")
        if self.checkpoint.holds(prefix):
            return [prefix]
        return [parent + dot + part for part in fused.get(leaf) or FUSED.get(leaf, [leaf])]


def _parts_differ(prefix: str, choices: dict[str, tuple[Stored, bool]]) -> str:
    def describe(stored: Stored, is_ignored: bool) -> str:
        if is_ignored or stored.scheme is None:
            return "ignored" if is_ignored else "not ignored, and unquantized in the checkpoint"
        return f"{stored.scheme.weights} with {stored.scheme.activations} activations"

    listing = "; ".join(f"{part} is {describe(*choice)}" for part, choice in choices.items())
    return (
        f"vLLM runs {prefix} as one layer, but its parts differ ({listing}): "
        "ignore or quantize all of them alike"
    )
