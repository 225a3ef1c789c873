"""Routed experts with the answer that the contract demands, in float64 numpy.

Inputs and weights are short binary fractions, so the first projection's sums are exact. From there
on each value is followed as a range, which opens only where `exp` or the order of a sum can tip a
rounding. Most results must therefore match bit for bit. No code is shared with the packages.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from mxfp4_linear import MXFP4Experts, backends
from mxfp4_linear.backends.packed import Route
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.planning import experts as planning
from tests import oracle
from weight_tools import MXFP4Tensor

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROUNDINGS = {"bf16": np.asarray, "mxfp4": oracle.mxfp4, "mxfp8": oracle.mxfp8}


def activate(sums, name, limit=None):
    if name == "relu2":
        return np.maximum(sums, 0) ** 2
    alpha, beta, usual_limit = (1.702, 1, 7) if name == "swiglu_oai" else (1, 0, np.inf)
    limit = limit or usual_limit
    gate, up = np.split(sums, 2, axis=-1)
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + beta
    if name == "gelu_tanh":
        alpha = 2 * np.sqrt(2 / np.pi) * (1 + 0.044715 * gate**2)
    with np.errstate(over="ignore"):
        return gate / (1 + np.exp(-alpha * gate)) * up


@dataclass(frozen=True)
class Case:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activations: str = "bf16"
    dtype: torch.dtype = torch.bfloat16
    nonlinearity: str = "silu"
    limit: float | None = None
    bias: bool = False
    transform: bool = False
    weights_on_input: bool = False
    batch_invariant: bool = False

    def _random(self, stream):
        return np.random.default_rng([stream, self.experts, self.hidden, self.intermediate])

    @cached_property
    def stacks(self):
        """Codes and scale bytes of up and down. Each expert has scales of its own."""
        rows = self.intermediate * (1 if self.nonlinearity == "relu2" else 2)
        made = []
        for stream, (n, k) in enumerate([(rows, self.hidden), (self.hidden, self.intermediate)]):
            random, blocks = self._random(stream), -(-k // 32)
            codes = random.integers(0, 16, (self.experts, n, blocks * 32), np.uint8)
            codes[..., k:] = 0
            scales = random.integers(0, 2, (self.experts, n, blocks))
            scales += random.integers(-1, 2, (self.experts, 1, 1)) + 125 - k.bit_length() // 2
            made.append((codes, scales.astype(np.uint8), k))
        return made

    @cached_property
    def biases(self):
        if not self.bias:
            return None, None
        shapes = (codes.shape[:2] for codes, _, _ in self.stacks)
        return [self._tensor(self._random(2).integers(-64, 64, shape) / 32) for shape in shapes]

    @cached_property
    def matrices(self):
        if not self.transform:
            return None
        return torch.eye(32) + self._tensor(self._random(3).integers(-1, 2, (32, 32)) / 8).float()

    def module(self, device="cpu"):
        up, down = (
            MXFP4Tensor(
                torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4),
                torch.from_numpy(scales),
                (*codes.shape[:2], k),
            ).to(device)
            for codes, scales, k in self.stacks
        )
        return MXFP4Experts(
            up,
            down,
            *self.biases,
            self.nonlinearity,
            self.activations,
            limit=self.limit,
            transform=self.matrices,
            weights_on_input=self.weights_on_input,
            batch_invariant=self.batch_invariant,
        )

    def tokens(self, m, device="cpu", named=None, seed=0):
        """x, ids and weights. Routing is skewed; some slots are empty and some repeat an expert."""
        random, named = self._random(100 + m + seed), named or self.experts
        steps = 16 if self.dtype == torch.bfloat16 or self.transform else 256
        x = random.integers(-2.5 * steps, 2.5 * steps, (m, self.hidden)) / steps
        ids = (random.random((m, self.top_k)) ** 2 * named).astype(np.int32)
        ids[random.random(ids.shape) < 0.1] = -1
        ids[:1, :1] = named - 1
        weights = random.integers(1, 8, ids.shape) / 8
        made = self._tensor(x), torch.from_numpy(ids), torch.from_numpy(weights).float()
        return [tensor.to(device) for tensor in made]

    def weight(self, projection, expert):
        codes, scales, k = self.stacks[projection]
        return (E2M1[codes[expert]] * np.exp2(scales[expert] - 127.0).repeat(32, -1))[:, :k]

    def check(self, y, x, ids, weights, expert_map=None):
        assert (y.dtype, y.shape) == (x.dtype, x.shape) and y.is_contiguous()
        wrong = self.wrong(y, x, ids, weights, expert_map)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} wrong, from {np.argwhere(wrong)[0]}"

    def wrong(self, y, x, ids, weights, expert_map=None):
        low, high = self._range(x, ids, weights, expert_map)
        found = oracle.numbers(y).reshape(low.shape)
        return ~((low <= found) & (found <= high))

    def _range(self, x, ids, weights, expert_map):
        summing = oracle.summing_error(x, self.activations, ids.numel(), self.intermediate)
        x = oracle.numbers(x).reshape(-1, self.hidden)
        ids, weights = (oracle.numbers(t).reshape(-1, self.top_k) for t in (ids, weights))
        if self.weights_on_input:
            x, weights = self._round(x * weights), np.ones_like(weights)
        places = range(self.experts) if expert_map is None else expert_map.tolist()
        low, high, size = np.zeros((3, *x.shape))
        for name, expert in enumerate(places):
            tokens, slots = np.nonzero(ids == name)
            if len(tokens) and 0 <= expert < self.experts:
                terms = np.stack(self._expert(expert, x[tokens], summing))
                terms *= weights[tokens, slots, None]
                np.add.at(low, tokens, terms.min(0))
                np.add.at(high, tokens, terms.max(0))
                np.add.at(size, tokens, np.abs(terms).max(0))
        slack = self.top_k * 2.0**-24 * size
        return self._round(low - slack), self._round(high + slack)

    def _expert(self, expert, x, summing):
        """The least and the most that each value of d can be."""
        up_bias, down_bias = (0 if b is None else oracle.numbers(b[expert]) for b in self.biases)
        x, _ = self._operand(x, 0 * x)
        h = activate(x @ self.weight(0, expert).T + up_bias, self.nonlinearity, self.limit)
        # An error in the last place of exp's argument grows with that argument.
        doubt = np.abs(h) * 2.0**-21 * (1 + np.abs(np.log(np.abs(h) + 1e-40))) + 2.0**-100
        h, doubt = self._operand(*self._around(self._round, h, doubt))
        w = self.weight(1, expert)
        d = h @ w.T + down_bias
        slack = (doubt + summing * np.abs(h)) @ np.abs(w).T + 2.0**-24 * np.abs(d)
        return self._round(d - slack), self._round(d + slack)

    def _operand(self, values, doubt):
        """After the transform and the rounding of activations."""
        if self.transform:
            whole = np.kron(np.eye(values.shape[1] // 32), oracle.numbers(self.matrices))
            doubt = (doubt + 2.0**-21 * np.abs(values)) @ np.abs(whole).T if doubt.any() else doubt
            values, doubt = self._around(self._round, values @ whole.T, doubt)
        return self._around(ROUNDINGS[self.activations], values, doubt)

    @staticmethod
    def _around(rounding, values, doubt):
        """The middle and the radius of what `values`, give or take `doubt`, can round to."""
        inner, outer = (rounding(values + sign * np.sign(values) * doubt) for sign in (-1, 1))
        return (inner + outer) / 2, np.abs(outer - inner) / 2

    def _tensor(self, values):
        return torch.from_numpy(values).float().to(self.dtype)

    def _round(self, values):
        return oracle.numbers(self._tensor(values))


def problem_of(module, x, ids, expert_map=None):
    return experts_op.describe(module.packed, len(x), ids.shape[1], x.dtype, expert_map)


def plans_for(module, x, ids, expert_map=None):
    """The cost model's best on each path."""
    family = module.packed.up.spec.target
    return planning.best_of_each_path(problem_of(module, x, ids, expert_map), family)


