"""The options that decide a conversion's result."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from weight_tools import auto
from weight_tools.checkpoint.writer import FORMATS
from weight_tools.codec import RULES
from weight_tools.transforms import hadamard

_CHOICES = {
    "rule": RULES,
    "transform": ("none", "hadamard", "wush"),
    "format": FORMATS,
}


@dataclass(frozen=True)
class Recipe:
    """`activations="auto"` is what an MXFP4 source declares, "mxfp4" for layers that are
    calibrated or get a fitted transform, and weight-only where nothing is fitted.

    The shares are of the chosen layers' multiply-adds: that much of the most sensitive ones runs
    with MXFP8 activations, or stays unquantized.
    """

    activations: str = "auto"
    rule: str = "even"
    transform: str = "none"
    ignore: Sequence[str] = ()
    format: str = "compressed-tensors"
    mxfp8_share: float = 0.0
    unquantized_share: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "activations", auto.named(self.activations))
        for option, choices in _CHOICES.items():
            if (value := getattr(self, option)) not in choices:
                raise ValueError(f"unknown {option} {value!r}: choose from {', '.join(choices)}")
        shares = self.mxfp8_share, self.unquantized_share
        if not (all(share >= 0 for share in shares) and sum(shares) <= 1):
            raise ValueError("the shares are fractions such as 0.25, and add up to 1 at most")
        if self.mxfp8_share and self.activations not in ("auto", "mxfp4"):
            raise ValueError(f"an mxfp8 share needs mxfp4 activations, not {self.activations}")
        if self.transform != "none" and self.format != "compressed-tensors":
            raise ValueError("transforms are written only in the compressed-tensors format")

    def activations_for(
        self, is_fitted: bool, any_fitted: bool, declared: str | None = None
    ) -> str:
        """One layer's. A conversion that fits any layer is made for a device with scaled cores."""
        return auto.resolve(self.activations, any_fitted, declared, is_fitted)

    def experts_transform(self) -> Tensor | None:
        """The matrix that calibrated experts share.

        Stock servers cannot transform experts' inputs, but they refuse "wush" in any case.
        """
        return hadamard() if self.transform == "wush" else None

    @property
    def needs_calibration(self) -> bool:
        return bool(self.mxfp8_share or self.unquantized_share)

    def record(self) -> dict[str, Any]:
        patterns = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        return asdict(self) | {"ignore": sorted(set(patterns))}
