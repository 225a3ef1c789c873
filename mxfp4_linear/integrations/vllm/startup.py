"""What happens once, when a model's weights are in: compile key, warm-up and summary."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

from vllm.logger import init_logger

from mxfp4_linear import ops, planning, warming
from mxfp4_linear.integrations.vllm import NAME
from mxfp4_linear.integrations.vllm.options import COMPILE_KEY
from weight_tools.checkpoint.names import IgnoreList

logger = init_logger(f"vllm.{NAME}")  # only loggers under vLLM's reach its log
_ORIGINS = {None: "quantized at load", "fp8": "requantized from FP8", "mxfp4": "loaded packed"}


class Startup:
    """Our layers, and by name the others with where they went."""

    def __init__(self, vllm_config: Any, ignore: IgnoreList) -> None:
        self.vllm_config, self.ignore = vllm_config, ignore
        self.layers: WeakSet[Any] = WeakSet()
        self.kept: dict[str, str] = {}
        self.experts: dict[str, str] = {}
        self.max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._finished = 0

    def finish(self) -> None:
        """Does nothing unless layers were added since the last call, as a draft model's are."""
        if self._finished == len(self.layers):
            return
        self._finished = len(self.layers)
        if isinstance(self.vllm_config.additional_config, dict):
            self.vllm_config.additional_config[COMPILE_KEY] = self._compile_key()
        on_gpu = {_signature(layer): layer for layer in self.layers if layer.weight.is_cuda}
        self._warm_up(on_gpu.values())
        logger.info("%s", "\n  ".join(self.summary()))
        is_staged = self.vllm_config.parallel_config.pipeline_parallel_size > 1
        for complaint in self.ignore.complaints():
            logger.warning("%s: %s%s", NAME, complaint, " of this stage" if is_staged else "")

    def summary(self) -> list[str]:
        layers = list(self.layers)
        methods = [layer.quant_method for layer in layers]
        before = sum(method.spec.n * method.spec.k * 2 for method in methods) / 2**20
        after = sum(t.nbytes for layer in layers for t in _tensors(layer) if t is not None) / 2**20
        schemes = [method.recipe.stored.scheme for method in methods]
        transforms = [method.recipe.transform for method in methods]
        lines = {
            "weights": _tally(_ORIGINS[scheme and scheme.weights] for scheme in schemes),
            "memory": f"{after:,.1f} MiB, not {before:,.1f} in bf16: {before - after:,.1f} saved",
            "activations": _tally(method.spec.activations for method in methods),
            "transforms": _tally(f"{t.kind} of {t.size}" for t in transforms if t),
            "decode path": _tally(_path(layer, 1) for layer in layers),
            "prefill path": _tally(_path(layer, self.max_tokens) for layer in layers),
            "linear layers left to vLLM": _tally(self.kept.values()),
            "routed experts": _tally(self.experts.values()),
        }
        title = f"{NAME} {version('mxfp4-linear')} runs {len(layers)} linear layers on this rank"
        return [title, *(f"{topic}: {text}" for topic, text in lines.items() if text)]

    def _compile_key(self) -> str:
        """vLLM's key knows the model's name, but not what the checkpoint under it now declares."""
        layers = sorted((layer.prefix, _signature(layer)) for layer in self.layers)
        factors = layers, sorted(self.kept.items()), sorted(self.experts.items())
        return hashlib.sha256(repr((version("mxfp4-linear"), factors)).encode()).hexdigest()

    def _warm_up(self, layers: Iterable[Any]) -> None:
        by_dtype: dict[Any, list[Any]] = {}
        for layer in layers:
            # Whether a layer's bias reaches the kernel depends on the rank and on the caller.
            for bias in [None] if layer.bias is None else [None, layer.bias]:
                weight = layer.quant_method.packed(layer, bias)
                by_dtype.setdefault(layer.params_dtype, []).append(weight)
        for dtype, weights in by_dtype.items():
            warming.warm_up(weights, dtype, self.max_tokens, producers=True)


def _tensors(layer: Any) -> tuple[Any, Any, Any]:
    return layer.weight, layer.weight_scale, layer.transform


def _signature(layer: Any) -> str:
    """All that a traced graph or a compiled kernel assumes about `layer`."""
    method = layer.quant_method
    tensors = [t is not None and (t.shape, t.dtype) for t in (*_tensors(layer), layer.bias)]
    return repr((method.spec, method.shard.padding, tensors))


def _path(layer: Any, tokens: int) -> str:
    weight = layer.quant_method.packed(layer, layer.bias)
    return planning.choose(
        ops.describe(weight, tokens, layer.params_dtype), weight.spec.target
    ).path


def _tally(labels: Iterable[str]) -> str:
    return ", ".join(f"{label} x {count}" for label, count in Counter(sorted(labels)).most_common())
