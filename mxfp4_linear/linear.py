"""The layer: it holds one packed copy of the weight and calls the op."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.modules.lazy_weight import LazyWeight, outside_compiled_graphs
from mxfp4_linear.modules.packed import (
    STORED_ACTIVATIONS,
    PackedModule,
    matrices_of,
    stored_activations,
    stored_transform,
)
from mxfp4_linear.ops import calls, packing, warming
from mxfp4_linear.ops import linear as linear_op
from mxfp4_linear.planning import devices
from weight_tools import transforms
from weight_tools.checkpoint.matrices import dequantize_mxfp4
from weight_tools.codec import MXFP4Tensor, quantize, require_finite, require_weight_shape

STATE_VERSION = 2


class MXFP4Linear(PackedModule, nn.Linear):
    """`y = A(x') @ self.dequantize().T + bias`, summed in fp32 and rounded to the dtype of x.

    `A` quantizes to `activations` ("mxfp4", "mxfp8", or "bf16" for not at all; "auto" picks the
    device's fastest). `x'` is x after `transform`, for which `weight` must already be made. With
    `batch_invariant`, a row's bits do not depend on how many rows come with it. `dtype` is that of
    `self.weight`; it defaults to the bias's, or to torch's default.

    It is an nn.Linear so that PEFT adapts it. The weight is frozen; x and the bias get gradients.
    """

    codes: Tensor
    scales: Tensor
    transform: Tensor | None
    bias: nn.Parameter | None  # type: ignore[assignment]
    _weight_keys = "mxfp4_format", "weight_packed", "weight_scale"

    def __init__(
        self,
        weight: MXFP4Tensor,
        bias: Tensor | None = None,
        *,
        activations: str = "auto",
        transform: Tensor | str | None = None,
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activations)
        if not isinstance(weight, MXFP4Tensor):
            raise TypeError(
                f"MXFP4Linear takes a quantized weight, not {type(weight).__name__}: "
                "use MXFP4Linear.from_linear(linear), or weight_tools.quantize(weight)"
            )
        self._weight_dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        if not self._weight_dtype.is_floating_point:
            raise ValueError(f"a layer's dtype is floating point, not {self._weight_dtype}")
        self._pack(weight, batch_invariant)
        self.out_features, self.in_features = weight.shape
        if not self.codes.is_meta:
            require_finite(weight, "the weight")
        self._set_bias("bias", bias, (self.out_features,))
        self._set_transform("transform", matrices_of(transform, self.in_features))

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        activations: str = "auto",
        rule: str = "even",
        transform: Tensor | str | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """Quantize `linear` on its device. `transform` is "hadamard", [G, G] or [K/G, G, G]."""
        weight = linear.weight.detach()
        _require_matrix(weight)
        matrices = matrices_of(transform, weight.shape[1])
        devices.resolve_activations(activations, devices.PORTABLE)  # refuses an unknown name
        return cls(
            _quantize(weight, matrices, rule),
            linear.bias,
            activations=activations,
            transform=matrices,
            batch_invariant=batch_invariant,
            dtype=weight.dtype,
        )

    @property
    def activations(self) -> str:
        return self.spec.activations

    @property
    @outside_compiled_graphs
    def weight(self) -> Tensor:  # type: ignore[override]
        """What `read_weight` gives, for code written for nn.Linear. It is made only when used."""
        shape = self.out_features, self.in_features
        like = torch.empty(shape, dtype=self._weight_dtype, device="meta")
        return LazyWeight(self, like, self.codes.device)

    @property
    def packed(self) -> PackedWeight:
        # Read directly: nn.Module's attribute look-up costs about a microsecond each.
        held: dict[str, Any] = self._buffers
        bias = self._parameters["bias"]
        return PackedWeight(held["codes"], held["scales"], bias, held["transform"], self.spec)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.write_weight(value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        return linear_op.linear(calls.autocast(x), self.packed)

    def dequantize(self) -> Tensor:
        """The fp32 [N, K] weight that the layer multiplies by."""
        return packing.dequantize(self.packed)

    def quantized_weight(self) -> MXFP4Tensor:
        """The weight in plain MXFP4, whatever its layout in memory."""
        return packing.unpack(self.packed)

    def read_weight(self) -> Tensor:
        """The [N, K] matrix for inputs that are not transformed, in the layer's dtype."""
        weight = self.dequantize()
        if self.transform is not None:
            weight = transforms.apply_blocks(weight, self.transform.mT)
        return weight.to(self._weight_dtype)

    @outside_compiled_graphs
    def write_weight(self, values: Tensor) -> None:
        """Quantize `values` in place of `read_weight()`. Rows that are the same keep their bits."""
        shape = self.out_features, self.in_features
        if not isinstance(values, Tensor) or values.shape != shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"this layer's weight is a tensor of {list(shape)}, not {found}")
        if isinstance(values, LazyWeight) and values.owner is self and values.is_whole():
            return  # `layer.weight /= 2` ends so
        if self.codes.is_meta:
            return self._replace(_quantize(values.detach(), self.transform), self.transform, True)
        values = values.detach().to(self.codes.device)
        weight = self.quantized_weight()
        rows = (values != self.read_weight()).any(1).nonzero()[:, 0]
        if len(rows):
            new = _quantize(values[rows], self.transform)
            _require_kept(self.read_weight()[rows], values[rows], new, self.transform)
            codes = weight.codes.index_copy(0, rows, new.codes)
            scales = weight.scales.index_copy(0, rows, new.scales)
            self._replace(MXFP4Tensor(codes, scales, weight.shape), self.transform)

    def scale_weight(self, factor: float) -> None:
        """Multiply the weight by `factor`: exactly, if that is a power of two."""
        old = self.dequantize()
        new = quantize(wanted := old * factor)
        if not old.is_meta:
            _require_kept(old, wanted, new, None)
        self._replace(new, self.transform)

    def warm_up(self, max_tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compile now all that inputs of up to `max_tokens` rows can need."""
        warming.warm_up([self.packed], dtype, max_tokens)

    def extra_repr(self) -> str:
        text = f"in_features={self.in_features}, out_features={self.out_features}"
        text += f", bias={self.bias is not None}, activations={self.activations}"
        return text if self.transform is None else f"{text}, transform={list(self.transform.shape)}"

    def _pack(self, weight: MXFP4Tensor, batch_invariant: bool) -> None:
        codes, scales, _, _, self.spec = packing.pack(
            weight, self._requested_activations, batch_invariant
        )
        self._packed_on = codes.device
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def _repack(self) -> None:
        self._pack(self.quantized_weight(), self.spec.batch_invariant)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._weight_dtype = fn(self.codes.new_empty(0, dtype=self._weight_dtype)).dtype
        return super()._apply(fn, recurse)

    def _stored_weights(self) -> tuple[Tensor, ...]:
        weight = self.quantized_weight()
        recipe = STORED_ACTIVATIONS.index(self.activations), self.transform is not None
        header = torch.tensor([STATE_VERSION, *weight.shape, *recipe], device="cpu")
        return header, weight.codes, weight.scales

    def _load_weights(self, stored: dict[str, Tensor], assign: bool) -> None:
        version, *shape = stored["mxfp4_format"].tolist()
        if version not in (1, STATE_VERSION):
            raise ValueError(f"this release reads format versions 1 and 2, not {version}")
        activations, has_transform = "auto", False
        if version > 1:
            *shape, index, has_transform = shape
            activations = stored_activations(index)
        if shape != [self.out_features, self.in_features]:
            raise ValueError(
                f"the stored weight is {shape}, the layer's {[self.out_features, self.in_features]}"
            )
        weight = MXFP4Tensor(stored["weight_packed"], stored["weight_scale"], torch.Size(shape))
        transform = stored_transform(stored, "transform", has_transform)
        self._replace(weight, transform, assign, activations)

    def _replace(
        self,
        weight: MXFP4Tensor,
        transform: Tensor | None,
        assign: bool = False,
        activations: str | None = None,
    ) -> None:
        """With `assign` the layer moves to the device of `weight`. A refusal changes nothing."""
        if not weight.codes.is_meta:
            require_finite(weight, "the weight")
        matrices = matrices_of(transform, self.in_features)
        # A weight means nothing without its transform, so the two are replaced together.
        with self._replacing(assign, activations):
            self._pack(
                weight if assign else weight.to(self.codes.device), self.spec.batch_invariant
            )
            self._set_transform("transform", matrices)


def _require_kept(old: Tensor, wanted: Tensor, new: MXFP4Tensor, transform: Tensor | None) -> None:
    """Rounding undoes a small change, such as an adapter's."""
    lost = dequantize_mxfp4(new, transform, torch.float32) - wanted
    if lost.norm() > (wanted.float() - old).norm() / 2:
        raise ValueError(
            "this change is too small for an MXFP4 weight, whose rounding would lose most of it: "
            "make it before quantizing. An adapter also runs without being merged"
        )


def _require_matrix(weight: Tensor) -> None:
    if weight.dim() != 2:
        raise ValueError(f"a linear layer's weight is [N, K], not {list(weight.shape)}")
    require_weight_shape(*weight.shape)


def _quantize(weight: Tensor, matrices: Tensor | None, rule: str = "even") -> MXFP4Tensor:
    if isinstance(weight, LazyWeight):
        weight = weight.clone()  # once, not for every chunk
    if matrices is not None:
        weight = transforms.transform_weight(weight, matrices)
    return quantize(weight, rule)
