"""What happens once a model's weights are in: warm-up, a key for compile caches, a summary."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import torch
from torch import Tensor

from mxfp4_linear import planning
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight
from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.experts import ExpertsShard
from mxfp4_linear.integrations.serving.shards import Shard
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.ops import warming
from mxfp4_linear.planning import experts as experts_planning

_ORIGINS = {None: "quantized at load", "fp8": "requantized from FP8", "mxfp4": "loaded packed"}


@dataclass(frozen=True)
class ServedLinear:
    """One of our linear layers, ready on this rank."""

    shard: Shard
    weight: PackedWeight
    dtype: torch.dtype

    @property
    def weights(self) -> list[PackedWeight]:
        return [self.weight]

    def path(self, tokens: int) -> str:
        problem = linear_op.describe(self.weight, tokens, self.dtype)
        return planning.choose(problem, self.weight.spec.target).path


@dataclass(frozen=True)
class ServedExperts:
    shard: ExpertsShard
    packed: PackedExperts
    dtype: torch.dtype
    top_k: int
    expert_map: Tensor | None

    @property
    def weights(self) -> list[PackedWeight]:
        return [self.packed.up, self.packed.down]

    def path(self, tokens: int) -> str:
        problem = experts_op.describe(self.packed, tokens, self.top_k, self.dtype, self.expert_map)
        return experts_planning.choose(problem, self.packed.up.spec.target).path


@dataclass(frozen=True)
class Rank:
    linears: Sequence[ServedLinear]
    experts: Sequence[ServedExperts]
    others: Mapping[str, Mapping[str, str]]  # under a heading, what became of each other layer
    max_tokens: int
    fuses: bool = True  # whether a compiler may join producers to the linear layers

    def warm_up(self) -> None:
        by_dtype: dict[torch.dtype, list[PackedWeight]] = {}
        for layer in {_signature(layer): layer for layer in self.linears}.values():
            # Whether a layer's bias reaches the kernel depends on the rank and on the caller.
            unbiased = [] if layer.weight.bias is None else [layer.weight._replace(bias=None)]
            by_dtype.setdefault(layer.dtype, []).extend([layer.weight, *unbiased])
        for dtype, weights in by_dtype.items():
            warming.warm_up(weights, dtype, self.max_tokens, producers=self.fuses)
        for each in {_signature(layer): layer for layer in self.experts}.values():
            route = self.max_tokens, each.top_k, each.expert_map
            warming.warm_up_experts([each.packed], each.dtype, *route)

    def compile_key(self) -> str:
        """A server's key knows the model's name, not what the checkpoint under it now declares."""
        ours = sorted((layer.shard.name, _signature(layer)) for layer in self._layers())
        others = [sorted(each.items()) for each in self.others.values()]
        return hashlib.sha256(repr((version("mxfp4-linear"), ours, others)).encode()).hexdigest()

    def summary(self) -> str:
        layers = self._layers()
        weights = [weight for layer in layers for weight in layer.weights]
        count = sum(layer.weight.spec.n * layer.weight.spec.k for layer in self.linears)
        for layer in self.experts:
            count += sum(len(w.codes) * w.spec.n * w.spec.k for w in layer.weights)
        held = (t for w in weights for t in (w.codes, w.scales, w.transform) if t is not None)
        before, after = count * 2 / 2**20, sum(tensor.nbytes for tensor in held) / 2**20
        recipes = [layer.shard.recipe for layer in layers]
        transforms = [recipe.transform for recipe in recipes]
        lines = {
            "weights": _tally(_ORIGINS[recipe.origin] for recipe in recipes),
            "memory": f"{after:,.1f} MiB, not {before:,.1f} in bf16: {before - after:,.1f} saved",
            "activations": _tally(recipe.activations for recipe in recipes),
            "transforms": _tally(f"{t.kind} of {t.size}" for t in transforms if t),
            "decode path": _tally(layer.path(1) for layer in layers),
            "prefill path": _tally(layer.path(self.max_tokens) for layer in layers),
            **{heading: _tally(fates.values()) for heading, fates in self.others.items()},
        }
        experts = f" and {len(self.experts)} layers of experts" if self.experts else ""
        title = f"{NAME} {version('mxfp4-linear')} runs {len(self.linears)} linear layers{experts}"
        details = (f"{topic}: {text}" for topic, text in lines.items() if text)
        return "\n  ".join([f"{title} on this rank", *details])

    def _layers(self) -> list[ServedLinear | ServedExperts]:
        return [*self.linears, *self.experts]


def _signature(layer: ServedLinear | ServedExperts) -> str:
    """All that a traced graph or a compiled kernel assumes about `layer`."""
    tensors = [t for w in layer.weights for t in (w.codes, w.scales, w.bias, w.transform)]
    forms = [t is not None and (t.shape, t.dtype) for t in tensors]
    own = layer.shard.columns.padding if isinstance(layer, ServedLinear) else layer.packed[2:]
    return repr(([weight.spec for weight in layer.weights], own, forms))


def _tally(labels: Iterable[str]) -> str:
    return ", ".join(f"{label} x {count}" for label, count in Counter(sorted(labels)).most_common())
