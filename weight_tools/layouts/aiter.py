"""The preshuffle of AMD's aiter, which its ASM tiles and our Triton kernels read alike.

A lane of a matrix-core instruction holds one block of one row, so 16 rows of 16 bytes lie together
and a wave loads 1 KiB in one piece. A lane's four scales for 32 rows and 256 inputs share a word.

The padding is what the ASM tiles need: they compute 32 rows and 256 inputs at a time, whatever N
and K are, and a padding scale of 255 would turn every result into NaN.
"""

import torch
from torch import Tensor

from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import plain

N_MULTIPLE, K_MULTIPLE = 32, 256
SCALE_ROW_MULTIPLE = 256


def shuffle(q: MXFP4Tensor) -> tuple[Tensor, Tensor]:
    """uint8 codes [N to 32, K to 256 / 2] and scales [N to 256, K to 256 / 32]."""
    codes, scales = plain.pad(q, N_MULTIPLE, K_MULTIPLE)
    scales = torch.nn.functional.pad(scales, (0, 0, 0, -scales.shape[-2] % SCALE_ROW_MULTIPLE))
    blocks = scales.shape[-1]
    # [slab, row, block, byte] -> [slab, block, row, byte]
    slabs = codes.view(-1, 16, blocks, 16).transpose(1, 2)
    # [slab, row half, row, step, K half, block] -> [slab, step, block, row, K half, row half]
    words = scales.view(-1, 2, 16, blocks // 8, 2, 4).permute(0, 3, 5, 2, 4, 1)
    return slabs.reshape(codes.shape), words.reshape(scales.shape)


def unshuffle(codes: Tensor, scales: Tensor, n: int, k: int) -> MXFP4Tensor:
    blocks = scales.shape[-1]
    rows = codes.view(-1, blocks, 16, 16).transpose(1, 2)
    by_row = scales.view(-1, blocks // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    return plain.unshuffle(rows.reshape(codes.shape), by_row.reshape(scales.shape), n, k)
