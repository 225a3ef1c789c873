"""Stacked experts, taken apart into one linear layer for each expert and projection."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mxfp4_linear.integrations.transformers.modules import dense_linear

# Mixtral's names for the projections.
NUMBERED_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKS = {f"{part}_proj{end}" for part in ("gate_up", "up", "down") for end in ("", "_bias")}


def is_stacked(module: nn.Module) -> bool:
    """Whether `module` holds experts in three-dimensional tensors that `Experts` can stand for."""
    if not (hasattr(module, "is_transposed") or _is_llama4(module)):
        return False
    held = dict(module.named_parameters())
    return held.keys() <= _STACKS and "down_proj" in held and held["down_proj"].dim() == 3


class Experts(nn.Module):
    """Loops over the experts that have tokens. Its layers start as views of the stacked tensors."""

    def __init__(self, stacked: nn.Module) -> None:
        super().__init__()
        stacks = dict(stacked.named_parameters())
        self.num_experts = len(stacks["down_proj"])
        self._interleaved = not getattr(stacked, "is_concatenated", True)
        transposed = getattr(stacked, "is_transposed", _is_llama4(stacked))
        for index in range(self.num_experts):
            self.add_module(str(index), self._expert(stacks, index, transposed))
        # Each model has its own gating function; this copy keeps it and lets the weights go.
        shell = copy.copy(stacked)
        shell._parameters = {}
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
        for index in top_k_index.unique().tolist():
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

    def _expert(self, stacks: dict[str, nn.Parameter], index: int, transposed: bool) -> nn.Module:
        expert = nn.ModuleDict()
        for part in filter(stacks.__contains__, ("gate_up_proj", "up_proj", "down_proj")):
            weight = stacks[part].data[index].T if transposed else stacks[part].data[index]
            bias = stacks[f"{part}_bias"].data[index] if f"{part}_bias" in stacks else None
            pieces = {part: slice(None)}
            if part == "gate_up_proj":
                half = len(weight) // 2
                halves = slice(half), slice(half, None)
                rows = (slice(0, None, 2), slice(1, None, 2)) if self._interleaved else halves
                pieces = dict(zip(("gate_proj", "up_proj"), rows, strict=True))
            for name, own in pieces.items():
                expert[name] = dense_linear(weight[own], None if bias is None else bias[own])
        return expert


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"
