"""Gives each of a model's layers the method that the decision for it calls for, and loads them."""

import re
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_exec, get_model, get_parallel, get_schedule

from mxfp4_linear.integrations.serving import NAME, summary
from mxfp4_linear.integrations.serving.decisions import ABSORBED, Keep, Recipe
from mxfp4_linear.integrations.serving.intake import Intake
from mxfp4_linear.integrations.serving.options import read_options
from mxfp4_linear.integrations.serving.server import SGLANG
from mxfp4_linear.integrations.serving.staging import Staging
from mxfp4_linear.integrations.serving.stream import Weights
from mxfp4_linear.integrations.sglang import experts, features, files
from mxfp4_linear.integrations.sglang.cache_scales import CacheScales
from mxfp4_linear.integrations.sglang.experts import MXFP4ExpertsMethod
from mxfp4_linear.integrations.sglang.gate import logger
from mxfp4_linear.integrations.sglang.method import MXFP4LinearMethod

_FUSED = {"fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa")}
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_NO_UPDATES = f"{NAME} cannot update weights in SGLang: restart the server to load new ones"


class Router:
    def __init__(self, config: Any, model_config: Any, load_config: Any) -> None:
        form = load_config.load_format
        features.require_supported(getattr(form, "value", str(form)))
        self._config, self._is_dummy = config, form == "dummy"
        options = read_options(model_config.model_override_args, SGLANG)
        device, generates = torch.get_default_device(), model_config.is_generation
        with torch.device("cpu"):
            checkpoint = files.open_checkpoint(model_config, load_config)
        self.intake = intake = Intake(SGLANG, checkpoint, options, device, generates, logger)
        if reader := intake.decisions.reader:
            raise ValueError(f"{NAME} cannot run {reader}: SGLang's code reads its weights itself")
        model_class, _ = get_model_architecture(model_config)
        self._fused = _FUSED | getattr(model_class, "packed_modules_mapping", {})
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self._linears: list[Any] = []
        self._experts: list[Any] = []
        self._kept: dict[str, str] = {}
        self._kept_experts: dict[str, str] = {}
        intake.divert(intake.model.cache_scales(), lambda key, tensor: None)  # see CacheScales
        intake.fit(lambda: get_parallel().tp_group, self._is_dummy)

    def method_for(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix)
        if isinstance(layer, FusedMoE):
            return self._experts_method(layer, prefix)
        return None  # embeddings and heads, which get plain values however they are stored

    def attach(self, model: Any) -> None:
        """Once `model` is built: put our stream of tensors in front of its loader."""
        is_fp8 = get_model().kv_cache_dtype.startswith("fp8")
        has_scales = is_fp8 and self.intake.model.ledger.cache_scales
        for path, layer in model.named_modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, MXFP4ExpertsMethod):
                self._attach_experts(layer, model.get_submodule(path.rpartition(".")[0]))
            elif isinstance(layer, FusedMoE) or _ONE_EXPERT.search(path):
                self._require_plain_experts(path, layer)
            if isinstance(method, MXFP4LinearMethod):
                self._attach_linear(path, layer)
            elif isinstance(layer, RadixAttention) and has_scales:
                layer.quant_method = CacheScales(self._config, layer, self.intake.model)
        if not (self._linears or self._experts or self._kept or self._kept_experts):
            raise ValueError(f"SGLang's {type(model).__name__} gives {NAME} none of its layers")
        # SGLang looks for this before it writes to any weight, and answers the request with it.
        model._derived_weight_cache_error = _NO_UPDATES
        if self._is_dummy:
            self._finish()
        else:
            model.load_weights = partial(self._load, model, model.load_weights)

    def _linear_method(self, layer: Any, prefix: str) -> Any:
        parts = self.intake.matcher.linear(prefix, layer.input_size, self._fused)
        decision = self.intake.decisions.linear(prefix, parts)
        if isinstance(decision, Recipe) and prefix.endswith(ABSORBED):
            decision = Keep("latent attention reads its weight")
        if isinstance(decision, Recipe):
            return MXFP4LinearMethod(prefix, decision, self._batch_invariant)
        note = " (dequantized)" if any(part.matrix.scheme for part in parts) else ""
        self._kept[prefix] = decision.reason + note
        return UnquantizedLinearMethod()

    def _experts_method(self, layer: Any, prefix: str) -> Any:
        parts, decisions = self.intake.matcher.experts(prefix), self.intake.decisions
        decision = decisions.experts(prefix, parts)
        if isinstance(decision, Keep):
            self._kept_experts[prefix] = decision.reason
            return None
        if reason := experts.obstacle(layer, parts, decisions.experts_function):
            remedy = ': to keep them unquantized, set the option "experts" to "sglang"'
            raise ValueError(
                f"{NAME} cannot run {prefix} with {reason}{'' if decision.origin else remedy}"
            )
        return MXFP4ExpertsMethod(layer, self.intake, parts, decision, self._batch_invariant)

    def _attach_linear(self, path: str, layer: Any) -> None:
        method, intake, parts = layer.quant_method, self.intake, []
        if method.recipe.is_packed:
            known_as = path, method.prefix, layer.input_size, self._fused
            intake.stream.pass_exact_values(parts := intake.packed_parts(*known_as, method.recipe))
        prepare = method.make_up if self._is_dummy else method.await_tensors
        prepare(layer, Staging(method.shard, parts, layer.params_dtype, intake.device))
        self._linears.append(layer)

    def _attach_experts(self, layer: Any, block: Any) -> None:
        method = layer.quant_method
        method.join(layer, block)
        self.intake.divert(method.shard.keys, partial(method.take, layer))
        if self._is_dummy:
            method.make_up(layer)
        self._experts.append(layer)

    def _require_plain_experts(self, path: str, layer: Any) -> None:
        """SGLang's unquantized layers would take codes for values, or skip them."""
        if not self.intake.model.checkpoint.is_quantized:
            return
        parts = self.intake.matcher.experts(path) or self.intake.model.entries.values()
        if stored := next((p.matrix.storage for p in parts if p.expert and p.matrix.scheme), None):
            why = self._kept_experts.get(getattr(layer, "layer_name", path), "the model's code")
            raise ValueError(
                f"{path} would go to SGLang's unquantized kernels ({why}), but the checkpoint "
                f"holds experts in {stored.upper()}: serve an unquantized one"
            )

    def _load(self, model: Any, original: Any, weights: Weights, *args: Any, **named: Any) -> Any:
        model.load_weights = _refuse_update
        weights = files.without_stale_copies(self.intake.model.checkpoint, weights)
        result = original(self.intake.deliver(weights), *args, **named)
        self._finish()
        return result

    def _finish(self) -> None:
        schedule = get_schedule()
        chunk = schedule.chunked_prefill_size or 0
        rank = summary.Rank(
            [layer.quant_method.served(layer) for layer in self._linears],
            list(filter(None, (layer.quant_method.served(layer) for layer in self._experts))),
            {
                "linear layers left to SGLang": self._kept,
                "experts left to SGLang, unquantized": self._kept_experts,
            },
            chunk if chunk > 0 else schedule.max_prefill_tokens,
            fuses=False,
        )
        self.intake.finish(rank, get_parallel().pp_size > 1)


def _refuse_update(*args: Any, **named: Any) -> None:
    raise ValueError(_NO_UPDATES)
