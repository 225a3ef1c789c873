"""Tiny checkpoints made by other libraries, and references that share no code with ours."""

import copy
import json
import random
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor

from mxfp4_linear.integrations.transformers.mapping import open_map
from weight_tools import convert as conversion

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.arange(5, 245, 10)[None]
DOWN = "model.layers.1.mlp.down_proj"

_TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
ARCHITECTURES = {
    "llama": _TEXT,
    "qwen2": _TEXT,  # biases
    "phi3": _TEXT,  # fused projections
    "gemma2": _TEXT | {"head_dim": 16},  # norms after the projections, tied embeddings
    "gpt2": {k: v for k, v in _TEXT.items() if k != "num_key_value_heads"},
    "gpt_neox": _TEXT,
    "falcon": _TEXT,
    "opt": _TEXT | {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.1},
    "mamba": _TEXT | {"time_step_rank": 32},
    "mixtral": _TEXT | _MOE,
    "granitemoe": _TEXT | _MOE,
    "qwen3_moe": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _TEXT | _MOE | {"head_dim": 16, "intermediate_size": 64},
    "llama4_text": _TEXT | _MOE | {"head_dim": 16, "intermediate_size_mlp": 128},
    "deepseek_v3": _TEXT
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 255,
    },
}


def tiny_model(architecture="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    settings = copy.deepcopy(ARCHITECTURES.get(architecture, _TEXT)) | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    auto = transformers.AutoModelForImageTextToText
    model = (auto if architecture == "llava" else transformers.AutoModelForCausalLM).from_config(
        config, dtype=dtype
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide a bias that is lost or misplaced
            parameter.data.normal_(std=0.1)
    return model.eval()


def save(model, folder, **options):
    """`model` with a tokenizer that has one token for each byte."""
    model.save_pretrained(folder, **options)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Path(folder)


def convert(source, dest, recipe=None, **options):
    """Our converter below the command, where the size of shards can be set."""
    return conversion.convert(open_map(source), dest, recipe, **options)


def tiny_checkpoint(folder, architecture="llama", **settings):
    return save(tiny_model(architecture, **settings), folder)


def write_text(path, words=2000, seed=0):
    vocabulary = ["block", "scale", "of", "the", "weight", "café", "rounds", "to", "even.\n", "A"]
    path.write_text(" ".join(random.Random(seed).choices(vocabulary, k=words)), encoding="utf-8")
    return path


def tensors_of(folder):
    return {
        k: t for p in sorted(folder.glob("model*.safetensors")) for k, t in load_file(p).items()
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors=None, **settings):
    """Replace a one-file checkpoint's tensors, and set keys of its config."""
    if tensors is not None:
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))
    return folder


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def rounded(weight):
    """torchao's MXFP4 values of `weight`, in blocks along its last dimension."""
    mx = MXTensor.to_mx(
        weight.detach().contiguous(), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN
    )
    return mx.dequantize(torch.float32)


def decode(codes, scales):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    elements = values[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()]
    return elements * (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)


def stored_weight(tensors, layer):
    codes = tensors.get(f"{layer}.weight_packed", tensors.get(f"{layer}.weight"))
    return decode(codes, tensors[f"{layer}.weight_scale"])


def twin(model, keep=()):
    """`model` in fp32, with the decoder's linears and experts rounded by torchao."""
    result = copy.deepcopy(model).float()
    for name, weight in result.named_parameters():
        owner = result.get_submodule(name.rpartition(".")[0])
        kind = type(owner).__name__
        left = ("head", "embed_out", "router", "vision", "projector", ".gate.", *keep)
        if weight.dim() < 2 or name.endswith("bias") or any(word in name for word in left):
            continue
        is_stack = name.rpartition(".")[0].endswith(".experts") or kind.endswith("ParallelExperts")
        if kind in ("Conv1D", "GptOssExperts", "Llama4TextExperts"):
            weight.data = rounded(weight.mT).mT.contiguous()
        elif isinstance(owner, torch.nn.Linear) or is_stack:
            weight.data = rounded(weight)
    return result


@torch.no_grad()
def log_probabilities(model, tokens=TOKENS):
    return model(input_ids=tokens.to(model.device)).logits.float().log_softmax(-1).cpu()


def distance(model, other):
    return (log_probabilities(model) - log_probabilities(other)).abs().max().item()


def compressed_tensors_checkpoint(model, folder, scheme):
    """`model` quantized to one of compressed-tensors' presets, and written by that library."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(model)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(-1, (module.weight_scale.shape[-1], -1))
            arguments = module.quantization_scheme.weights
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(model, folder)
    compressor.update_config(folder)
    return folder


def gpt_oss_checkpoint(folder, **settings):
    """A gpt-oss with random codes, and transformers' own dequantization of it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = tiny_model("gpt_oss", **settings)
    tensors = tensors_of(save(model, folder))
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, k, n = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales).cpu()
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    return rewrite(folder, tensors, quantization_config=quantization), model.float()


def fp8_checkpoint(folder, tile, dtype=torch.float8_e4m3fn):
    """A Llama with one scale for each `tile`: "tensor", "channel" or (rows, columns).

    Also returns each layer's bf16 values.
    """
    tensors, values = tensors_of(tiny_checkpoint(folder)), {}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight = tensors[name].float()
        n, k = weight.shape
        rows, columns = {"tensor": (n, k), "channel": (1, k)}.get(tile, tile)
        scales = torch.rand(-(-n // rows), -(-k // columns)) * 0.01 + 0.002
        spread = torch.kron(scales, torch.ones(rows, columns))[:n, :k]
        tensors[name] = (weight / spread).to(dtype)
        values[name.removesuffix(".weight")] = (tensors[name].float() * spread).bfloat16()
        if tile == "tensor":
            tensors[f"{name}_scale"] = scales.reshape(())
            tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
        else:
            tensors[f"{name}_scale" if tile == "channel" else f"{name}_scale_inv"] = scales
    block = tile if isinstance(tile, tuple) else None
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    return rewrite(folder, tensors, quantization_config=quantization), values


def fixture_copy(external_data, name, tmp_path):
    """Another tool's checkpoint, and what that tool computed from it."""
    folder = Path(shutil.copytree(external_data / "fixtures" / name, tmp_path / name))
    return folder, load_file(folder / "expected.safetensors")
