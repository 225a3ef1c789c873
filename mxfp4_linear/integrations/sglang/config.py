"""What SGLang asks of a quantization method before it builds a model."""

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig

from mxfp4_linear.integrations.serving import NAME

if TYPE_CHECKING:
    from mxfp4_linear.integrations.sglang.routing import Router


class MXFP4Config(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        self.router: Router | None = None  # set while a rank builds its model
        self.mappers: list[Any] = []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MXFP4Config":
        return cls()  # the router reads the checkpoint's own

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80  # the first with bf16 matrix cores

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self.mappers.append(hf_to_sglang_mapper)

    def is_linear_unquantized(self, prefix: str) -> bool:
        """Model code asks this to choose a path that reads weights. No is always safe."""
        return False

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self.router is None:
            raise ValueError(f"{NAME} cannot follow the way in which SGLang builds this model")
        while self.mappers:
            self.router.intake.matcher.rename(self.mappers.pop(0).apply_list)
        return self.router.method_for(layer, prefix)
