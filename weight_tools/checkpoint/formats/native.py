"""The formats in which model makers publish: FP8, and gpt-oss's MXFP4 experts."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, PositiveInt

from weight_tools.checkpoint.scheme import Contents, LayerScheme, Scheme, unsupported


class _Fp8Config(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    expert_dtype: str | None = None


class Uniform(Scheme):
    """A format with one kind of quantized layer. Which layers those are shows in their dtype."""

    def __init__(self, method: str, scheme: LayerScheme) -> None:
        self.method, self.groups, self._scheme = method, [scheme], scheme

    def declared(self, names: Sequence[str]) -> LayerScheme:
        return self._scheme


def fp8(config: dict[str, Any]) -> Scheme:
    parsed = _Fp8Config.model_validate(config)
    if parsed.expert_dtype not in (None, "fp8"):
        raise unsupported(f"FP8 with {parsed.expert_dtype} experts")
    return Uniform("fp8", LayerScheme("fp8", tile=parsed.weight_block_size))


def gpt_oss() -> Scheme:
    """Stacked experts in MXFP4, made for unquantized activations."""
    return Uniform("gpt-oss", LayerScheme("mxfp4", "bf16"))


def write_gpt_oss_config(contents: Contents) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(contents.unquantized)}
