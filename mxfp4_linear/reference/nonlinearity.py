"""What an expert does between its two projections."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

GATED = ("silu", "gelu_tanh", "swiglu_oai")
NAMES = (*GATED, "relu2")  # a state dict holds the index
# Gate and up rows take turns in runs of this many, which puts a pair's sums in one GPU thread.
GATE_RUN = 8


class Nonlinearity(NamedTuple):
    """With g = min(gate, limit) and u = clamp(up, -limit, limit):

    "silu" and "swiglu_oai" are g * sigmoid(alpha * g) * (u + beta), and "gelu_tanh" is
    gelu(g) * (u + beta). "relu2" has no gate, and is max(up, 0) squared.
    """

    name: str
    alpha: float
    beta: float
    limit: float

    @classmethod
    def named(
        cls,
        name: str,
        limit: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
    ) -> Self:
        """The nonlinearity `name`, with its usual constants except for those that are given."""
        if name not in NAMES:
            raise ValueError(f"unknown nonlinearity {name!r}: choose from {', '.join(NAMES)}")
        if name == "relu2" and (limit, alpha, beta) != (None, None, None):
            raise ValueError("relu2 takes no limit, alpha or beta")
        if name == "gelu_tanh" and alpha is not None:
            raise ValueError("gelu_tanh takes no alpha")
        usual = (1.702, 1.0, 7.0) if name == "swiglu_oai" else (1.0, 0.0, math.inf)
        pairs = zip((alpha, beta, limit), usual, strict=True)
        made = cls(name, *(default if given is None else float(given) for given, default in pairs))
        if not (made.limit > 0 and math.isfinite(made.alpha) and math.isfinite(made.beta)):
            raise ValueError(f"the limit must be positive, and alpha and beta finite: got {made}")
        return made

    @property
    def is_gated(self) -> bool:
        return self.name in GATED

    def rows(self, intermediate: int) -> int:
        """Of an expert's first matrix."""
        return 2 * intermediate if self.is_gated else intermediate

    def packed_rows(self, intermediate: int) -> int:
        """The same in memory, where a last short run of gate rows is filled up."""
        return self.rows(intermediate + -intermediate % GATE_RUN * self.is_gated)


IDENTITY = Nonlinearity("none", 1.0, 0.0, math.inf)  # after the second projection


def taking_turns(rows: Tensor) -> Tensor:
    """[E, gate rows then up rows, columns] -> runs of each in turn, the last filled with zeros."""
    halves = rows.unflatten(1, (2, -1))
    halves = torch.nn.functional.pad(halves, (0, 0, 0, -halves.shape[2] % GATE_RUN))
    return halves.unflatten(2, (-1, GATE_RUN)).transpose(1, 2).flatten(1, 3)


def gate_first(rows: Tensor, intermediate: int) -> Tensor:
    """The inverse of `taking_turns`."""
    halves = rows.unflatten(1, (-1, 2, GATE_RUN)).transpose(1, 2).flatten(2, 3)
    return halves[:, :, :intermediate].flatten(1, 2)
