"""Checkpoints with real models' shapes and seeded random weights."""

from functools import partial
from pathlib import Path

import torch
import transformers

from mxfp4_linear.integrations.transformers.mapping import map_model
from weight_tools import MXFP4Tensor, dequantize
from weight_tools.checkpoint.destination import Destination
from weight_tools.checkpoint.shards import plan_shards
from weight_tools.checkpoint.tensors import LazyTensor
from weight_tools.checkpoint.writer import OutputLayer, Writer
from weight_tools.model.entries import Role
from weight_tools.progress import silent

MODELS = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
TINY = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def write(folder: Path, settings: dict, format: str | None, device: str) -> None:
    """In bf16 if there is no `format`. All that can be quantized has values that MXFP4 holds."""
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    config.max_position_embeddings = max(8192, config.max_position_embeddings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, layout = [type(model).__name__], map_model(model)
    seeded = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def packed(n: int, k: int) -> tuple[MXFP4Tensor, None]:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, **seeded)
        scales = torch.randint(118, 120, (n, k // 32), dtype=torch.uint8, **seeded)
        return MXFP4Tensor(codes, scales, torch.Size((n, k))), None

    def plain(key: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry = layout.entries.get(key.removesuffix(".weight"))
        if entry and entry.role == Role.BLOCK:
            return dequantize(packed(*shape)[0], torch.bfloat16)
        if "norm" in key:
            return torch.ones(shape, dtype=torch.bfloat16)
        # The embedding dominates the residual stream, so each token draws experts of its own.
        spread = 1 if "embed" in key else shape[-1] ** -0.5 if len(shape) > 1 else 0.01
        return (torch.randn(shape, **seeded) * spread).bfloat16()

    layers = {
        name: OutputLayer(m.n, m.k, "bf16", None, partial(packed, m.n, m.k))
        for name, entry in layout.entries.items()
        if format and entry.role == Role.BLOCK and (entry.expert or format != "gpt-oss")
        for m in [entry.matrix]
    }
    rest = {
        key: LazyTensor(torch.bfloat16, spec.shape, partial(plain, key, spec.shape))
        for key, spec in layout.remainder(layers).items()
    }
    writer, saved = Writer(layers, rest, format or "compressed-tensors"), config.to_diff_dict()
    destination, shards = Destination(folder), plan_shards(writer.jobs)
    with destination.claim(None):
        destination.write_shards(shards, silent)
        contents = layout.contents(writer.schemes)
        destination.publish(shards, writer.config(saved, contents, {}) if format else saved)
