"""One rank's share of a linear layer: the tensors that it takes, and the weight that they make."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.integrations.serving.decisions import Recipe
from mxfp4_linear.ops import packing
from weight_tools.checkpoint.scheme import InputTransform
from weight_tools.codec import BLOCK, MXFP4Tensor, quantize, require_finite
from weight_tools.layouts.plain import round_up
from weight_tools.transforms import transform_weight

SCALES = "weight_scale"
LARGEST_TP = 64


class Columns(NamedTuple):
    """A rank's share of K, which may begin or end inside a block.

    It takes those blocks whole, so that its codes are the whole weight's, and its inputs are padded
    with zeros to match.
    """

    k: int  # of the whole layer
    rank: int = 0
    ranks: int = 1

    @property
    def own(self) -> range:
        width = self.k // self.ranks
        return range(self.rank * width, (self.rank + 1) * width)

    @property
    def held(self) -> range:
        return range(self.own.start // BLOCK * BLOCK, min(round_up(self.own.stop, BLOCK), self.k))

    @property
    def padding(self) -> tuple[int, int]:
        return self.own.start - self.held.start, self.held.stop - self.own.stop

    def suited(self, recipe: Recipe) -> Recipe:
        """`recipe`, or what it gives way to where this share cannot take its transform."""
        return recipe.otherwise if recipe.otherwise and self.objection(recipe.transform) else recipe

    def objection(self, transform: InputTransform | None) -> str | None:
        if transform is None or len(self.own) % transform.size == 0:
            return None
        blocks, left_over = divmod(self.k, transform.size)
        sizes = ", ".join(str(size) for size in range(1, LARGEST_TP + 1) if blocks % size == 0)
        remedy = (
            "put it in the ignore list" if left_over else f"use a tensor-parallel size of {sizes}"
        )
        return (
            f"has {len(self.own)} of its {self.k} inputs on each rank, which cuts its transform's "
            f"blocks of {transform.size}: {remedy}"
        )


class Matrix(NamedTuple):
    """A tensor for the server to fill, with the shard's rows and a run of the stored columns."""

    dtype: torch.dtype
    columns: range


@dataclass(frozen=True)
class Shard:
    name: str
    recipe: Recipe
    n: int
    parts: int  # of a fused layer
    columns: Columns

    def __post_init__(self) -> None:
        if objection := self.columns.objection(self.recipe.transform):
            raise ValueError(f"{self.name} {objection}")

    def matrices(self, dtype: torch.dtype) -> dict[str, Matrix]:
        held = self.columns.held
        if not self.recipe.is_packed:
            return {"weight": Matrix(dtype, held)}
        return {
            name: Matrix(torch.uint8, range(held.start // run, held.stop // run))
            for name, run in ((self.recipe.codes, 2), (SCALES, BLOCK))
        }

    def stored_transform(self) -> tuple[str, tuple[int, ...]] | None:
        """The name and shape of the tensor for the checkpoint's transform: one for each part."""
        transform = self.recipe.transform
        if not self.recipe.is_packed or transform is None or transform.tensor is None:
            return None
        blocks = [len(self.columns.held) // transform.size] * (transform.kind == "per_block")
        return transform.tensor, (self.parts, *blocks, transform.size, transform.size)

    def own_transform(self, whole: Tensor) -> Tensor:
        """This rank's matrices, of the whole layer's."""
        held, size = self.columns.held, whole.shape[-1]
        return whole[held.start // size : held.stop // size] if whole.dim() == 3 else whole

    def finish(self, tensors: dict[str, Tensor], batch_invariant: bool) -> PackedWeight:
        """The weight, from the filled `tensors`, which it empties."""
        recipe, matrices = self.recipe, self._transform(tensors)
        if recipe.is_packed:
            shape = torch.Size((self.n, len(self.columns.held)))
            q = MXFP4Tensor(tensors.pop(recipe.codes), tensors.pop(SCALES), shape)
        else:
            weight = tensors.pop("weight")
            if matrices is not None:
                weight = transform_weight(weight, matrices)
            q = quantize(weight, recipe.rule)
            del weight
        require_finite(q, self.name)
        transform = None if matrices is None else matrices.to(q.codes.device, copy=True)
        return packing.pack(q, recipe.activations, batch_invariant)._replace(transform=transform)

    def _transform(self, tensors: dict[str, Tensor]) -> Tensor | None:
        transform, stored = self.recipe.transform, self.stored_transform()
        if self.recipe.matrices is not None:
            return self.own_transform(self.recipe.matrices).contiguous()
        if stored is None:
            return None if transform is None else transform.matrices(None)
        by_part = tensors.pop(stored[0])
        require_finite(by_part, f"{self.name}.{stored[0]}")
        if not (by_part == by_part[0]).all():
            raise ValueError(
                f"servers run {self.name} as one layer, but its parts have different transforms: "
                "convert the original model with `mxfp4 convert`"
            )
        # The matrix cores take bf16 matrices in one pass, and fp32 ones in three.
        narrow = by_part[0].bfloat16()
        return narrow if torch.equal(narrow.float(), by_part[0]) else by_part[0]
