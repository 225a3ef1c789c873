"""Tiny checkpoints in each format, and their dequantized twins in transformers.

The rounding, the packing and the configs are written here, apart from the project's own.
"""

import json
import re
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
}
PROJECTIONS = r".*proj(_with_mqa)?$"
DENSE_PROJECTIONS = r"(?!.*\.experts\.)" + PROJECTIONS
MATCH, MISMATCH = 1e-4, 0.05  # largest log-probability gaps, in fp32
MOE = {
    "family": "Qwen3Moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
DEEPSEEK = {
    "family": "DeepseekV2",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
}


def save_model(folder, family="Qwen3", store=None, layers=PROJECTIONS, seed=0, **config):
    """Save a random model, and return its twin.

    `store(name, weight)` gives the tensors that stand for each of `layers`, and the weight that
    they amount to. By default the checkpoint is unquantized and the twin is rounded to MXFP4.
    """
    quantization_config = config.pop("quantization_config", None)
    torch.manual_seed(seed)
    settings = getattr(transformers, f"{family}Config")(**(_SIZES | config))
    twin = transformers.AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
    for name, parameter in twin.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(mean=name.endswith("weight"), std=0.2)
        parameter.copy_(parameter.bfloat16())
    twin.save_pretrained(folder)
    tensors, modules = load_file(folder / "model.safetensors"), dict(twin.named_modules())
    for name in [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]:
        if re.match(layers, name):
            parts, effective = (store or unquantized)(name, tensors.pop(f"{name}.weight"))
            tensors |= {f"{name}.{part}": t.contiguous().clone() for part, t in parts.items()}
            if name in modules:
                modules[name].weight.copy_(effective)
            else:
                _rows_in_stack(modules, name).copy_(effective)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    if quantization_config:
        path = folder / "config.json"
        saved = json.loads(path.read_text())
        path.write_text(json.dumps(saved | {"quantization_config": quantization_config}))
    return twin


def _rows_in_stack(modules, name):
    experts, number, part = name.rsplit(".", 2)
    if part == "down_proj":
        return modules[experts].down_proj[int(number)]
    return modules[experts].gate_up_proj[int(number)].chunk(2)[part == "up_proj"]


def encode(weight, top=7):
    """Codes, scale bytes and values. A `top` of 7 is the `even` rule, and 8 is `floor`."""
    blocks = weight.double().unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2, keepdim=True) / top).log2().floor() + 1
    exponents = exponents.clamp(min=-126)
    # Of two equally near values, the first listed wins: the even codes.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = order[((blocks.abs() / exponents.exp2())[..., None] - _GRID[order]).abs().argmin(-1)]
    values = (_GRID[nearest] * exponents.exp2() * blocks.sign()).flatten(1).float()
    nibbles = (nearest + 8 * (blocks < 0)).flatten(1).byte()
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, (exponents[..., 0] + 127).byte(), values


def sylvester(size=32):
    indices = range(size)
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in indices] for i in indices])


def block_diagonal(matrices, width):
    size = matrices.shape[-1]
    return torch.block_diag(*matrices.float().expand(width // size, size, size))


def unquantized(name, weight):
    return {"weight": weight}, encode(weight)[2]


def packed(name, weight, codes_as="weight_packed", matrices=None):
    """With `matrices`, the stored weight is the one for inputs `x @ T.T`."""
    mixing = block_diagonal(torch.eye(32) if matrices is None else matrices, weight.shape[1])
    codes, scales, values = encode(weight @ mixing.inverse())
    return {codes_as: codes, "weight_scale": scales}, values @ mixing


quark_packed = partial(packed, codes_as="weight")


def per_block(name, weight):
    """Layers of one width get the same matrices, so fused parts agree."""
    generator = torch.Generator().manual_seed(weight.shape[1])
    noise = torch.randn(weight.shape[1] // 32, 32, 32, generator=generator)
    matrices = (torch.eye(32) + 0.08 * noise).bfloat16()
    tensors, effective = packed(name, weight, matrices=matrices)
    return tensors | {"input_transform": matrices}, effective


def fp8(name, weight, tile=(128, 128), scales_as="weight_scale_inv"):
    counts = [-(-size // step) for size, step in zip(weight.shape, tile, strict=True)]
    scales = (1 + torch.rand(counts)) * weight.abs().max() / 448
    rows, columns = (torch.arange(n) // step for n, step in zip(weight.shape, tile, strict=True))
    spread = scales[rows][:, columns]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, scales_as: scales}, encode(values.float() * spread)[2]


def ct_group(targets=("Linear",), activation_bits=None):
    def numbers(bits, dynamic):
        return {
            "num_bits": bits,
            "type": "float",
            "strategy": "group",
            "group_size": 32,
            "symmetric": True,
            "dynamic": dynamic,
            "scale_dtype": "torch.uint8",
        }

    inputs = activation_bits and numbers(activation_bits, dynamic=True)
    return {"targets": list(targets), "weights": numbers(4, False), "input_activations": inputs}


def ct_config(*groups, ignore=(), transform=None, transformed=("Linear",)):
    config = {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups or [ct_group()])},
        "ignore": ["lm_head", *ignore],
    }
    if transform:
        apply = [
            {"targets": list(transformed), "ignore": config["ignore"], **where}
            for where in ({"location": "input"}, {"location": "weight_input", "inverse": True})
        ]
        group = {"type": transform, "head_dim": 32, "apply": apply}
        config["transform_config"] = {"config_groups": {"v": group}}
    if transform == "per-block":
        config["format"] = "mxfp4-per-block-transform-v1"
    return config


def quark_config(**extra):
    weight = {
        "dtype": "fp4",
        "qscheme": "per_group",
        "group_size": 32,
        "ch_axis": -1,
        "scale_format": "e8m0",
        "is_dynamic": False,
    }
    return {
        "quant_method": "quark",
        "exclude": ["lm_head"],
        "export": {
            "kv_cache_group": [],
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
        "global_quant_config": {"weight": weight, "input_tensors": None, "output_tensors": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    } | extra


FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def decode(llm, lora=None):
    """Prompts, and each generated token with its log-probability. One prompt spans chunks."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    llm.reset_prefix_cache()
    prompts = [list(range(3, 3 + length)) for length in (1, 7, 90)]
    results = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True),
        lora_request=lora and LoRARequest("adapter", 1, str(lora)),
        use_tqdm=False,
    )
    outputs = [result.outputs[0] for result in results]
    return [
        (prompt, [(t, p[t].logprob) for t, p in zip(out.token_ids, out.logprobs, strict=True)])
        for prompt, out in zip(prompts, outputs, strict=True)
    ]


def gap(decoded, twin):
    """The largest difference between those log-probabilities and the twin's."""
    gaps = []
    for prompt, generated in decoded:
        tokens, got = zip(*generated, strict=True)
        logits = twin(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, -len(tokens) :]
        expected = logits.float().log_softmax(-1)[range(len(tokens)), list(tokens)]
        gaps.append(expected - torch.tensor(got))
    return torch.cat(gaps).abs().max().item()


def our_layers(model):
    """The activations of each layer that runs through this project."""
    methods = {name: getattr(m, "quant_method", None) for name, m in model.named_modules()}
    return {
        name.removeprefix("model.layers."): method.spec.activations
        for name, method in methods.items()
        if type(method).__name__ == "MXFP4LinearMethod"
    }
