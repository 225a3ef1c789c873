"""What a conversion did."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, computed_field

from weight_tools.checkpoint.reader import Checkpoint
from weight_tools.checkpoint.scheme import FORMAT_VERSION, LayerScheme
from weight_tools.checkpoint.selection import Selection


class Layer(BaseModel):
    name: str
    n: int
    k: int
    activations: str
    transform: str | None
    # Relative: of the weight or, when calibrated, of the output. None when nothing was rounded.
    error: float | None


class Unquantized(BaseModel):
    name: str
    reason: str


class Report(BaseModel):
    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    source_digest: str
    bytes_before: int
    bytes_after: int
    layers: list[Layer]
    unquantized: list[Unquantized]
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worst(self) -> Layer | None:
        measured = [layer for layer in self.layers if layer.error is not None]
        return max(measured, key=lambda layer: layer.error or 0, default=None)


def caveats(
    checkpoint: Checkpoint, selection: Selection, schemes: Mapping[str, LayerScheme], format: str
) -> list[str]:
    """What the user should know before handing the result to another tool."""
    kinds = {scheme.transform.kind for scheme in schemes.values() if scheme.transform}
    notes = []
    if "per_block" in kinds:
        notes.append("per-block transforms load only in mxfp4-linear; stock tools refuse them")
    elif kinds:
        notes.append(
            "stock vLLM applies the Hadamard transform; stock transformers skips it in silence"
        )
    if any(matrix.transposed and not matrix.stack for matrix in selection.chosen.values()):
        notes.append("stock transformers cannot load quantized Conv1D layers: use load_model")
    if checkpoint.setting("model_type") == "gpt_oss" and format != "gpt-oss":
        notes.append("stock tools read gpt-oss's experts only in its own format: --format gpt-oss")
    if split := selection.split_fusions():
        notes.append(
            f"vLLM fuses the parts of {split[0]} ({len(split)} such layers in all) and needs them "
            "all quantized or all ignored"
        )
    if dropped := [name for name in checkpoint.dropped if name.endswith("_scale")]:
        notes.append(
            f"{len(dropped)} static activation or cache scales were dropped, as {dropped[0]}"
        )
    return notes
