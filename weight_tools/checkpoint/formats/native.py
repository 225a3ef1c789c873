"""The formats in which model makers publish: FP8, and gpt-oss's MXFP4 experts."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, PositiveInt

from weight_tools.checkpoint.names import EXPERT
from weight_tools.checkpoint.scheme import LayerScheme, Scheme, unsupported


class _Fp8Config(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    expert_dtype: str | None = None


class Fp8(Scheme):
    """Which layers are FP8 shows in their dtype, so every name gets the same answer."""

    method = "fp8"

    def __init__(self, config: dict[str, Any]) -> None:
        parsed = _Fp8Config.model_validate(config)
        if parsed.expert_dtype not in (None, "fp8"):
            raise unsupported(f"FP8 with {parsed.expert_dtype} experts")
        self._scheme = LayerScheme("fp8", tile=parsed.weight_block_size)

    def layer(self, name: str) -> LayerScheme:
        return self._scheme


class GptOss(Scheme):
    """Stacked experts in MXFP4, made for unquantized activations. Nothing else is quantized."""

    method = "gpt-oss"
    has_mxfp4 = True

    def layer(self, name: str) -> LayerScheme | None:
        return LayerScheme("mxfp4", "bf16") if EXPERT.match(name) else None


def write_gpt_oss_config(layers: Mapping[str, LayerScheme], kept: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(kept)}
