"""The layer: it holds one packed copy of the weight and calls the op."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mxfp4_linear import ops, packing
from weight_tools import transforms
from weight_tools.codec import MXFP4Tensor, quantize, require_finite

STATE_VERSION = 1
_WEIGHT_KEYS = ("mxfp4_format", "weight_packed", "weight_scale")


class MXFP4Linear(nn.Module):
    """`y = A(x') @ self.dequantize().T + bias`, summed in fp32 and rounded to the dtype of x.

    `A` quantizes to `activations` ("mxfp4", "mxfp8", or "bf16" for not at all; "auto" picks the
    device's fastest). `x'` is x after `transform`, for which `weight` must already be made. With
    `batch_invariant`, a row's bits do not depend on how many rows come with it.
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
    ) -> None:
        super().__init__()
        if not isinstance(weight, MXFP4Tensor):
            raise TypeError(
                f"MXFP4Linear takes a quantized weight, not {type(weight).__name__}: "
                "use MXFP4Linear.from_linear(linear), or weight_tools.quantize(weight)"
            )
        self._requested_activations = activations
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
        weight = linear.weight.detach()
        matrices = _matrices(transform)
        if matrices is not None:
            weight = transforms.transform_weight(weight, matrices)
        return cls(
            quantize(weight, rule),
            linear.bias,
            activations=activations,
            transform=matrices,
            batch_invariant=batch_invariant,
        )

    @property
    def activations(self) -> str:
        return self.spec.activations

    def forward(self, x: Tensor) -> Tensor:
        # Read directly: nn.Module's attribute look-up costs about a microsecond each.
        held: dict[str, Any] = self._buffers
        bias = self._parameters["bias"]
        return ops.linear(x, held["codes"], held["scales"], bias, held["transform"], self.spec)

    def dequantize(self) -> Tensor:
        """The fp32 [N, K] weight that the layer multiplies by."""
        return packing.dequantize(self.codes, self.scales, self.spec)

    def quantized_weight(self) -> MXFP4Tensor:
        """The weight in plain MXFP4, whatever its layout in memory."""
        return packing.unpack(self.codes, self.scales, self.spec)

    def warm_up(self, max_tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compile now all that inputs of up to `max_tokens` rows can need."""
        operands = self.codes, self.scales, self.bias, self.transform
        ops.warm_up(*operands, self.spec, dtype, max_tokens)

    def extra_repr(self) -> str:
        text = f"in_features={self.in_features}, out_features={self.out_features}"
        text += f", bias={self.bias is not None}, activations={self.activations}"
        return text if self.transform is None else f"{text}, transform={list(self.transform.shape)}"

    def _pack(self, weight: MXFP4Tensor, batch_invariant: bool) -> None:
        codes, scales, self.spec = packing.pack(
            weight, self._requested_activations, batch_invariant
        )
        self._packed_on = codes.device
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def _set_transform(self, transform: Tensor | str | None) -> None:
        matrices = _matrices(transform)
        if matrices is not None:
            transforms.block_size(matrices, self.in_features)
            matrices = matrices.to(self.codes.device).clone(memory_format=torch.contiguous_format)
        self.register_buffer("transform", matrices)

    def _repack_if_moved(self) -> None:
        if self.codes.device != self._packed_on:
            self._pack(self.quantized_weight(), self.spec.batch_invariant)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to(), .cuda() and .half(). Only the bias may change dtype."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(moved.device) if is_buffer and moved.dtype != tensor.dtype else moved

        super()._apply(move, recurse)
        self._repack_if_moved()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repack_if_moved()  # torch.load's map_location moves buffers behind our back

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self.quantized_weight()
        header = torch.tensor([STATE_VERSION, *weight.shape], device="cpu")
        for key, tensor in zip(_WEIGHT_KEYS, (header, weight.codes, weight.scales), strict=True):
            destination[prefix + key] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        if version != STATE_VERSION:
            raise ValueError(f"this release reads format version {STATE_VERSION}, not {version}")
        if shape != [self.out_features, self.in_features]:
            raise ValueError(
                f"the stored weight is {shape}, the layer's {[self.out_features, self.in_features]}"
            )
        weight = MXFP4Tensor(codes, scales, torch.Size(shape))
        require_finite(weight, "the weight")
        if transform is not None:
            transforms.block_size(transform, self.in_features)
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


def _matrices(transform: Tensor | str | None) -> Tensor | None:
    if isinstance(transform, Tensor):
        return (
            transform.detach().float() if transform.dtype == torch.float64 else transform.detach()
        )
    if transform not in (None, "none", "hadamard"):
        raise ValueError(f"unknown transform {transform!r}: pass None, 'hadamard' or a tensor")
    return transforms.hadamard() if transform == "hadamard" else None
