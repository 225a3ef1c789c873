"""What a conversion did."""

from collections import Counter
from typing import Any

from pydantic import BaseModel, computed_field

from weight_tools.checkpoint.scheme import FORMAT_VERSION, Contents
from weight_tools.convert.recipe import Recipe
from weight_tools.model.map import ModelMap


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


def stock_tools(contents: Contents, recipe: Recipe) -> tuple[str, str]:
    """Whether plain transformers, and plain vLLM, load the result."""
    kinds = {scheme.transform.kind for scheme in contents.layers.values() if scheme.transform}
    if "per_block" in kinds:
        reason = "No: per-block transforms load only in mxfp4-linear; stock tools refuse them"
        return reason, reason
    if contents.servers_skip_experts and recipe.format != "gpt-oss":
        reason = "No: stock tools read gpt-oss's experts only in its own format: --format gpt-oss"
        return reason, reason
    vllm = "For most architectures" + (", without tensor parallelism or biases" if kinds else "")
    if recipe.format == "compressed-tensors" and any(
        scheme.activations == "bf16" for scheme in contents.layers.values()
    ):
        vllm += ". On a GPU with FP4 cores it rounds activations to 4 bits too, which costs quality"
    if recipe.format == "compressed-tensors" and (kinds or not contents.stock_can_load):
        refusal = "stock transformers cannot run this checkpoint, and refuses it: use load_model"
        return f"No: {refusal}", vllm
    needs = {"compressed-tensors": "Yes, with compressed-tensors", "quark": "Yes, with amd-quark"}
    return needs.get(recipe.format, "Yes"), vllm


def caveats(model: ModelMap, contents: Contents, recipe: Recipe) -> list[str]:
    """What the user should know before handing the result to another tool."""
    answer, _, why_not = stock_tools(contents, recipe)[0].partition(": ")
    notes = [why_not] if answer == "No" else []
    for reason, count in Counter(model.ledger.dropped.values()).items():
        first = next(key for key, why in model.ledger.dropped.items() if why == reason)
        notes.append(f"{count} tensors such as {first} were dropped: {reason}")
    return notes
