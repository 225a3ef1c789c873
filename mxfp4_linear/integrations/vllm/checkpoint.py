"""How the checkpoint stores each layer, under the names that vLLM gives them."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.transformers_utils.config import get_safetensors_params_metadata

from weight_tools.checkpoint.formats import read_scheme
from weight_tools.checkpoint.formats.compressed_tensors import HADAMARD_TENSOR, PLAIN_FORMAT
from weight_tools.checkpoint.names import EXPERT
from weight_tools.checkpoint.scheme import LayerScheme, Scheme

# Tensors that only the writer's own runtime needs. vLLM still wants a parameter for each.
_UNUSED = ("input_scale", "weight_shape", HADAMARD_TENSOR)
_FP8_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_STOCK_NAMES = {"gpt-oss": "gpt_oss_mxfp4"}


@dataclass(frozen=True)
class Stored:
    """One linear layer on disk. Without a scheme its weight is unquantized."""

    scheme: LayerScheme | None = None
    scales: str = "weight_scale"
    fp8_dtype: torch.dtype = torch.float8_e4m3fn


class Checkpoint:
    scheme: Scheme

    def __init__(self, config: dict[str, Any] | None) -> None:
        self.config = config
        self.stock: Any = None  # vLLM's own config, for the layers that are not ours
        self._dtypes: dict[str, dict[str, str]] = defaultdict(dict)  # by layer, then tensor
        self._names: dict[str, str] = {}  # vLLM's -> the checkpoint's

    def open(self, model: str, revision: str | None) -> None:
        """Read the tensors' headers, and refuse a format that we would misread."""
        headers = get_safetensors_params_metadata(model, revision=revision) if self.config else {}
        headers.pop("__metadata__", None)
        shapes = {name: header["shape"] for name, header in headers.items()}
        self.scheme = read_scheme(self.config, shapes)
        for name, header in headers.items():
            is_nested = name.endswith(HADAMARD_TENSOR)
            tensor = HADAMARD_TENSOR if is_nested else name.rpartition(".")[2]
            layer = name.removesuffix(f".{tensor}")
            if not (expert := EXPERT.match(layer)) or expert["index"] == "0":
                self._dtypes[layer][tensor] = header["dtype"]
        self._names = {layer: layer for layer in self._dtypes}
        if self.config:
            self.stock = self._stock_config(copy.deepcopy(self.config))

    def rename(self, mapper: Any) -> None:
        self._names = {
            renamed.removesuffix(".weight"): original
            for name, original in self._names.items()
            for renamed in mapper.apply_list([f"{name}.weight"])
        }
        if self.stock:
            self.stock.apply_vllm_mapper(mapper)

    def holds(self, name: str) -> bool:
        return name in self._names

    def stored(self, name: str) -> Stored:
        scheme, dtypes = self.scheme.layer(self._names.get(name, name)), self._tensors(name)
        if scheme is None or scheme.weights == "mxfp4":
            return Stored(scheme)
        fp8_dtype = _FP8_DTYPES.get(dtypes.get("weight", "F8_E4M3"))
        if fp8_dtype is None:
            return Stored()
        is_tiled = "weight_scale_inv" in dtypes if dtypes else scheme.tile is not None
        return Stored(scheme, "weight_scale_inv" if is_tiled else "weight_scale", fp8_dtype)

    def unused_tensors(self, name: str) -> set[str]:
        return self._tensors(name).keys() & set(_UNUSED)

    def experts_have_transform(self, prefix: str) -> bool:
        """Whether the routed experts under `prefix` were made for transformed inputs."""
        names = [name for name in self._names if name.startswith(f"{prefix}.")]
        return any((scheme := self.stored(name).scheme) and scheme.transform for name in names)

    def _tensors(self, name: str) -> dict[str, str]:
        return self._dtypes[self._names[name]] if name in self._names else {}

    def _stock_config(self, config: dict[str, Any]) -> Any:
        if config.pop("transform_config", None) and self.scheme.has_mxfp4:
            # Only our layers take transforms. For the rest the checkpoint is a plain one.
            for section in config, *config["config_groups"].values():
                if (section.get("format") or "").startswith("mxfp4"):
                    section["format"] = PLAIN_FORMAT
        name = _STOCK_NAMES.get(self.scheme.method, config["quant_method"])
        return get_quantization_config(name).from_config(config)
