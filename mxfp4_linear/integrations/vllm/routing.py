"""Gives each of a model's layers the method that the decision for it calls for."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.decisions import BY_OPTION, Keep, Recipe
from mxfp4_linear.integrations.serving.intake import Intake
from mxfp4_linear.integrations.serving.options import read_options
from mxfp4_linear.integrations.serving.server import VLLM
from mxfp4_linear.integrations.serving.stream import Weights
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
        model_config, device = vllm_config.model_config, torch.get_default_device()
        if device.type == "meta":
            device = torch.device(vllm_config.device_config.device)
        generates = model_config is not None and model_config.runner_type == "generate"
        with torch.device("cpu"):
            checkpoint = open_checkpoint(config.origin, vllm_config.load_config)
        self.intake = Intake(VLLM, checkpoint, options, device, generates, logger)
        self._config, self._model = config, self.intake.model
        self.decisions, self.stream = self.intake.decisions, self.intake.stream
        self.startup = Startup(vllm_config, self.intake)
        self.intake.fit(get_tp_group, self.startup.is_dummy)
        loading.install(vllm_config.load_config)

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
        """Once `model` is built."""
        for path, layer in model.named_modules():
            # vLLM rounds latent attention's copy of an unquantized weight to 4 bits, with its
            # inputs. It took ours for one, since that is in bf16 until it has loaded.
            is_absorbing = hasattr(layer, "is_aiter_triton_fp4_bmm_enabled")
            if is_absorbing and layer.kv_b_proj in self.startup.linears:
                layer.is_aiter_triton_fp4_bmm_enabled = False
            if layer not in self.startup.linears:
                continue
            method = layer.quant_method
            method.await_tensors(layer)
            if method.recipe.is_packed:
                known_as = path, layer.prefix, layer.input_size, self._config.packed_modules_mapping
                self.stream.pass_on(self.intake.packed_parts(*known_as, method.recipe))

    def deliver(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors for the model's own loader. Experts' go straight to their layers."""
        yield from self.intake.deliver(weights)
        for layer in self.startup.experts:
            layer.quant_method.flush(layer)

    def _linear_method(self, layer: LinearBase, prefix: str) -> Any:
        fused = self._config.packed_modules_mapping
        parts = self.intake.matcher.linear(prefix, layer.input_size, fused)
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
        parts = self.intake.matcher.experts(prefix)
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
        self.intake.divert(method.shard.keys, partial(method.take, layer))
        return method

    def _stock_experts(
        self, layer: Any, prefix: str, parts: list[Entry], keep: Keep, may_quantize: bool = False
    ) -> Any:
        for part in filter(stock_experts.needs_handing, parts):
            keys = [*(tensor.name for tensor in part.matrix.parts), f"{part.name}.bias"]
            self.intake.divert(keys, partial(stock_experts.hand_over, layer, part))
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
