"""A random layer and input, with the answer that the numerical contract demands."""

import functools

import torch
from torch import Tensor

from mxfp4_linear import backends, reference
from mxfp4_linear.linear import MXFP4Linear
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.hopper import suits_fp8
from weight_tools.codec import BLOCK, MXFP4Tensor, block_count, dequantize, require_weight_shape

# Weights whose fp64 copy the reference holds at a time.
_REFERENCE_ELEMENTS = 2**26
_FP8_ERROR = 2**-8  # of a typical result, where Hopper's FP8 cores may sum random signs


class Mismatch(ArithmeticError):
    """A kernel's result is not the reference's."""


class Workload:
    """One weight on a device, for any number of tokens."""

    def __init__(
        self,
        n: int,
        k: int,
        device: torch.device | str,
        activations: str = "auto",
        dtype: torch.dtype = torch.bfloat16,
        bias: bool = False,
        transform_block: int = 0,
        batch_invariant: bool = False,
    ) -> None:
        require_weight_shape(n, k)
        self.dtype, self._random = dtype, torch.Generator(device).manual_seed(0)
        blocks = block_count(k)
        codes = self._integers(0, 256, n, blocks * BLOCK // 2)
        codes[:, k // 2 :] = 0
        self.weight = MXFP4Tensor(codes, self._integers(118, 124, n, blocks), torch.Size((n, k)))
        matrices = None
        if transform_block:
            # Sums of small multiples of 1/8 are exact, so no order of them can flip a code.
            size = (k // transform_block, transform_block, transform_block)
            matrices = (self._integers(0, 5, *size).bfloat16() - 2) / 8
        self.layer = MXFP4Linear(
            self.weight,
            self._normal(n) if bias else None,
            activations=activations,
            transform=matrices,
            batch_invariant=batch_invariant,
        )
        self.family = self.layer.spec.target
        self.device = self.layer.codes.device

    def tokens(self, m: int) -> "Tokens":
        x = self._normal(m, self.layer.in_features)
        return Tokens(self, x if self.layer.transform is None else (x * 16).round() / 16)

    def _integers(self, low: int, high: int, *size: int) -> Tensor:
        device = self._random.device
        return torch.randint(
            low, high, size, generator=self._random, dtype=torch.uint8, device=device
        )

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._random, device=self._random.device).to(self.dtype)


class Tokens:
    """An input to a workload's layer."""

    def __init__(self, workload: Workload, x: Tensor) -> None:
        self.workload, self.x = workload, x

    @property
    def problem(self) -> Problem:
        return linear_op.describe(self.workload.layer.packed, len(self.x), self.x.dtype)

    def forced(self, plan: Plan) -> "ForcedPlan":
        return ForcedPlan(self, plan)

    def check(self, y: Tensor) -> None:
        """Raise unless `y` is right to within its rounding and the order of fp32 sums."""
        expected, tolerance = self.expectation
        wrong = ~((y.float() - expected).abs() <= tolerance)
        if y.shape != expected.shape or wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise Mismatch(
                f"{int(wrong.sum())} of {y.numel()} values are wrong, first at [{row}, {column}]: "
                f"{y[row, column].item():.6g} instead of {expected[row, column].item():.6g}"
            )

    @functools.cached_property
    def expectation(self) -> tuple[Tensor, Tensor]:
        """The unrounded result, and how far from it each value may be."""
        layer, q, k = self.workload.layer, self.workload.weight, self.x.shape[1]
        x = reference.round_activations(self.x, layer.activations, layer.transform)
        products, norms = [], []
        rows = max(_REFERENCE_ELEMENTS // k, 1)
        for codes, scales in zip(q.codes.split(rows), q.scales.split(rows), strict=True):
            w = dequantize(MXFP4Tensor(codes, scales, torch.Size((len(codes), k))))
            products.append(reference.linear(x, w))
            norms.append(w.norm(dim=1))
        product = torch.cat(products, dim=1)
        expected = product if layer.bias is None else product + layer.bias
        error = (4 + k**0.5) * 2**-24
        if self.workload.family.name == "sm90" and suits_fp8(self.problem):
            error += _FP8_ERROR / k**0.5
        summing = error * x.norm(dim=1, keepdim=True) * torch.cat(norms)
        # aiter's kernels round the product before the bias is added.
        rounds_twice = layer.bias is not None and self.workload.family.name == "gfx950"
        rounded = expected.abs() + (product.abs() if rounds_twice else 0)
        limits = torch.finfo(self.x.dtype)
        return expected, summing + limits.eps / 2 * (rounded + summing + limits.smallest_normal)


class ForcedPlan:
    """Calls a layer as its op would, but with a given plan."""

    def __init__(self, tokens: Tokens, plan: Plan) -> None:
        self.x = tokens.x
        self.run = backends.backend_of(tokens.workload.family).runner(tokens.problem, plan)

    def __call__(self, layer: MXFP4Linear) -> Tensor:
        y = self.x.new_empty(len(self.x), layer.out_features)
        self.run(self.x, layer.packed, y)
        return y
