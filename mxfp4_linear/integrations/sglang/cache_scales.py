"""A checkpoint's scales for an FP8 KV cache. Many of SGLang's models would pass over them."""

import re
from typing import Any

from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod

from weight_tools.model.map import ModelMap


class CacheScales(BaseKVCacheMethod):
    """Reads one attention layer's scales, which it finds by the number of its block."""

    def __init__(self, quant_config: Any, layer: Any, model: ModelMap) -> None:
        super().__init__(quant_config)
        self.create_weights(layer)
        stored = {key: tensor for key, tensor in model.cache_scales().items() if "mtp" not in key}
        for name in "k_scale", "v_scale":
            pattern = re.compile(rf"\D*\.{layer.layer_id}\..*\.{name}")
            found = [tensor.read() for key, tensor in stored.items() if pattern.match(key)]
            if sum(scale.numel() for scale in found) > 1:
                raise ValueError(
                    f"the checkpoint has several of {name} for block {layer.layer_id}, and SGLang "
                    "takes one: drop --kv-cache-dtype"
                )
            if found:
                getattr(layer, name).data.fill_(found[0].item())
