"""What vLLM asks of a quantization method before it builds a model.

Every vLLM imports this module, so all that depends on the release is imported after the check.
"""

from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxfp4_linear.integrations.vllm import NAME

if TYPE_CHECKING:
    from mxfp4_linear.integrations.vllm.routing import Router

SUPPORTED_VLLM = ("0.22", "0.35")


class MXFP4Config(QuantizationConfig):
    def __init__(self, quantization_config: dict[str, Any] | None = None) -> None:
        if ".".join(vllm.__version__.split(".")[:2]) not in SUPPORTED_VLLM:
            raise ValueError(
                f"--quantization {NAME} supports vLLM {' and '.join(SUPPORTED_VLLM)}, "
                f"not {vllm.__version__}: install one of those releases"
            )
        from mxfp4_linear.integrations.vllm.checkpoint import Checkpoint

        super().__init__()
        self.checkpoint = Checkpoint(quantization_config)
        self.router: Router | None = None  # made in each worker, along with its first layer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MXFP4Config":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        # vLLM's Transformers backend sets up its compiler before it makes any layer, and this
        # question is all that we hear from it until then.
        self._install_fusion()
        return NAME

    @staticmethod
    def get_supported_act_dtypes() -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_min_capability() -> int:
        return 80  # the first with bf16 matrix cores

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        # vLLM 0.22 passes no revision, but the model's config remembers its commit.
        self.checkpoint.open(model_name, revision or getattr(hf_config, "_commit_hash", None))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mxfp4_linear.integrations.vllm.routing import Router

        if self.router is None:
            self.router = Router(self.checkpoint)
            self._install_fusion()
        return self.router.method_for(layer, prefix, self.packed_modules_mapping)

    def _install_fusion(self) -> None:
        from vllm.config import get_current_vllm_config_or_none

        from mxfp4_linear.integrations.vllm import fusion

        if vllm_config := get_current_vllm_config_or_none():
            fusion.install(vllm_config)

    # The KV cache is quantized as it would be without us.

    @property
    def kv_cache_scheme(self) -> Any:
        return getattr(self.checkpoint.stock, "kv_cache_scheme", None)

    def get_cache_scale(self, name: str) -> Any:
        return self._kv_cache_config().get_cache_scale(name)

    def get_cache_scale_mapper(self) -> Any:
        return self._kv_cache_config().get_cache_scale_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self._kv_cache_config().get_kv_cache_dtype(prefix)

    def _kv_cache_config(self) -> Any:
        return self.checkpoint.stock or super()
