"""A preflight for serving a checkpoint, from its config and headers alone. It needs no GPU."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from mxfp4_linear import planning
from mxfp4_linear.integrations.serving.decisions import ABSORBED, Decisions, Keep, Recipe
from mxfp4_linear.integrations.serving.experts import share
from mxfp4_linear.integrations.serving.options import Options
from mxfp4_linear.integrations.serving.ranks import Ranks
from mxfp4_linear.integrations.serving.shards import LARGEST_TP, Columns
from mxfp4_linear.integrations.serving.source import require_plain_json, served_map
from mxfp4_linear.integrations.transformers.fitting import require_known, stand_ins
from mxfp4_linear.planning import experts
from mxfp4_linear.planning.devices import Family, architecture_of, family_named, resolve_activations
from mxfp4_linear.planning.experts_problem import ExpertsProblem, Routing
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from weight_tools.checkpoint.files import Location, OnHub
from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.codec import BLOCK, MXFP4Tensor, block_count
from weight_tools.model.entries import Entry
from weight_tools.model.map import ModelMap

DECODE_TOKENS, PREFILL_TOKENS = 1, 2048
_TOP_K_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_MEMORY_GIB = {"mi355x": 288, "mi350x": 288, "mi325x": 256, "mi300x": 192, "h200": 141, "h100": 80}


@dataclass(frozen=True)
class Layer:
    """A layer as vLLM builds it on one rank, or `count` experts' projections of one shape."""

    name: str
    n: int
    k: int
    decode: str
    prefill: str
    activations: str
    count: int
    bytes: int
    padding: float  # the share of `bytes` that the device's layout adds
    top_k: int = 0  # of experts: how many each token goes to


@dataclass
class Preflight:
    ok: bool
    device: str
    tp: int
    weight_bytes_per_gpu: int = 0
    layers: list[Layer] = field(default_factory=list)
    unquantized: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check(
    model: Location,
    device: str,
    tp: int = 1,
    *,
    activations: str = "auto",
    ignore: Iterable[str] = (),
    transform: str = "auto",
    revision: str | None = None,
) -> Preflight:
    """What `vllm serve MODEL --quantization mxfp4_linear` would do on `tp` of `device`."""
    family = family_named(device)
    resolve_activations(activations, family)
    require_known(transform)
    if tp < 1:
        raise ValueError(f"the tensor-parallel size must be at least 1, not {tp}")
    options = Options.model_validate(
        {"activations": activations, "ignore": ignore, "transform": transform}
    )
    result = Preflight(False, family.name, tp)
    try:
        checkpoint = Checkpoint.open(OnHub.of(model, revision=revision), weights=False)
        layout = served_map(checkpoint, generates=True, must_balance=True)
        require_plain_json(layout.checkpoint.files.folder)
        _Rehearsal(Decisions(layout, options, family), result).run()
    except (ValueError, OSError) as error:
        result.problems.append(str(error))
    memory = _MEMORY_GIB.get(architecture_of(device), 0) << 30
    if 0 < memory < result.weight_bytes_per_gpu:
        result.problems.append(
            f"the weights take {result.weight_bytes_per_gpu / 2**30:.0f} GiB on each GPU, and "
            f"{device} has {memory >> 30}: raise --tp, or add pipeline parallelism"
        )
    result.ok = not result.problems
    return result


