"""Random experts, inputs and routing, with the answer that the numerical contract demands."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_linear import backends, reference
from mxfp4_linear.backends.packed import Route
from mxfp4_linear.experts import MXFP4Experts
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.workload import Mismatch
from weight_tools.codec import BLOCK, MXFP4Tensor, block_count, dequantize
from weight_tools.layouts.plain import round_up

_LEAST_BATCHES = 12  # one routing alone would favour whichever tile happens to suit it
_MOST_COPIED_BYTES = 6 << 30  # for each contender


class Batch(NamedTuple):
    """One routing of the tokens, at random."""

    ids: Tensor
    weights: Tensor
    logits: Tensor  # whose top k and its softmax give the two above
    reached: Tensor  # the distinct ids


class ExpertsWorkload:
    """One layer of experts on a device, for any number of tokens."""

    def __init__(
        self,
        sizes: tuple[int, int, int, int],
        device: torch.device | str,
        activations: str = "auto",
        dtype: torch.dtype = torch.bfloat16,
        bias: bool = False,
        nonlinearity: str = "silu",
    ) -> None:
        self.sizes, self.dtype = sizes, dtype
        self._random = torch.Generator(device).manual_seed(0)
        count, _, hidden, intermediate = sizes
        rows = Nonlinearity.named(nonlinearity).rows(intermediate)
        self.up, self.down = (
            self._stack(count, rows, hidden),
            self._stack(count, hidden, intermediate),
        )
        first, second = (self._normal(count, n) if bias else None for n in (rows, hidden))
        self._build = functools.partial(
            MXFP4Experts, self.up, self.down, first, second, nonlinearity, activations
        )
        self.module = self._build()
        self.family, self.device = self.module.packed.up.spec.target, self.up.codes.device
        stacks = self.up, self.down
        self.expert_bytes = sum(stack.codes[0].nbytes + stack.scales[0].nbytes for stack in stacks)

    def copy(self) -> MXFP4Experts:
        return self._build()

    def tokens(self, m: int) -> "RoutedTokens":
        x = self._normal(m, self.module.hidden_size)
        if self.module.activations != "bf16":
            # An error in h's last place could flip a code. But these sums are exact, and they are
            # multiples of 128, where a gate is exactly open or shut.
            x = x.mul(2).round() * 2 ** (135 - int(self.up.scales.min()))
        return RoutedTokens(self, x)

    def batch(self, m: int) -> Batch:
        count, top_k, _, _ = self.sizes
        draws = torch.rand(m, count, generator=self._random, device=self.device)
        logits = (draws.argsort(dim=1) / -4).bfloat16()  # so far apart that the best make no ties
        best, ids = logits.float().topk(top_k)
        return Batch(ids.int(), best.softmax(dim=1), logits, ids.unique().int())

    def _stack(self, count: int, n: int, k: int) -> MXFP4Tensor:
        """Scaled so that a product is about as large as its input."""
        draw = functools.partial(
            torch.randint, generator=self._random, dtype=torch.uint8, device=self._random.device
        )
        codes = draw(0, 256, (count, n, block_count(k) * BLOCK // 2))
        codes[..., k // 2 :] = 0
        least = 124 - round(math.log2(k) / 2)
        return MXFP4Tensor(
            codes, draw(least, least + 3, (count, n, block_count(k))), torch.Size((count, n, k))
        )

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._random, device=self._random.device).to(self.dtype)


class RoutedTokens:
    """An input to a workload's experts. `check` is for its last batch."""

    def __init__(self, workload: ExpertsWorkload, x: Tensor) -> None:
        self.workload, self.x, self.last = workload, x, workload.batch(len(x))

    @property
    def problem(self) -> ExpertsProblem:
        top_k = self.workload.sizes[1]
        return experts_op.describe(self.workload.module.packed, len(self.x), top_k, self.x.dtype)

    @functools.cached_property
    def _cold_turn(self) -> int:
        """After so many calls, the experts that one reached have left the cache."""
        reached = self.workload.expert_bytes * len(self.last.reached)
        return timing.copies_needed(reached, self.workload.device)

    @functools.cached_property
    def copies_needed(self) -> int:
        """Of the weights. Large stacks make do with fewer, as calls seldom share experts there."""
        fitting = _MOST_COPIED_BYTES // (self.workload.expert_bytes * self.workload.sizes[0])
        return min(self._cold_turn, max(fitting, 2))

    @functools.cached_property
    def batches(self) -> list[Batch]:
        count = round_up(max(_LEAST_BATCHES, self._cold_turn), self.copies_needed)
        return [*(self.workload.batch(len(self.x)) for _ in range(count - 1)), self.last]

    def calls(self, copies: list[Any], make: Callable[[], Any]) -> list[tuple[Any, Batch]]:
        """Each batch with a copy of the weights. `copies` grows by `make` if it has too few."""
        copies += [make() for _ in range(self.copies_needed - len(copies))]
        return [(copies[i % self.copies_needed], batch) for i, batch in enumerate(self.batches)]

    def run(self, call: tuple[MXFP4Experts, Batch]) -> Tensor:
        module, batch = call
        y: Tensor = module(self.x, batch.ids, batch.weights)
        return y

    def forced(self, plan: ExpertsPlan) -> Callable[[tuple[MXFP4Experts, Batch]], Tensor]:
        """`run`, but with a given plan."""
        runner = backends.backend_of(self.workload.family).experts_runner(self.problem, plan)

        def run(call: tuple[MXFP4Experts, Batch]) -> Tensor:
            (module, batch), y = call, torch.empty_like(self.x)
            runner(self.x, Route(batch.ids, batch.weights, None), module.packed, y)
            return y

        return run

    def check(self, y: Tensor, tolerance: float | None = None) -> None:
        """Raise unless each row is right: to half a unit in the last place, or to `tolerance`."""
        expected = self.expectation
        summing = 2**-22 * (4 + max(self.workload.sizes[2:]) ** 0.5)
        errors = (y.double() - expected).norm(dim=1) / expected.norm(dim=1)
        wrong = ~(errors <= (tolerance or torch.finfo(self.x.dtype).eps / 2 + summing))
        if wrong.any():
            row = int(wrong.nonzero()[0])
            raise Mismatch(
                f"{int(wrong.sum())} of {len(y)} rows are wrong, first row {row}, "
                f"with a relative error of {errors[row].item():.3g}"
            )

    @functools.cached_property
    def expectation(self) -> Tensor:
        workload, module = self.workload, self.workload.module

        def product(stack: MXFP4Tensor, bias: Tensor | None) -> reference.Product:
            def weight_of(i: int) -> Tensor:
                return dequantize(MXFP4Tensor(stack.codes[i], stack.scales[i], stack.shape[1:]))

            return reference.stack_product(weight_of, bias, module.activations)

        products = product(workload.up, module.up_bias), product(workload.down, module.down_bias)
        ids, weights = self.last.ids, self.last.weights
        return reference.experts(self.x, ids, weights, products, module.nonlinearity).double()
