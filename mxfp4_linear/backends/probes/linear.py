"""A linear layer with one exact answer, alone or after a fused producer."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from mxfp4_linear import backends, reference
from mxfp4_linear.backends.packed import LayerSpec, PackedWeight, Signature
from mxfp4_linear.backends.probes.common import Dice, fault_of, moved, repeated
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.amd.chips import ASM
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.reference import rows as row_reference
from weight_tools import codec

_TOKENS, _FEATURES = 37, 131  # the periods
_LEAST_SCALE = 120  # so that results fit in fp16
_LONGEST_WITH_FRACTIONS = 2**17
_DROWNING_EPS = 2.0**26  # beside it, a variance of 1 is lost in rounding


class LinearProbe:
    """For `problem` at any M. `transform` says what kind of tensor the layer's is."""

    def __init__(
        self,
        problem: Problem,
        family: Family,
        device: torch.device,
        transform: Signature | None = None,
    ) -> None:
        self._family, self._device, self._dice = family, device, Dice()
        self._spec = LayerSpec(
            problem.n, problem.k, family.name, problem.activations, problem.batch_invariant
        )
        self._dtype: torch.dtype = getattr(torch, problem.dtype)
        self._rows = self._dice.weight(
            self._dice.integers(0, 15, _FEATURES, problem.k), _LEAST_SCALE
        )
        self._transform, self._bias = self._dice.transform(transform), None
        if problem.bias_dtype:
            bias = self._dice.integers(-100, 100, _FEATURES)
            self._bias = bias.to(getattr(torch, problem.bias_dtype))

    def fault(self, problem: Problem, plan: Plan) -> str | None:
        """What goes wrong when `plan` runs, if anything."""
        x, weight = repeated(self._x, problem.m, self._device), self._weight

        def fill(out: Tensor) -> None:
            backends.backend_of(self._family).runner(problem, plan)(x, weight, out)

        return fault_of(fill, problem.m, self._expected(self._product, plan))

    def producer_fault(
        self,
        m: int,
        plan: Plan,
        kind: str,
        operands: tuple[torch.dtype | None, ...],
        runner: Callable[[float], Callable[..., None]],
    ) -> str | None:
        """The same for `runner(eps)`, as `fused.runner` gives it.

        `operands` are the dtypes of the residual, the norm's weight and its bias.
        """
        inputs, eps = self._producer_inputs(kind, *operands)
        x, other = inputs[0].chunk(2, 1) if kind == "silu_mul" else inputs[:2]
        assert x is not None
        # These rows have a mean of 0, which torch's running mean misses in the last places.
        exact = "rms_norm" if kind == "layer_norm" else kind
        made, total = row_reference.map_rows(x, 1, exact, other, inputs[2], inputs[3], eps)
        rows = [t if t is None else repeated(t, m, self._device) for t in inputs[:2]]
        vectors = [moved(t, self._device) for t in inputs[2:]]
        summed = None if total is None else torch.empty_like(repeated(total, m, self._device))
        weight = self._weight

        def fill(out: Tensor) -> None:
            runner(eps)(*rows, *vectors, summed, weight, out)

        fault = fault_of(fill, m, self._expected(self._multiplied(made), plan))
        if not fault and summed is not None and total is not None:
            is_right = torch.equal(summed, repeated(total, m, self._device))
            return None if is_right else "its sum with the residual is wrong"
        return fault

    @cached_property
    def _weight(self) -> PackedWeight:
        n, k, device = self._spec.n, self._spec.k, self._device
        codes, scales = (repeated(t, n, device) for t in (self._rows.codes, self._rows.scales))
        packed = self._family.layout.shuffle(codec.MXFP4Tensor(codes, scales, torch.Size((n, k))))
        bias = None if self._bias is None else repeated(self._bias, n, device)
        return PackedWeight(*packed, bias, moved(self._transform, device), self._spec)

    @cached_property
    def _x(self) -> Tensor:
        x, k = self._integers().double(), self._spec.k
        keeps_bits = self._spec.activations == "bf16" and self._transform is None
        if keeps_bits and self._dtype != torch.bfloat16 and k <= _LONGEST_WITH_FRACTIONS:
            x += self._dice.integers(0, 31, _TOKENS, k).double() / 32  # more than bf16 holds
        return x.to(self._dtype)

    @cached_property
    def _product(self) -> Tensor:
        return self._multiplied(self._x)

    def _integers(self) -> Tensor:
        """Mostly small, so that sums keep few bits, and some that every format must round."""
        shape = _TOKENS, self._spec.k
        is_large = self._dice.integers(0, 47, *shape) == 0
        return self._dice.integers(-23, 23, *shape).where(
            is_large, self._dice.integers(-6, 6, *shape)
        )

    def _multiplied(self, x: Tensor) -> Tensor:
        rounded = reference.round_activations(x, self._spec.activations, self._transform)
        return reference.linear(rounded, codec.dequantize(self._rows))

    def _expected(self, product: Tensor, plan: Plan) -> Tensor:
        if plan.path == ASM:  # it rounds before the bias too
            product = product.bfloat16().float()
        y = product if self._bias is None else product + self._bias.float()
        return repeated(y.to(self._dtype), self._spec.n, self._device, dim=1)

    def _producer_inputs(
        self,
        kind: str,
        residual: torch.dtype | None,
        weight: torch.dtype | None,
        bias: torch.dtype | None,
    ) -> tuple[tuple[Tensor, Tensor | None, Tensor | None, Tensor | None], float]:
        """(x, the residual, the norm's weight and bias), and eps. The results are integers."""
        dice, k = self._dice, self._spec.k
        if kind == "silu_mul":  # where SiLU is ReLU
            gate = torch.tensor([32, 64, -128], device="cpu")[dice.integers(0, 2, _TOKENS, k)]
            x = torch.cat([gate.double(), self._integers().double() / 32], 1)
            return (x.to(self._dtype), None, None, None), 0.0
        # As many of one sign as of the other, so that a norm gives the signs back.
        signs = (2 * dice.orders(_TOKENS, k) - (k - 1)).sign().double()
        x, other = signs / dice.integers(1, 2, _TOKENS, 1), dice.integers(-3, 3, _TOKENS, k)
        # Rounding to 16 bits hides the last places of a statistic. Otherwise eps must.
        eps = 0.0 if self._dtype != torch.float32 and k % 2 == 0 else _DROWNING_EPS
        unit = eps**-0.5 if eps else 1
        return (
            (x if residual is None else x - other).to(self._dtype),
            other.to(residual) if residual else None,
            (2 * dice.integers(-6, 5, k) + 1).to(weight) if weight else None,
            # Even, beside an odd weight, so that no sum is 0.
            (2 * unit * dice.integers(1, 3, k).double()).to(bias) if bias else None,
        ), eps
