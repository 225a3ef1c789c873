"""What `activations="auto"` means, for every command, server and layer.

Activations are rounded to 4 bits only where the checkpoint declares it, or where the weights were
fitted to it. Against plainly rounded weights, that would cost a model much of its quality.
"""

from weight_tools.codec import ACTIVATIONS

BY_BITS = {"w4a4": "mxfp4", "w4a8": "mxfp8", "w4a16": "bf16"}


def named(activations: str) -> str:
    """Either "auto" or one of ACTIVATIONS, which users also know by their bits."""
    name = BY_BITS.get(str(activations).lower(), activations)
    if name not in ("auto", *ACTIVATIONS):
        known = (f"{own} ({bits})" for bits, own in BY_BITS.items())
        raise ValueError(f"unknown activations {name!r}: choose from auto, {', '.join(known)}")
    return name


def resolve(
    requested: str, scaled_cores: bool, declared: str | None = None, is_fitted: bool = False
) -> str:
    """One layer's activations. `scaled_cores` says that its device gains by quantizing them."""
    if (requested := named(requested)) != "auto":
        return requested
    if declared:
        return declared
    if not scaled_cores:
        return "bf16"
    return "mxfp4" if is_fitted else "mxfp8"


def fits_unasked(requested: str, transform: str, scaled_cores: bool) -> bool:
    """Whether a whole model gets its transforms fitted by default, where that can be done."""
    return scaled_cores and requested == transform == "auto"
