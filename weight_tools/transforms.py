"""Block transforms: a small invertible matrix applied to each block of a layer's inputs.

Inputs become `x @ T.T` block by block and the weight takes the inverse, so their product is
unchanged while outliers spread over the block. `matrices` is one [G, G] matrix for every block,
or [K / G, G, G].
"""

import torch
from torch import Tensor

from weight_tools.codec import BLOCK

MAX_BLOCK = 128


def hadamard(size: int = BLOCK, dtype: torch.dtype = torch.float32) -> Tensor:
    """Sylvester's Hadamard matrix over sqrt(size): symmetric, and its own inverse."""
    _require_block_size(size)
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device="cpu")
    matrix = step[:1, :1]
    while len(matrix) < size:
        matrix = torch.kron(step, matrix)
    return (matrix / size**0.5).to(dtype)


def block_size(matrices: Tensor, width: int) -> int:
    """G, after checking that `matrices` can transform rows of `width` elements."""
    shape = list(matrices.shape)
    if len(shape) not in (2, 3) or shape[-1] != shape[-2] or not matrices.is_floating_point():
        raise ValueError(
            f"a transform is floating point and [G, G] or [K/G, G, G], not {matrices.dtype} {shape}"
        )
    size = shape[-1]
    _require_block_size(size)
    if width % size:
        raise ValueError(f"the transform's block size {size} does not divide the width {width}")
    if len(shape) == 3 and shape[0] != width // size:
        raise ValueError(
            f"a width of {width} has {width // size} blocks of {size}, "
            f"but the transform has {shape[0]} matrices"
        )
    return size


def require_usable(matrices: Tensor, width: int) -> None:
    """`block_size`'s checks, and those that read the values."""
    block_size(matrices, width)
    if not matrices.is_meta and not matrices.isfinite().all():
        raise ValueError("the transform holds non-finite values (NaN or infinity)")


def apply_blocks(x: Tensor, matrices: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """`x @ T.T` for each block of the last dimension, summed in fp32 (fp64 for fp64 inputs)."""
    size = block_size(matrices, x.shape[-1])
    sums = torch.promote_types(x.dtype, torch.float32)
    blocks = x.to(sums).unflatten(-1, (x.shape[-1] // size, size))
    equation = "...bj,ij->...bi" if matrices.dim() == 2 else "...bj,bij->...bi"
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        product = torch.einsum(equation, blocks, matrices.to(sums))
    return product.flatten(-2).to(out_dtype or x.dtype).contiguous()


def transform_weight(w: Tensor, matrices: Tensor) -> Tensor:
    """The weight that gives, on transformed inputs, what `w` gave on plain ones.

    It keeps the dtype of `w`, as compressed-tensors does, so both quantize to the same codes.
    """
    block_size(matrices, w.shape[-1])
    inverse, singular = torch.linalg.inv_ex(matrices.to("cpu", torch.float64))
    if singular.any() or not inverse.isfinite().all():
        raise ValueError("the transform has a singular or non-finite matrix: it must be invertible")
    # Sums in fp32 would round a few values the other way; fp64 takes memory, so go in bands.
    inverse, bands = inverse.mT.to(w.device), w.reshape(-1, w.shape[-1]).split(256)
    return torch.cat([apply_blocks(b.double(), inverse, w.dtype) for b in bands]).view(w.shape)


def _require_block_size(size: int) -> None:
    if not 1 <= size <= MAX_BLOCK or size & (size - 1):
        raise ValueError(
            f"a transform's block size is a power of two up to {MAX_BLOCK}, not {size}"
        )