def run_plan(module, plan, x, ids, weights, expert_map=None):
    """The module's result if `plan` were chosen."""
    family, problem = module.packed.up.spec.target, problem_of(module, x, ids, expert_map)
    assert planning.allows(problem, plan, family), plan
    out = torch.full_like(x, torch.nan)
    run = backends.backend_of(family).experts_runner(problem, plan)
    run(x, Route(ids, weights, expert_map), module.packed, out)
    return out


VARIED = {
    "plain": Case(6, 2, 320, 96),
    "gpt-oss": Case(5, 4, 352, 160, nonlinearity="swiglu_oai", bias=True),
    "odd sizes": Case(3, 3, 75, 13, bias=True, limit=1.5),
    "gelu fp32": Case(4, 2, 96, 72, dtype=torch.float32, nonlinearity="gelu_tanh"),
    "relu2 fp16": Case(4, 6, 136, 100, dtype=torch.float16, nonlinearity="relu2", bias=True),
    "mxfp4": Case(9, 8, 288, 64, "mxfp4", bias=True),
    "mxfp8": Case(4, 2, 200, 300, "mxfp8"),
    "transform": Case(4, 2, 128, 96, "mxfp4", transform=True),
    "on the input": Case(3, 1, 128, 40, "mxfp8", bias=True, weights_on_input=True),
}
