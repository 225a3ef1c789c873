"""What the layers share: buffers in a device's layout, which moves and loads must keep right."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from weight_tools import auto, transforms

STORED_ACTIVATIONS = ("bf16", "mxfp8", "mxfp4")  # a state dict holds the index


class PackedModule(nn.Module):
    """Its buffers are packed weights and transforms; its parameters are biases."""

    _is_hf_initialized = True  # or transformers would draw random weights for it
    _packed_on: torch.device
    _weight_keys: tuple[str, ...]  # in a state dict: the header, then plain codes and scales

    def __init__(self, activations: str) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which would make a dense weight
        self._requested_activations = auto.named(activations)
        self._is_automatic = activations == "auto"

    def _repack(self) -> None:
        """Put the weights into the layout of the device that they are now on."""
        raise NotImplementedError

    def _stored_weights(self) -> tuple[Tensor, ...]:
        """The tensors of `_weight_keys`."""
        raise NotImplementedError

    def _load_weights(self, stored: dict[str, Tensor], assign: bool) -> None:
        """Take weights and transforms, by their keys. A ValueError must leave all as it was."""
        raise NotImplementedError

    def _repack_if_moved(self) -> None:
        if next(self.buffers(recurse=False)).device != self._packed_on:
            self._repack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to(), .cuda() and .half(). The buffers keep their dtype and their order."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            is_altered = moved.dtype != tensor.dtype or not moved.is_contiguous()
            return tensor.to(moved.device) if is_buffer and is_altered else moved

        super()._apply(move, recurse)
        self._repack_if_moved()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repack_if_moved()  # torch.load's map_location moves buffers behind our back

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, tensor in zip(self._weight_keys, self._stored_weights(), strict=True):
            destination[prefix + key] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, _ in self.named_buffers(recurse=False, remove_duplicate=False):
            if prefix + name in destination:  # transforms can be shared, and writers drop repeats
                destination[prefix + name] = destination[prefix + name].clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        refuse_adapter(self, prefix, state_dict)
        names = *self._weight_keys, *self._buffers
        stored = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        missing = [prefix + key for key in self._weight_keys if key not in stored]
        missing_keys.extend(missing)
        for key in self._weight_keys:
            state_dict.pop(prefix + key, None)
        if not missing:
            try:
                self._load_weights(stored, local_metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                error_msgs.append(f"{prefix}{self._weight_keys[1]}: {error}")
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    @contextmanager
    def _replacing(self, assign: bool, activations: str | None = None) -> Iterator[None]:
        """Around new buffers. A layer on "auto" takes `activations`, if they are given."""
        if activations and self._is_automatic:
            self._requested_activations = activations
        before = dict(self.named_buffers(recurse=False))
        yield
        # A captured graph reads the old storage, so fill that wherever it fits.
        for name, new in list(self.named_buffers(recurse=False)):
            old = before.get(name)
            if not assign and old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                with torch.inference_mode(old.is_inference()):
                    setattr(self, name, old.copy_(new))

    def _set_transform(self, name: str, matrices: Tensor | None) -> None:
        if matrices is not None:
            matrices = matrices.to(self._packed_on).clone(memory_format=torch.contiguous_format)
        self.register_buffer(name, matrices)

    def _set_bias(self, name: str, bias: Tensor | None, shape: tuple[int, ...]) -> None:
        if bias is not None:
            if bias.shape != shape:
                raise ValueError(f"the {name} must be {list(shape)}, not {list(bias.shape)}")
            own = bias.detach().to(self._packed_on).clone(memory_format=torch.contiguous_format)
            bias = nn.Parameter(own, requires_grad=False)
        self.register_parameter(name, bias)


def refuse_adapter(module: nn.Module, prefix: str, keys: Iterable[str]) -> None:
    """PEFT would pass over the `keys` that it has no place for, and load the rest of an adapter."""
    own = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
    if any("lora_" in key and key.partition(".")[0] not in module._modules for key in own):
        what = "a layer's `weight`" if isinstance(module, nn.Linear) else "routed experts"
        raise ValueError(
            f"the adapter changes {what} ({prefix[:-1]}), which MXFP4 holds packed: merge it "
            "into the unquantized model first, or put that module in the ignore list"
        )


def stored_activations(index: int) -> str:
    if index not in range(len(STORED_ACTIVATIONS)):
        raise ValueError(f"the stored activations, number {index}, are unknown")
    return STORED_ACTIVATIONS[index]


def stored_transform(stored: dict[str, Tensor], name: str, is_needed: int) -> Tensor | None:
    if is_needed and name not in stored:
        raise ValueError(f"the weight was made for a {name}, which the state dict lacks")
    return stored.get(name)


def matrices_of(transform: Tensor | str | None, width: int) -> Tensor | None:
    """The matrices that a layer's `transform` argument stands for, checked for rows of `width`."""
    if isinstance(transform, Tensor):
        matrices = transform.detach()
        matrices = matrices.float() if matrices.dtype == torch.float64 else matrices
    elif transform == "hadamard":
        matrices = transforms.hadamard()
    elif transform in (None, "none"):
        return None
    else:
        raise ValueError(f"unknown transform {transform!r}: pass None, 'hadamard' or a tensor")
    transforms.require_usable(matrices, width)
    return matrices
