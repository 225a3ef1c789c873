"""What vLLM asks of a quantization method before it builds a model.

Every vLLM imports this module, so all that depends on the release is imported after the check.
"""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxfp4_linear.integrations.serving import NAME
from mxfp4_linear.integrations.serving.server import VLLM

if TYPE_CHECKING:
    from mxfp4_linear.integrations.vllm.routing import Router


@dataclass(frozen=True)
class Origin:
    """What vLLM has told us of the model."""

    model: str
    revision: str | None
    settings: dict[str, Any]
    quantization: dict[str, Any] | None


class MXFP4Config(QuantizationConfig):
    origin: Origin

    def __init__(self, quantization_config: dict[str, Any] | None = None) -> None:
        if notice := VLLM.judge(vllm.__version__):
            init_logger(f"vllm.{NAME}").warning_once(notice)
        super().__init__()
        self._quantization = quantization_config
        # vLLM's own config, for the layers that are not ours.
        self.stock: Any = _stock_config(quantization_config) if quantization_config else None
        self.router: Router | None = None  # made in each worker, along with its first layer
        self._mappers: list[Any] = []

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
        revision = revision or getattr(hf_config, "_commit_hash", None)
        settings = hf_config.to_dict() if hf_config else {}
        self.origin = Origin(model_name, revision, settings, self._quantization)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mappers.append(hf_to_vllm_mapper)
        if self.stock:
            self.stock.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from mxfp4_linear.integrations.vllm.routing import Router

        if self.router is None:
            self.router = Router(self)
            self._install_fusion()
        while self._mappers:
            self.router.intake.matcher.rename(self._mappers.pop(0).apply_list)
        return self.router.method_for(layer, prefix)

    def _install_fusion(self) -> None:
        from vllm.config import get_current_vllm_config_or_none

        from mxfp4_linear.integrations.vllm import fusion

        if vllm_config := get_current_vllm_config_or_none():
            fusion.install(vllm_config)

    # The KV cache is quantized as it would be without us.

    @property
    def kv_cache_scheme(self) -> Any:
        return getattr(self.stock, "kv_cache_scheme", None)

    def get_cache_scale(self, name: str) -> Any:
        return self._kv_cache_config().get_cache_scale(name)

    def get_cache_scale_mapper(self) -> Any:
        return self._kv_cache_config().get_cache_scale_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self._kv_cache_config().get_kv_cache_dtype(prefix)

    def _kv_cache_config(self) -> Any:
        return self.stock or super()


def _stock_config(quantization: dict[str, Any]) -> Any:
    """Refuses, before any download, a format that we would misread."""
    from weight_tools.checkpoint.formats import read_scheme
    from weight_tools.checkpoint.formats.compressed_tensors import PLAIN_FORMAT, SERVER_GUARD

    scheme, config = read_scheme(quantization, {}), copy.deepcopy(quantization)
    # Only our layers take transforms. For the rest the checkpoint is a plain one.
    config.pop("algo_config", None)
    if config.pop("transform_config", None) and scheme.has_mxfp4:
        for section in config, *config["config_groups"].values():
            if (section.get("format") or "").startswith("mxfp4"):
                section["format"] = PLAIN_FORMAT
    for group in (config.get("config_groups") or {}).values():
        (group.get("weights") or {}).pop(SERVER_GUARD, None)
    names = {"gpt-oss": "gpt_oss_mxfp4", "modelopt": "modelopt"}
    name = names.get(scheme.method) or config["quant_method"]
    return get_quantization_config(name).from_config(config)
