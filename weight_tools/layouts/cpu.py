"""Panels of 16 rows, so that one vector load gives each of 16 outputs its next eight codes."""

from torch import Tensor

from weight_tools.codec import BLOCK, MXFP4Tensor
from weight_tools.layouts import plain

PANEL = 16
WORD_BYTES = 4
N_MULTIPLE = 4 * PANEL  # the widest tile


def shuffle(q: MXFP4Tensor) -> tuple[Tensor, Tensor]:
    """Codes as [panel, word, row, byte] and scales as [panel, block, row]."""
    codes, scales = plain.pad(q, N_MULTIPLE, BLOCK)
    codes = codes.unflatten(-1, (-1, WORD_BYTES)).unflatten(-3, (-1, PANEL))
    return codes.transpose(-3, -2).contiguous(), scales.unflatten(-2, (-1, PANEL)).mT.contiguous()


def unshuffle(codes: Tensor, scales: Tensor, n: int, k: int) -> MXFP4Tensor:
    rows = codes.transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return plain.unshuffle(rows, scales.mT.flatten(-3, -2), n, k)