class _Rehearsal:
    """Asks for each layer what a server would ask, and enters the answers in `result`."""

    def __init__(self, decisions: Decisions, result: Preflight) -> None:
        self.decisions, self.result, self.tp = decisions, result, result.tp
        self.model: ModelMap = decisions.model
        self.ranks, self.family = Ranks(self.model), decisions.family
        # On a GPU, vLLM serves an fp32 checkpoint in 16 bits.
        self.itemsize = self.model.checkpoint.dtype.itemsize if self.family.name == "cpu" else 2

    def run(self) -> None:
        model, result = self.model, self.result
        self.decisions.fit(lambda: stand_ins(model))
        result.notes += filter(None, [self.decisions.treatment.note])
        self._judge_ranks()
        for name, parts in model.layers.items():
            if model.is_carried(parts[0]):
                continue
            if parts[0].expert:
                self._experts(name, parts)
            elif isinstance(decision := self.decisions.linear(name, parts), Recipe):
                self._linear(name, parts, decision)
            else:
                self._keep(name, parts, decision)
        ignore = self.decisions.policy.ignore
        for key, role in model.others.items():
            ignore.match(name := key.removesuffix(".weight"))
            result.unquantized[name] = str(role)
        for tensor in model.remainder(model.entries, with_carried=False).values():
            size = self.itemsize if tensor.dtype.is_floating_point else tensor.dtype.itemsize
            result.weight_bytes_per_gpu += math.prod(tensor.shape) * size
        result.weight_bytes_per_gpu += sum(layer.bytes for layer in result.layers)
        result.notes += ignore.complaints()
        if self.tp > 1 and not model.why_guessed and not model.has_tp_plan:
            result.notes.append("the model has no plan for tensor parallelism: splits are inferred")
        if model.why_guessed:
            result.notes.append(f"layers and their splits were told by names: {model.why_guessed}")

    def _linear(self, name: str, parts: Sequence[Entry], recipe: Recipe) -> None:
        (n, k), whole = self.ranks.shape(name, parts, self.tp), parts[0].matrix.k
        ranks = self.tp if k < whole and whole % self.tp == 0 else 1
        shards = [Columns(whole, rank, ranks) for rank in range(ranks)]
        recipe = shards[0].suited(recipe)
        if objection := shards[0].objection(recipe.transform):
            self.result.problems.append(f"{name} {objection}")
            return
        width = max(len(shard.held) for shard in shards)
        block = recipe.transform.size if recipe.transform else 0
        decode, prefill = (
            planning.plan(m, n, width, self.family.name, recipe.activations, transform_block=block)
            for m in (DECODE_TOKENS, PREFILL_TOKENS)
        )
        packed = _packed_bytes(self.family, n, width)
        is_per_block = recipe.transform and recipe.transform.kind == "per_block"
        size = packed + (width * block * 2 if is_per_block else 0)
        if name.endswith(ABSORBED):
            self.result.weight_bytes_per_gpu += n * k * self.itemsize
        padding = round(1 - _exact_bytes(n, k) / packed, 4)
        paths = decode.path, prefill.path
        self.result.layers.append(Layer(name, n, k, *paths, recipe.activations, 1, size, padding))

    def _keep(self, name: str, parts: Sequence[Entry], decision: Keep) -> None:
        self.result.unquantized |= dict.fromkeys((part.name for part in parts), decision.reason)
        n, k = self.ranks.shape(name, parts, self.tp)
        self.result.weight_bytes_per_gpu += n * k * (1 if decision.origin else self.itemsize)

    def _experts(self, name: str, parts: Sequence[Entry]) -> None:
        decision = self.decisions.experts(name, parts)
        count = len({part.expert and part.expert.number for part in parts})
        if isinstance(decision, Keep):
            size = {None: self.itemsize, "fp8": 1, "mxfp4": _exact_bytes(1, 1)}[decision.origin]
            weights = sum(part.matrix.n * part.matrix.k for part in parts)
            self.result.weight_bytes_per_gpu += round(weights * size / self.tp)
            self.result.unquantized[name] = f"left to vLLM's kernels: {decision.reason}"
            return
        down = next(part.matrix for part in parts if part.split == "input")
        inner, halves = len(share(down.k, decision, 0, self.tp)), len(parts) // count - 1
        settings = map(self.model.checkpoint.setting, _TOP_K_SETTINGS)
        top_k = next((k for k in settings if isinstance(k, int) and 0 < k <= count), 1)
        nonlinearity = Nonlinearity.named("silu" if halves == 2 else "relu2")
        problem = ExpertsProblem(
            1,
            Routing(top_k, count, count),
            down.n,
            inner,
            decision.activations,
            nonlinearity=nonlinearity,
        )
        decode, prefill = (
            experts.choose(replace(problem, m=m), self.family).path
            for m in (DECODE_TOKENS, PREFILL_TOKENS)
        )
        up = "gate_up_proj" if halves == 2 else "up_proj"
        for label, n, k in (up, halves * inner, down.n), ("down_proj", down.n, inner):
            packed = _packed_bytes(self.family, n, k)
            padding = round(1 - _exact_bytes(n, k) / packed, 4)
            described = decision.activations, count, count * packed, padding, top_k
            self.result.layers.append(Layer(f"{name}.*.{label}", n, k, decode, prefill, *described))

    def _judge_ranks(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.ranks.objections(self.tp):
            by_reason.setdefault(reason, []).append(name)
        if not by_reason:
            return
        sizes = [str(tp) for tp in range(1, LARGEST_TP + 1) if not any(self.ranks.objections(tp))]
        self.result.problems += [
            f"{first}{f' and {len(others)} more' if others else ''}: {reason}; "
            f"tensor-parallel sizes that work: {', '.join(sizes)}"
            for reason, (first, *others) in by_reason.items()
        ]


def _exact_bytes(n: int, k: int) -> float:
    return n * k * (1 / 2 + 1 / BLOCK)


@functools.cache
def _packed_bytes(family: Family, n: int, k: int) -> int:
    scales = torch.empty(n, block_count(k), dtype=torch.uint8, device="meta")
    q = MXFP4Tensor(scales.repeat(1, BLOCK // 2), scales, torch.Size((n, k)))
    return sum(part.nbytes for part in family.layout.shuffle(q))
