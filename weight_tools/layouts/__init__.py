"""How each device family keeps a [..., N, K] weight in memory. Padding decodes to zeros.

Leading axes stay as they are: each matrix of a stack is laid out as it would be alone.
"""

from typing import Protocol

from torch import Tensor

from weight_tools.codec import MXFP4Tensor


class Layout(Protocol):
    """Each module here is one: `shuffle` gives (codes, scales), and `unshuffle` undoes it."""

    def shuffle(self, q: MXFP4Tensor, /) -> tuple[Tensor, Tensor]: ...

    def unshuffle(self, codes: Tensor, scales: Tensor, n: int, k: int, /) -> MXFP4Tensor: ...
