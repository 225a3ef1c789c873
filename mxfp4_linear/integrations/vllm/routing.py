"""Gives each of a model's layers the method that the decision for it calls for."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from mxfp4_linear import backends, ops
from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.decisions import BY_OPTION, Decisions, Keep, Recipe
from mxfp4_linear.integrations.serving.matching import Matcher
from mxfp4_linear.integrations.serving.options import read_options
from mxfp4_linear.integrations.serving.source import served_map
from mxfp4_linear.integrations.serving.stream import Stream, Weights
from mxfp4_linear.integrations.transformers.fitting import Transforms, fit_checkpoint, stand_ins
from mxfp4_linear.integrations.vllm import experts, loading, stock_experts
from mxfp4_linear.integrations.vllm.experts import MXFP4ExpertsMethod
from mxfp4_linear.integrations.vllm.files import open_checkpoint
from mxfp4_linear.integrations.vllm.method import MXFP4LinearMethod
from mxfp4_linear.integrations.vllm.startup import Startup, logger
from weight_tools.model.entries import Entry


class Router:
    def __init__(self, config: Any) -> None:
        vllm_config = get_current_vllm_config()
        options = read_options(vllm_config.additional_config)
        if options.table is not None:
            ops.use_table(options.table)
        model_config, device = vllm_config.model_config, torch.get_default_device()
        if device.type == "meta":
            device = torch.device(vllm_config.device_config.device)
        generates = model_config is not None and model_config.runner_type == "generate"
        with torch.device("cpu"):
            checkpoint = open_checkpoint(config.origin, vllm_config.load_config)
            model = served_map(checkpoint, generates)
        if model.why_guessed:
            logger.info("%s tells layers by their names alone: %s", NAME, model.why_guessed)
        self._config, self._model = config, model
        self.decisions = Decisions(model, options, backends.detect(device))
        self.matcher, self.stream = Matcher(model), Stream(model, device)
        self._takers: dict[str, Callable[[str, torch.Tensor], None]] = {}
        self.startup = Startup(vllm_config, self.decisions.policy.ignore, device)
        self.decisions.fit(lambda: self._fit(device))
        if note := self.decisions.treatment.note:
            logger.warning("%s: %s", NAME, note)
        loading.install(vllm_config.load_config)

    def _fit(self, device: torch.device) -> Transforms:
        """On one rank, so that all have the same matrices, whatever machines they are on."""
        if self.startup.is_dummy:
            return stand_ins(self._model)
        group, started, outcome = get_tp_group(), time.monotonic(), None
        if group.rank_in_group == 0:
            try:
                outcome = fit_checkpoint(self._model, device), None
            except Exception as error:
                group.broadcast_object(({}, f"{type(error).__name__}: {error}"))
                raise
        transforms, failure = group.broadcast_object(outcome)
        if failure:
            raise ValueError(f"the first rank could not fit the transforms ({failure})")
        logger.info("%s: the transforms took %.1f s", NAME, time.monotonic() - started)
        return dict(transforms)

    def method_for(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if isinstance(layer, AttentionLayerBase):
            has_scales = self._model.ledger.cache_scales
            stock = self._stock_method(layer, prefix)
            return stock or (BaseKVCacheMethod(self._config) if has_scales else None)
        return None  # embeddings and heads, which get plain values however they are stored

    def await_tensors(self, model: torch.nn.Module) -> None:
        """Once `model` is built. In some models, layers' prefixes are not their paths."""
        for path, layer in model.named_modules():
            if layer not in self.startup.linears:
                continue
            method = layer.quant_method
            method.await_tensors(layer)
            if not method.recipe.is_packed:
                continue
            parts = self._parts(layer, path) or self._parts(layer, layer.prefix)
            actual = self.decisions.linear(layer.prefix, parts)
            if isinstance(actual, Keep) or vars(actual) != vars(method.recipe):
                raise ValueError(
                    f"this model calls {path} {layer.prefix}, and the checkpoint stores the two "
                    "differently: convert it with one recipe for all layers"
                )
            self.stream.pass_on(parts)

    def deliver(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors for the model's own loader. Experts' go straight to their layers."""
        for key, tensor in self.stream(weights):
            if key in self._takers:
                self._takers[key](key, tensor)
            else:
                yield key, tensor
        for layer in self.startup.experts:
            layer.quant_method.flush(layer)

    def _parts(self, layer: Any, name: str) -> list[Entry]:
        return self.matcher.linear(name, layer.input_size, self._config.packed_modules_mapping)

    def _linear_method(self, layer: LinearBase, prefix: str) -> Any:
        parts = self._parts(layer, prefix)
        decision = self.decisions.linear(prefix, parts)
        if isinstance(decision, Recipe):
            return MXFP4LinearMethod(decision, self.startup)
        self.startup.kept[prefix] = decision.reason
        method = self._stock_method(layer, prefix) if decision.origin else None
        if method is None or isinstance(method, UnquantizedLinearMethod):
            return UnquantizedLinearMethod()
        self.stream.pass_on(parts, with_bookkeeping=True)
        return method

    def _experts_method(self, layer: RoutedExperts, prefix: str) -> Any:
        parts = self.matcher.experts(prefix)
        decision = self.decisions.experts(prefix, parts)
        if isinstance(decision, Keep):
            return self._stock_experts(layer, prefix, parts, decision)
        if reason := experts.obstacle(layer, parts):
            keep = self.decisions.leave_experts(prefix, parts, reason)
            method = self._stock_experts(layer, prefix, parts, keep, may_quantize=True)
            if keep.origin == "fp8" or method is None:
                raise ValueError(
                    f"{NAME} cannot run {prefix} with {reason}, and vLLM's kernels would not hold "
                    f'them in 4 bits: to accept that, set the option "experts" to "vllm"'
                )
            return method
        method = MXFP4ExpertsMethod(layer, self._model.checkpoint, parts, decision, self.startup)
        self.startup.experts.add(layer)
        self._takers |= dict.fromkeys(method.shard.keys, partial(method.take, layer))
        return method

    def _stock_experts(
        self, layer: Any, prefix: str, parts: list[Entry], keep: Keep, may_quantize: bool = False
    ) -> Any:
        for part in filter(stock_experts.needs_handing, parts):
            keys = [*(tensor.name for tensor in part.matrix.parts), f"{part.name}.bias"]
            self._takers |= dict.fromkeys(keys, partial(stock_experts.hand_over, layer, part))
        stock, method, note = self._config.stock, None, "as the checkpoint has them"
        if keep.origin or (stock and not (parts and self._model.checkpoint.tensors)):
            layer.quant_config = stock  # its loader asks what the format is
            self.stream.pass_on(parts, with_bookkeeping=True)
            method = self._stock_method(layer, prefix)
        elif may_quantize or keep.reason == BY_OPTION:
            activations = self.decisions.options.activations
            method, note = stock_experts.load_time_mxfp4(layer, prefix, activations)
        runner = type(method).__name__ if method else "unquantized method"
        self.startup.kept_experts[prefix] = f"{runner} ({keep.reason}; {note})"
        return method

    def _stock_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        stock = self._config.stock
        if stock is None:
            return None
        stock.packed_modules_mapping = self._config.packed_modules_mapping
        return stock.get_quant_method(layer, prefix)
