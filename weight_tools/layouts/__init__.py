"""How each device family keeps an [N, K] weight in memory. Padding decodes to zeros."""

from typing import Protocol

from torch import Tensor

from weight_tools.codec import MXFP4Tensor


class Layout(Protocol):
    """Each module here is one: `shuffle` gives (codes, scales), and `unshuffle` undoes it."""

    def shuffle(self, q: MXFP4Tensor, /) -> tuple[Tensor, Tensor]: ...

    def unshuffle(self, codes: Tensor, scales: Tensor, n: int, k: int, /) -> MXFP4Tensor: ...
