"""Routed experts: the module holds one packed copy of all their weights and calls the op."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_linear.backends.packed import PackedExperts, PackedWeight
from mxfp4_linear.modules.packed import (
    STORED_ACTIVATIONS,
    PackedModule,
    matrices_of,
    stored_activations,
    stored_transform,
)
from mxfp4_linear.ops import calls, packing, warming
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.planning import devices
from mxfp4_linear.reference.nonlinearity import NAMES, Nonlinearity
from weight_tools import transforms
from weight_tools.codec import MXFP4Tensor, dequantize, quantize, require_finite

STATE_VERSION = 1

_One = Tensor | str | None
Transform = _One | tuple[_One, _One]  # for both projections' inputs, or for each


class MXFP4Experts(PackedModule):
    """For each token, the weighted sum of what its experts give.

    An expert gives `d = A(h') @ down.T + down_bias`, where `h = f(A(x') @ up.T + up_bias)`. Sums
    are in fp32; h, d and the result are each rounded to the dtype of x. `A`, the primes and
    `batch_invariant` are as in `MXFP4Linear`, and all experts share their transforms.

    `up` is [E, 2I, H] with the gate's rows first, or [E, I, H] for "relu2"; `down` is [E, H, I].
    `f` is `Nonlinearity.named(nonlinearity, limit, alpha, beta)`. With `weights_on_input`, the
    router's weight multiplies x instead of d.
    """

    up_codes: Tensor
    up_scales: Tensor
    up_transform: Tensor | None
    up_bias: nn.Parameter | None
    down_codes: Tensor
    down_scales: Tensor
    down_transform: Tensor | None
    down_bias: nn.Parameter | None
    _weight_keys = "mxfp4_format", "up_packed", "up_scale", "down_packed", "down_scale"

    def __init__(
        self,
        up: MXFP4Tensor,
        down: MXFP4Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        nonlinearity: str = "silu",
        activations: str = "auto",
        *,
        limit: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        transform: Transform = None,
        weights_on_input: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(activations)
        if not (isinstance(up, MXFP4Tensor) and isinstance(down, MXFP4Tensor)):
            raise TypeError(
                "MXFP4Experts takes quantized weights: use MXFP4Experts.from_weights(up, down), "
                "or weight_tools.quantize on each"
            )
        self.nonlinearity = Nonlinearity.named(nonlinearity, limit, alpha, beta)
        self.weights_on_input, self.batch_invariant = weights_on_input, batch_invariant
        sizes = packing.experts_sizes(up.shape, down.shape, self.nonlinearity)
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        self._set_weights(up, down, *self._checked(up, down, transform))
        self._set_bias("up_bias", up_bias, tuple(up.shape[:2]))
        self._set_bias("down_bias", down_bias, tuple(down.shape[:2]))

    @classmethod
    def from_weights(
        cls,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        nonlinearity: str = "silu",
        activations: str = "auto",
        *,
        rule: str = "even",
        transform: Transform = None,
        **options: Any,
    ) -> Self:
        """Quantize stacks on their device, piece by piece. `options` are the constructor's."""
        _, *widths = packing.experts_sizes(up.shape, down.shape, Nonlinearity.named(nonlinearity))
        devices.resolve_activations(activations, devices.PORTABLE)  # refuses an unknown name
        first, second = _matrices(transform, *widths)
        quantized = _quantize_stack(up, first, rule), _quantize_stack(down, second, rule)
        biases = up_bias, down_bias
        return cls(
            *quantized, *biases, nonlinearity, activations, transform=(first, second), **options
        )

    @property
    def activations(self) -> str:
        return self._specs[0].activations

    @property
    def packed(self) -> PackedExperts:
        # Read directly: nn.Module's attribute look-up costs about a microsecond each.
        held: dict[str, Any] = self._buffers
        biases, (up, down) = self._parameters, self._specs
        return PackedExperts(
            PackedWeight(
                held["up_codes"], held["up_scales"], biases["up_bias"], held["up_transform"], up
            ),
            PackedWeight(
                held["down_codes"],
                held["down_scales"],
                biases["down_bias"],
                held["down_transform"],
                down,
            ),
            self.nonlinearity,
            self.weights_on_input,
        )

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None
    ) -> Tensor:
        """x [..., H], integers [..., k] and floats [..., k] -> [..., H].

        An id that names no expert, such as -1, adds nothing. With `expert_map`, an id names that
        entry of it, which holds the expert's place in this module or -1.
        """
        return experts_op.experts(calls.autocast(x), ids, weights, self.packed, expert_map)

    def quantized_weights(self) -> tuple[MXFP4Tensor, MXFP4Tensor]:
        """(up, down) in plain MXFP4, whatever their layout in memory."""
        return packing.unpack_experts(self.packed)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """(up, down) in fp32, as the module multiplies by them."""
        up, down = self.quantized_weights()
        return dequantize(up), dequantize(down)

    def warm_up(
        self, max_tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16, **route: Any
    ) -> None:
        """Compile now all that up to `max_tokens` can need. `route` is as in `warm_up_experts`."""
        warming.warm_up_experts([self.packed], dtype, max_tokens, top_k, **route)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, nonlinearity={self.nonlinearity.name}, "
            f"activations={self.activations}"
        )

    def _checked(
        self, up: MXFP4Tensor, down: MXFP4Tensor, transform: Transform
    ) -> tuple[Tensor | None, Tensor | None]:
        """The two transforms' matrices, once the weights are known to be finite."""
        if not up.codes.is_meta:
            require_finite(up, "the experts' up weight")
            require_finite(down, "the experts' down weight")
        return _matrices(transform, self.hidden_size, self.intermediate_size)

    def _set_weights(
        self, up: MXFP4Tensor, down: MXFP4Tensor, first: Tensor | None, second: Tensor | None
    ) -> None:
        options = self.nonlinearity, self._requested_activations, self.batch_invariant
        packed = packing.pack_experts(up, down, *options)
        self._specs, self._packed_on = (packed.up.spec, packed.down.spec), packed.up.codes.device
        for name, weight, matrices in ("up", packed.up, first), ("down", packed.down, second):
            self.register_buffer(f"{name}_codes", weight.codes, persistent=False)
            self.register_buffer(f"{name}_scales", weight.scales, persistent=False)
            self._set_transform(f"{name}_transform", matrices)

    def _repack(self) -> None:
        self._set_weights(*self.quantized_weights(), self.up_transform, self.down_transform)

    def _identity(self) -> list[int]:
        """What a stored state must share with this module."""
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        return [*sizes, NAMES.index(self.nonlinearity.name)]

    def _stored_weights(self) -> tuple[Tensor, ...]:
        up, down = self.quantized_weights()
        header = [STATE_VERSION, *self._identity(), STORED_ACTIVATIONS.index(self.activations)]
        header += [self.up_transform is not None, self.down_transform is not None]
        return torch.tensor(header, device="cpu"), up.codes, up.scales, down.codes, down.scales

    def _load_weights(self, stored: dict[str, Tensor], assign: bool) -> None:
        version, *header = stored["mxfp4_format"].tolist()
        if version != STATE_VERSION:
            raise ValueError(f"this release reads format version {STATE_VERSION}, not {version}")
        *identity, index, has_first, has_second = header
        if identity != self._identity():
            raise ValueError(
                f"the stored [E, H, I, nonlinearity] is {identity}, the module's {self._identity()}"
                f", where the nonlinearities count from 0: {', '.join(NAMES)}"
            )
        count, hidden, intermediate, _ = identity
        rows = self.nonlinearity.rows(intermediate)
        up = MXFP4Tensor(stored["up_packed"], stored["up_scale"], torch.Size((count, rows, hidden)))
        down = MXFP4Tensor(
            stored["down_packed"], stored["down_scale"], torch.Size((count, hidden, intermediate))
        )
        first = stored_transform(stored, "up_transform", has_first)
        second = stored_transform(stored, "down_transform", has_second)
        matrices = self._checked(up, down, (first, second))
        device = up.codes.device if assign else self._packed_on
        with self._replacing(assign, stored_activations(index)):
            self._set_weights(up.to(device), down.to(device), *matrices)


def _matrices(
    transform: Transform, hidden: int, intermediate: int
) -> tuple[Tensor | None, Tensor | None]:
    first, second = transform if isinstance(transform, tuple) else (transform, transform)
    return matrices_of(first, hidden), matrices_of(second, intermediate)


def _quantize_stack(stack: Tensor, matrices: Tensor | None, rule: str) -> MXFP4Tensor:
    def quantize_one(weight: Tensor) -> tuple[Tensor, Tensor]:
        q = quantize(
            weight if matrices is None else transforms.transform_weight(weight, matrices), rule
        )
        return q.codes, q.scales

    stack = stack.detach()
    return MXFP4Tensor(
        *packing.in_pieces(lambda part: quantize_one(stack[part]), stack.shape), stack.shape
    )
