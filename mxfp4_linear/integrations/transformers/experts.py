"""Stacked experts, taken apart into one linear layer for each expert and projection."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import modules
from mxfp4_linear.modules.packed import refuse_adapter
from weight_tools.calibration import Visit
from weight_tools.model.entries import EXPERT_PARTS

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_TENSORS = {weight + end for weight in _WEIGHTS for end in ("", "_bias")}
# Classes that do not declare their layout, as most do, and whether they hold [E, K, N].
_UNDECLARED = {"Llama4TextExperts": True, "LongcatFlashExperts": False}


@dataclass(frozen=True)
class Stack:
    """How a module holds its experts in three-dimensional tensors."""

    tensors: dict[str, nn.Parameter]
    transposed: bool
    interleaved: bool

    @classmethod
    def of(cls, module: nn.Module) -> "Stack | None":
        """None unless `Experts` can stand for the module."""
        transposed = getattr(module, "is_transposed", _UNDECLARED.get(type(module).__name__))
        if transposed is None or hasattr(module, "zero_expert_num"):
            return None
        held = dict(module.named_parameters())
        if not (held.keys() <= _TENSORS and "down_proj" in held and held["down_proj"].dim() == 3):
            return None
        is_gpt_oss = type(module).__name__ == "GptOssExperts"  # transformers 5.5 does not say
        return cls(held, transposed, not getattr(module, "is_concatenated", not is_gpt_oss))

    def __len__(self) -> int:
        return len(self.tensors["down_proj"])

    def linears(self, number: int) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """One expert's projections: the name, and views of the [N, K] weight and the bias."""
        for name in filter(self.tensors.__contains__, _WEIGHTS):
            weight, bias = self.tensors[name].data[number], self.tensors.get(f"{name}_bias")
            weight, parts = weight.T if self.transposed else weight, EXPERT_PARTS[name]
            height = len(weight) // len(parts)
            for place, part in enumerate(parts):
                rows = slice(place * height, (place + 1) * height)
                rows = slice(place, None, len(parts)) if self.interleaved else rows
                yield part, weight[rows], None if bias is None else bias.data[number, rows]


class Experts(nn.Module):
    """Loops over its experts. Their layers start as views of the stacked tensors."""

    def __init__(self, stacked: nn.Module) -> None:
        super().__init__()
        stack = Stack.of(stacked)
        assert stack is not None
        self.num_experts, self._interleaved = len(stack), stack.interleaved
        self.parts = [part for part, _, _ in stack.linears(0)]  # down_proj comes last
        for number in range(len(stack)):
            layers = {part: modules.dense_linear(w, b) for part, w, b in stack.linears(number)}
            self.add_module(str(number), nn.ModuleDict(layers))
        # Each model has its own gating function; this copy keeps it and lets the weights go.
        shell = modules.remember(self, stacked)
        self._apply_gate: Callable[[Tensor], Tensor] | None = getattr(shell, "_apply_gate", None)
        self.act_fn: Callable[[Tensor], Tensor] = getattr(shell, "act_fn", nn.Identity())

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        ids, weights = routing(hidden_states, top_k_index, top_k_weights, self.num_experts)
        tokens = len(ids) // self.num_experts if top_k_index is None else len(ids)
        visits = []
        for number in range(self.num_experts):
            rows, slots = torch.where(ids == number)
            visits.append(Visit(rows % tokens, rows, weights[rows, slots]))
        output = torch.zeros_like(hidden_states)
        for visit, y in zip(visits, self.outputs(hidden_states, visits), strict=True):
            output.index_add_(0, visit.rows, (y * visit.weights[:, None]).to(output.dtype))
        return output

    def outputs(self, x: Tensor, visits: Sequence[Visit]) -> Iterator[Tensor]:
        for expert, visit in zip(self._experts(), visits, strict=True):
            *ups, down = expert.children()
            rows = x[visit.rows]
            yield down(self.activate([up(rows) for up in ups])) if len(rows) else rows

    def activate(self, halves: Sequence[Tensor]) -> Tensor:
        """From an expert's gate and up, or from its up alone."""
        if len(halves) == 1:
            return self.act_fn(halves[0])
        if self._apply_gate is None:
            return self.act_fn(halves[0]) * halves[1]
        return self._apply_gate(torch.stack([*halves], -1 if self._interleaved else -2).flatten(-2))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        refuse_adapter(self, prefix, state_dict)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _experts(self) -> Iterator[nn.Module]:
        return (self.get_submodule(str(number)) for number in range(self.num_experts))


def routing(
    x: Tensor, ids: Tensor | None, weights: Tensor | None, experts: int
) -> tuple[Tensor, Tensor]:
    """Llama 4 gives neither. It repeats its tokens for each expert, as zeros where not chosen."""
    if ids is not None and weights is not None:
        return ids, weights
    ids = torch.arange(len(x), device=x.device) // max(len(x) // experts, 1)
    return ids.where(x.any(1), -1)[:, None], x.new_ones(len(x), 1)
