"""Keeps track of a rank's layers, and finishes the start when all are ready."""

from typing import Any
from weakref import WeakSet

from vllm.logger import init_logger

from mxfp4_linear.integrations.serving import NAME, summary
from mxfp4_linear.integrations.serving.intake import Intake
from mxfp4_linear.integrations.serving.options import COMPILE_KEY

logger = init_logger(f"vllm.{NAME}")  # only loggers under vLLM's reach its log


class Startup:
    """Our layers, and by name the others with where they went."""

    def __init__(self, vllm_config: Any, intake: Intake) -> None:
        self.vllm_config, self._intake, self.device = vllm_config, intake, intake.device
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        self.linears: WeakSet[Any] = WeakSet()
        self.experts: WeakSet[Any] = WeakSet()
        self.kept: dict[str, str] = {}
        self.kept_experts: dict[str, str] = {}
        self._ready: WeakSet[Any] = WeakSet()

    def finish_when_ready(self, layer: Any) -> None:
        """vLLM visits each layer once the model has loaded. A draft model's come later."""
        if layer in self._ready:
            return
        self._ready.add(layer)
        if len(self._ready) == len(self.linears) + len(self.experts):
            self._finish()

    def _finish(self) -> None:
        rank = summary.Rank(
            [_linear(layer) for layer in self.linears],
            [_experts(layer) for layer in self.experts if layer.quant_method.weights],
            {"linear layers left to vLLM": self.kept, "experts left to vLLM": self.kept_experts},
            self.vllm_config.scheduler_config.max_num_batched_tokens,
        )
        if isinstance(self.vllm_config.additional_config, dict):
            self.vllm_config.additional_config[COMPILE_KEY] = rank.compile_key()
        self._intake.finish(rank, self.vllm_config.parallel_config.pipeline_parallel_size > 1)


def _linear(layer: Any) -> summary.ServedLinear:
    method = layer.quant_method
    return summary.ServedLinear(method.shard, method.packed(layer, layer.bias), layer.params_dtype)


def _experts(layer: Any) -> summary.ServedExperts:
    method, moe = layer.quant_method, layer.moe_config
    return summary.ServedExperts(
        method.shard, method.weights, moe.in_dtype, moe.experts_per_token, layer._expert_map
    )
