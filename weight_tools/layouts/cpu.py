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
    panels = len(codes) // PANEL
    return (
        codes.view(panels, PANEL, -1, WORD_BYTES).transpose(1, 2).contiguous(),
        scales.view(panels, PANEL, -1).transpose(1, 2).contiguous(),
    )


def unshuffle(codes: Tensor, scales: Tensor, n: int, k: int) -> MXFP4Tensor:
    rows = len(codes) * PANEL
    return plain.unshuffle(
        codes.transpose(1, 2).reshape(rows, -1), scales.transpose(1, 2).reshape(rows, -1), n, k
    )
