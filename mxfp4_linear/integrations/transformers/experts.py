"""Stacked experts, taken apart into one linear layer for each expert and projection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers import modules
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
    """Loops over the experts that have tokens. Its layers start as views of the stacked tensors."""

    def __init__(self, stacked: nn.Module) -> None:
        super().__init__()
        stack = Stack.of(stacked)
        assert stack is not None
        self.num_experts, self._interleaved = len(stack), stack.interleaved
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
        if top_k_index is None or top_k_weights is None:  # Llama 4 sorts its tokens beforehand
            shares = hidden_states.unflatten(0, (self.num_experts, -1))
            return torch.cat([self._run(index, x) for index, x in enumerate(shares)])
        output = torch.zeros_like(hidden_states)
        for index in top_k_index[top_k_index < self.num_experts].unique().tolist():
            tokens, slots = torch.where(top_k_index == index)
            y = self._run(index, hidden_states[tokens]) * top_k_weights[tokens, slots, None]
            output.index_add_(0, tokens, y.to(output.dtype))
        return output

    def _run(self, index: int, x: Tensor) -> Tensor:
        expert = dict(self.get_submodule(str(index)).named_children())
        up = expert["up_proj"](x)
        if "gate_proj" not in expert:
            inner = self.act_fn(up)
        elif self._apply_gate is None:
            inner = self.act_fn(expert["gate_proj"](x)) * up
        else:
            both = torch.stack((expert["gate_proj"](x), up), dim=-1 if self._interleaved else -2)
            inner = self._apply_gate(both.flatten(-2))
        return expert["down_proj"](inner)
