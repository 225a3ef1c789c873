"""Routed experts with one exact answer.

Gates are multiples of 128, where SiLU and GELU are ReLU. Only a limit or other constants can make
the nonlinearity inexact, and a result may then be off by what its last places could do.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from mxfp4_linear import backends, reference
from mxfp4_linear.backends.packed import LayerSpec, PackedExperts, PackedWeight, Route, Signature
from mxfp4_linear.backends.probes.common import Dice, fault_of, moved, repeated
from mxfp4_linear.planning.devices import Family
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.planning.hopper.tiles import FP8
from mxfp4_linear.reference.nonlinearity import Nonlinearity, taking_turns
from weight_tools import codec

_TOKENS, _FEATURES, _KINDS = 13, 61, 3  # the periods of tokens, of rows and of experts
_TERMS = 1024  # about how many of a sum's terms are not zero, at most
_X_EXPONENT = 7  # weights as large as the gates would be unfit for Hopper's FP8 cores
_ONE, _MINUS_ONE = 2, 10  # as codes
_LAST_PLACES, _FP8_PLACES = 2.0**-19, 2.0**-10


class ExpertsProbe:
    """For `problem` at any M. Each pair says what kind of tensor the two projections have."""

    def __init__(
        self,
        problem: ExpertsProblem,
        family: Family,
        device: torch.device,
        biases: tuple[torch.dtype | None, ...] = (None, None),
        transforms: tuple[Signature | None, ...] = (None, None),
        route: tuple[torch.dtype, torch.dtype, torch.dtype | None] = (
            torch.int32,
            torch.float32,
            None,
        ),
    ) -> None:
        """`route` has the dtypes of the ids, of the router's weights and of the expert map."""
        self._problem, self._family, self._device, self._route = problem, family, device, route
        self._dice = dice = Dice()
        self._dtype: torch.dtype = getattr(torch, problem.dtype)
        # As exponents: of the gate if there is one, of up, and of down. h and y then fit in fp16.
        up = -10 if problem.nonlinearity.limit == math.inf else -4
        units = ((7, up) if problem.nonlinearity.is_gated else (-2,)), (-8,)
        widths = (problem.hidden, problem.hidden), (problem.intermediate, _TERMS)
        self._matrices = [
            [dice.weight(self._codes(*width), 127 + unit - carried) for unit in parts]
            for parts, width, carried in zip(units, widths, (_X_EXPONENT, 0), strict=True)
        ]
        self._biases = [
            dtype
            and [
                (dice.integers(-9, 9, _KINDS, _FEATURES).double() * 2.0**u).to(dtype) for u in parts
            ]
            for parts, dtype in zip(units, biases, strict=True)
        ]
        self._transforms = [dice.transform(each) for each in transforms]
        signs = self._thinned(dice.signs(_TOKENS, problem.hidden), _TERMS)
        self._x = (signs * 2**_X_EXPONENT).to(self._dtype)
        top_k, count, _ = problem.routing
        self._kinds = dice.integers(0, min(_KINDS, count) - 1, _TOKENS, top_k)
        self._kinds[1::3, -1] = -1
        self._weights = dice.integers(1, 2, _TOKENS, top_k).to(route[1])

    def fault(self, problem: ExpertsProblem, plan: ExpertsPlan) -> str | None:
        """What goes wrong when `plan` runs, if anything."""
        x, route = repeated(self._x, problem.m, self._device), self._routed(problem.m)
        packed = self._packed

        def fill(out: Tensor) -> None:
            backends.backend_of(self._family).experts_runner(problem, plan)(x, route, packed, out)

        expected, slack = self._expectation
        if plan.down.path == FP8:  # those cores keep fewer bits than sums of h have
            rounding = 2 * max(torch.finfo(expected.dtype).eps, _FP8_PLACES)
            slack = (0 if slack is None else slack) + rounding * expected.abs().amax(1, True)
        return fault_of(fill, problem.m, expected, slack)

    def _codes(self, k: int, most_terms: int) -> Tensor:
        codes = torch.where(self._dice.signs(_KINDS, _FEATURES, k) > 0, _ONE, _MINUS_ONE)
        return self._thinned(codes, most_terms)

    def _thinned(self, values: Tensor, most_terms: int) -> Tensor:
        return values * (self._dice.integers(0, values.shape[-1] - 1, *values.shape) < most_terms)

    def _routed(self, m: int) -> Route:
        """Each slot goes to any expert of its kind. A map names the experts backwards."""
        (_, count, named), (ids_dtype, _, map_dtype) = self._problem.routing, self._route
        count, kinds = min(count, named), repeated(self._kinds, m, torch.device("cpu"))
        places = kinds + _KINDS * self._dice.integers(0, (count - 1) // _KINDS, *kinds.shape)
        places = places.where(places < count, kinds)
        ids, expert_map = places.where(kinds >= 0, -1), None
        if map_dtype:
            backwards = torch.arange(named - 1, -1, -1, device=self._device)
            expert_map = backwards.where(backwards < count, -1).to(map_dtype)
            ids = (named - 1 - places).where(kinds >= 0, 0 if named > count else -1)
        weights = repeated(self._weights, m, self._device)
        return Route(ids.to(self._device, ids_dtype), weights, expert_map)

    @cached_property
    def _packed(self) -> PackedExperts:
        problem = self._problem
        stacks = self._stack(0, problem.intermediate), self._stack(1, problem.hidden)
        return PackedExperts(*stacks, problem.nonlinearity, problem.weights_on_input)

    def _stack(self, which: int, features: int) -> PackedWeight:
        problem, device, parts = self._problem, self._device, self._matrices[which]

        def rows(patterns: list[Tensor]) -> Tensor:
            return torch.cat([repeated(each, features, device, dim=1) for each in patterns], 1)

        codes, scales = rows([q.codes for q in parts]), rows([q.scales for q in parts])
        if len(parts) == 2:
            codes, scales = taking_turns(codes), taking_turns(scales)
        n, k, count = codes.shape[1], parts[0].shape[-1], problem.routing.experts
        kinds = self._family.layout.shuffle(
            codec.MXFP4Tensor(codes, scales, torch.Size((_KINDS, n, k)))
        )
        codes, scales = (repeated(each, count, device) for each in kinds)
        biases = self._biases[which]
        bias = repeated(rows(biases), count, device) if biases else None
        spec = LayerSpec(n, k, self._family.name, problem.activations, problem.batch_invariant)
        return PackedWeight(codes, scales, bias, moved(self._transforms[which], device), spec)

    @cached_property
    def _expectation(self) -> tuple[Tensor, Tensor | None]:
        """The answer, and how far from it each row may be."""
        y, kind = self._answer(1), self._problem.nonlinearity
        if kind.limit == math.inf and kind == Nonlinearity.named(kind.name):
            return y.to(self._device), None
        spread = (self._answer(1 + _LAST_PLACES).float() - self._answer(1 - _LAST_PLACES)).abs()
        slack = 8 * spread.amax(1, keepdim=True)
        if kind != Nonlinearity.named(kind.name) or self._dtype == torch.float32:
            # Sums of what it gives need not be exact.
            slack += max(2 * torch.finfo(y.dtype).eps, 8 * _LAST_PLACES) * y.abs().amax(1, True)
        return y.to(self._device), slack.to(self._device)

    def _answer(self, factor: float) -> Tensor:
        """With every h times `factor`, before it is rounded."""
        problem, kind, cpu = self._problem, self._problem.nonlinearity, torch.device("cpu")

        def product(which: int, features: int) -> reference.Product:
            biases, transform = self._biases[which], self._transforms[which]
            parts = [
                reference.stack_product(
                    codec.dequantize(q).__getitem__,
                    biases[i] if biases else None,
                    problem.activations,
                    transform,
                )
                for i, q in enumerate(self._matrices[which])
            ]
            return lambda expert, rows: torch.cat(
                [repeated(part(expert, rows), features, cpu, dim=1) for part in parts], 1
            )

        def activate(sums: Tensor, nonlinearity: Nonlinearity) -> Tensor:
            return reference.activate(sums, nonlinearity) * factor

        products = product(0, problem.intermediate), product(1, problem.hidden)
        route = self._kinds, self._weights
        return reference.experts(
            self._x, *route, products, kind, problem.weights_on_input, activate
        )
