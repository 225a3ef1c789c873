"""Operands on which a correct kernel has one right answer, and the comparison with the oracle."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from mxfp4_linear import MXFP4Linear, backends, planning
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning.amd.chips import ASM
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import oracle
from weight_tools.codec import MXFP4Tensor

_ROWS_AT_ONCE = 1024  # of the weight, in float64


@dataclass
class Case:
    """Small integers, under powers of two that vary much by row and little along K.

    So fp32 sums are exact in any order, and a wrong scale or element always shows.
    """

    m: int
    n: int
    k: int
    activations: str = "mxfp4"
    bias: bool = False
    dtype: str = "bfloat16"
    transform: torch.Tensor | None = None
    batch_invariant: bool = False
    # Where sums cannot be exact: their error, as a share of the sum of the products' magnitudes.
    summing_error: float = 2**-22

    @cached_property
    def x(self):
        random, blocks = np.random.default_rng(0), -(-self.k // 32)
        powers = random.integers(-10, -2, (self.m, 1)) + random.integers(0, 3, (self.m, blocks))
        values = random.standard_normal((self.m, self.k)) * 40
        # Wider types get fractions too, which a detour through bf16 would lose.
        values = values.round() if self.dtype == "bfloat16" else values
        values[:1, 32:64] = 0
        values = np.ldexp(values, powers.repeat(32, axis=1)[:, : self.k])
        return torch.from_numpy(values).to(getattr(torch, self.dtype))

    @cached_property
    def weight(self):
        random, blocks = np.random.default_rng(1), -(-self.k // 32)
        codes = random.integers(0, 256, (self.n, 16 * blocks), np.uint8)
        codes[:, -(-self.k // 2) :] = 0
        codes[:, self.k // 2 :] &= 15
        scales = random.integers(0, 3, (self.n, blocks), np.uint8)
        scales += random.integers(115, 123, (self.n, 1), np.uint8)
        return MXFP4Tensor(torch.from_numpy(codes), torch.from_numpy(scales), (self.n, self.k))

    @cached_property
    def bias_values(self):
        values = torch.from_numpy(np.random.default_rng(2).standard_normal(self.n) * 4)
        return values.to(self.x.dtype) if self.bias else None

    def layer(self):
        return MXFP4Linear(
            self.weight,
            self.bias_values,
            activations=self.activations,
            transform=self.transform,
            batch_invariant=self.batch_invariant,
        )

    def problem(self, layer, m=None):
        return linear_op.describe(layer.packed, m or self.m, self.x.dtype)

    def plan(self, layer, m=None):
        return planning.choose(self.problem(layer, m), family_named(layer.spec.family))

    def run(self, layer, plan):
        """The layer's result if `plan` were chosen."""
        family, problem = family_named(layer.spec.family), self.problem(layer)
        assert planning.planner(family).allows(problem, plan), plan
        out = self.x.new_empty(self.m, self.n)
        run = backends.backend_of(family).runner(problem, plan)
        run(self.x, layer.packed, out)
        return out

    @cached_property
    def sums(self):
        """The exact product, and how far fp32 sums may stray from it."""
        x = self.x.double().numpy()
        if self.transform is not None:
            x = oracle.transform(x, self.transform.double().numpy(), self.dtype)
        x = oracle.round_activations(x, self.activations)
        is_exact = self.activations == "mxfp4" or (
            self.dtype == "bfloat16" and self.transform is None
        )
        sums, slack = np.empty((self.m, self.n)), np.zeros((self.m, self.n))
        for start in range(0, self.n, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            codes, scales = self.weight.codes[rows].numpy(), self.weight.scales[rows].numpy()
            w = oracle.dequantize(codes, scales)[:, : self.k]
            sums[:, rows] = x @ w.T
            if not is_exact:
                slack[:, rows] = self.summing_error * (np.abs(x) @ np.abs(w).T)
        return sums, slack

    def wrong(self, y, path):
        """How many results differ from the oracle's, for `y` from the first rows of x."""
        sums, slack = (part[: len(y)] for part in self.sums)
        bias = self.bias_values.double().numpy() if self.bias else 0

        def rounded(sums):
            sums = oracle.round_to("bfloat16" if path == ASM else "float32", sums)
            return oracle.round_to(self.dtype, oracle.round_to("float32", sums + bias))

        assert (y.dtype, y.shape) == (self.x.dtype, sums.shape)
        got = y.double().cpu().numpy()
        return int((~((rounded(sums - slack) <= got) & (got <= rounded(sums + slack)))).sum())

    def wrong_in_sample(self, y, plan, gpu):
        """The same, where only some workgroups of the last GEMM ran and the rest of y is NaN."""
        gemm = next(launch for launch in reversed(gpu.launches) if launch.is_gemm)
        size = 4 * plan.split_k if plan.split_k > 1 else y.element_size()
        present = ~y.isnan()
        padding = int(present[:, -1].sum()) * (-self.n % 32) if plan.path == ASM else 0
        lost = gemm.stats.bytes_written.total() // size - padding - int(present.sum())
        rows, columns = (present.any(axis).nonzero()[:, 0] for axis in (1, 0))
        y = y[rows][:, columns]
        return self.select(rows, columns).wrong(y, plan.path) - int(y.isnan().sum()) + abs(lost)

    def select(self, rows, columns):
        """The case that makes those rows and columns of this one's result."""
        part, weight = replace(self, m=len(rows), n=len(columns)), self.weight
        part.x, part.bias_values = self.x[rows], self.bias_values[columns] if self.bias else None
        part.weight = MXFP4Tensor(weight.codes[columns], weight.scales[columns], (part.n, self.k))
        return part


def block_matrices(size, k=None, dtype=torch.bfloat16):
    """One matrix, or one for each block of `k`, with as many bits as keep fp32 sums exact."""
    shape = (size, size) if k is None else (k // size, size, size)
    limit = 16 if dtype == torch.bfloat16 else 1024
    integers = np.random.default_rng(3).integers(-limit, limit, shape)
    return torch.from_numpy(integers / limit).to(dtype)
