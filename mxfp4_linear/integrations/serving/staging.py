"""A linear layer's shard, filled with plain values by a server's loader and packed once it is full.

A packed checkpoint comes this way too, as its exact values. So whatever the model's loader does to
a weight's rows, such as fusing or reordering them, is done to their scales as well.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.integrations.serving.shards import SCALES, Shard
from weight_tools.codec import dequantize, quantize, require_finite
from weight_tools.model.entries import Entry

# The quantizer's. A checkpoint may have one of half this, whose values then come back a little off.
_LEAST_SCALE = 2.0**-126


class Staging:
    def __init__(
        self, shard: Shard, parts: Sequence[Entry], dtype: torch.dtype, device: torch.device
    ) -> None:
        """`parts` are needed where the checkpoint holds the layer packed."""
        self.shard, self._parts, self._device = shard, parts, device
        self._dtype = torch.bfloat16 if shard.recipe.is_packed else dtype
        self._values: Tensor | None = None

    @property
    def values(self) -> Tensor:
        """The tensor to fill. NaN marks what has not come."""
        if self._values is None:
            shape = self.shard.n, len(self.shard.columns.held)
            self._values = torch.full(shape, torch.nan, dtype=self._dtype, device=self._device)
        return self._values

    @property
    def is_full(self) -> bool:
        return not self.values.isnan().any()

    def finish(self, batch_invariant: bool) -> PackedWeight:
        tensors = self._as_stored() if self.shard.recipe.is_packed else {"weight": self.values}
        self._values = None
        return self.shard.finish(tensors, batch_invariant)

    def _as_stored(self) -> dict[str, Tensor]:
        shard, transform = self.shard, self.shard.recipe.transform
        q = quantize(self.values, "floor")
        require_finite(q, shard.name)
        if not torch.allclose(dequantize(q, self._dtype), self.values, rtol=0, atol=_LEAST_SCALE):
            raise ValueError(
                f"the model's loader changes the values of {shard.name}, which would round them "
                "a second time: serve the original model, or convert it with that layer ignored"
            )
        tensors = {shard.recipe.codes: q.codes, SCALES: q.scales}
        if transform and (stored := shard.stored_transform()):
            held = filter(None, (part.matrix.transform_tensor for part in self._parts))
            matrices = [shard.own_transform(transform.matrices(each.read())) for each in held]
            tensors[stored[0]] = torch.stack(matrices).float()
        return tensors
