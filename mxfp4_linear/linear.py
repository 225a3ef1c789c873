"""The layer: it holds one packed copy of the weight and calls the op."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_linear import calls, ops, packing, warming
from mxfp4_linear.lazy_weight import LazyWeight, outside_compiled_graphs
from mxfp4_linear.packed import PackedWeight
from mxfp4_linear.planning import devices
from weight_tools import transforms
from weight_tools.codec import MXFP4Tensor, quantize, require_finite, require_weight_shape

STATE_VERSION = 2
_STORED_ACTIVATIONS = ("bf16", "mxfp8", "mxfp4")  # a state dict holds the index
_WEIGHT_KEYS = ("mxfp4_format", "weight_packed", "weight_scale")


class MXFP4Linear(nn.Module):
    """`y = A(x') @ self.dequantize().T + bias`, summed in fp32 and rounded to the dtype of x.

    `A` quantizes to `activations` ("mxfp4", "mxfp8", or "bf16" for not at all; "auto" picks the
    device's fastest). `x'` is x after `transform`, for which `weight` must already be made. With
    `batch_invariant`, a row's bits do not depend on how many rows come with it. `dtype` is that of
    `self.weight`; it defaults to the bias's, or to torch's default.
    """

    codes: Tensor
    scales: Tensor
    transform: Tensor | None
    bias: nn.Parameter | None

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
        super().__init__()
        if not isinstance(weight, MXFP4Tensor):
            raise TypeError(
                f"MXFP4Linear takes a quantized weight, not {type(weight).__name__}: "
                "use MXFP4Linear.from_linear(linear), or weight_tools.quantize(weight)"
            )
        self._weight_dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        if not self._weight_dtype.is_floating_point:
            raise ValueError(f"a layer's dtype is floating point, not {self._weight_dtype}")
        self._requested_activations = activations
        self._is_automatic = activations == "auto"
        self._pack(weight, batch_invariant)
        self.out_features, self.in_features = weight.shape
        if not self.codes.is_meta:
            require_finite(weight, "the weight")
        if bias is not None:
            if bias.shape != (self.out_features,):
                raise ValueError(f"the bias must be [{self.out_features}], not {list(bias.shape)}")
            bias = nn.Parameter(bias.detach().to(self.codes.device, copy=True), requires_grad=False)
        self.register_parameter("bias", bias)
        self._set_transform(transform)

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
        weight, matrices = linear.weight.detach(), _matrices(transform)
        _require_matrix(weight)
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
    def weight(self) -> Tensor:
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
        if torch._C._is_any_autocast_enabled():
            x = calls.autocast(x)
        return ops.linear(x, self.packed)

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
            codes = weight.codes.index_copy(0, rows, new.codes)
            scales = weight.scales.index_copy(0, rows, new.scales)
            self._replace(MXFP4Tensor(codes, scales, weight.shape), self.transform)

    def scale_weight(self, factor: float) -> None:
        """Multiply the weight by `factor`: exactly, if that is a power of two."""
        self._replace(quantize(self.dequantize() * factor), self.transform)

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

    def _set_transform(self, transform: Tensor | str | None) -> None:
        matrices = _matrices(transform)
        if matrices is not None:
            transforms.require_usable(matrices, self.in_features)
            matrices = matrices.to(self.codes.device).clone(memory_format=torch.contiguous_format)
        self.register_buffer("transform", matrices)

    def _repack_if_moved(self) -> None:
        if self.codes.device != self._packed_on:
            self._pack(self.quantized_weight(), self.spec.batch_invariant)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to(), .cuda() and .half(). The buffers keep their dtype and their order."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            is_altered = moved.dtype != tensor.dtype or not moved.is_contiguous()
            return tensor.to(moved.device) if is_buffer and is_altered else moved

        self._weight_dtype = fn(self.codes.new_empty(0, dtype=self._weight_dtype)).dtype
        super()._apply(move, recurse)
        self._repack_if_moved()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repack_if_moved()  # torch.load's map_location moves buffers behind our back

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self.quantized_weight()
        recipe = _STORED_ACTIVATIONS.index(self.activations), self.transform is not None
        header = torch.tensor([STATE_VERSION, *weight.shape, *recipe], device="cpu")
        for key, tensor in zip(_WEIGHT_KEYS, (header, weight.codes, weight.scales), strict=True):
            destination[prefix + key] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.transform is not None:  # layers may share one, and writers drop what is shared
            destination[prefix + "transform"] = self.transform.clone()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        missing = [prefix + key for key in _WEIGHT_KEYS if prefix + key not in state_dict]
        header, codes, scales = (state_dict.pop(prefix + key, None) for key in _WEIGHT_KEYS)
        missing_keys.extend(missing)
        if not missing:
            try:
                assign = local_metadata.get("assign_to_params_buffers", False)
                self._load_weight(
                    header, codes, scales, state_dict.get(prefix + "transform"), assign
                )
            except ValueError as error:
                error_msgs.append(f"{prefix}weight_packed: {error}")
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(
        self, header: Tensor, codes: Tensor, scales: Tensor, transform: Tensor | None, assign: bool
    ) -> None:
        version, *shape = header.tolist()
        if version not in (1, STATE_VERSION):
            raise ValueError(f"this release reads format versions 1 and 2, not {version}")
        activations = "auto"
        if version > 1:
            *shape, index, has_transform = shape
            if index not in range(len(_STORED_ACTIVATIONS)):
                raise ValueError(f"the stored activations, number {index}, are unknown")
            if has_transform and transform is None:
                raise ValueError("the weight was made for a transform, which the state dict lacks")
            activations = _STORED_ACTIVATIONS[index]
        if shape != [self.out_features, self.in_features]:
            raise ValueError(
                f"the stored weight is {shape}, the layer's {[self.out_features, self.in_features]}"
            )
        weight = MXFP4Tensor(codes, scales, torch.Size(shape))
        self._replace(weight, transform, assign, activations if self._is_automatic else None)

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
        if transform is not None:
            transforms.require_usable(transform, self.in_features)
        self._requested_activations = activations or self._requested_activations
        before = dict(self.named_buffers(recurse=False))
        self._pack(weight if assign else weight.to(self.codes.device), self.spec.batch_invariant)
        # A weight means nothing without its transform, so the two are replaced together.
        self._set_transform(transform)
        # A captured graph reads the old storage, so fill that wherever it fits.
        for name, new in list(self.named_buffers(recurse=False)):
            old = before.get(name)
            if not assign and old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                with torch.inference_mode(old.is_inference()):
                    setattr(self, name, old.copy_(new))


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


def _matrices(transform: Tensor | str | None) -> Tensor | None:
    if isinstance(transform, Tensor):
        return (
            transform.detach().float() if transform.dtype == torch.float64 else transform.detach()
        )
    if transform not in (None, "none", "hadamard"):
        raise ValueError(f"unknown transform {transform!r}: pass None, 'hadamard' or a tensor")
    return transforms.hadamard() if transform == "hadamard" else None
