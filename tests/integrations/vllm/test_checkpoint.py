"""Checkpoints that are quantized already."""

import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import convert
from tests.integrations.vllm import twins
from tests.integrations.vllm.test_method import reload
from tests.integrations.vllm.twins import (
    MATCH,
    MISMATCH,
    ct_config,
    ct_group,
    decode,
    gap,
    our_layers,
    save_model,
)
from weight_tools.convert import Recipe

HADAMARD = twins.sylvester() / 32**0.5


def ct_hadamard(name, weight):
    tensors, effective = twins.packed(name, weight, matrices=HADAMARD)
    if name == "model.layers.0.self_attn.q_proj":
        tensors["v_input.weight"] = twins.sylvester().double()
    return tensors, effective


def quark_rotated(name, weight):
    rotation = twins.sylvester().roll(1, 0)  # not symmetric, so that a transpose would show
    tensors, effective = twins.quark_packed(name, weight, matrices=rotation.T / 32**0.5)
    return tensors | {"input_rotation": rotation.to(torch.int8)}, effective


def fp8_by_tensor(name, weight):
    tensors, effective = twins.fp8(name, weight, weight.shape, "weight_scale")
    scale = tensors["weight_scale"].squeeze()
    return tensors | {"weight_scale": scale, "input_scale": torch.tensor(0.1)}, effective


def fp8_by_row(name, weight):
    return twins.fp8(name, weight, (1, weight.shape[1]), "weight_scale")


FP8_ROWS = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
}
FORMATS = {
    "compressed-tensors": (twins.packed, ct_config()),
    "compressed-tensors-hadamard": (ct_hadamard, ct_config(transform="hadamard")),
    "per-block": (twins.per_block, ct_config(transform="per-block")),
    "quark": (twins.quark_packed, twins.quark_config()),
    "quark-rotation": (quark_rotated, twins.quark_config(algo_config=[{"name": "rotation"}])),
    "fp8-block": (twins.fp8, twins.FP8_CONFIG),
    "fp8-tensor": (fp8_by_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8-row": (fp8_by_row, ct_config(FP8_ROWS) | {"format": "float-quantized"}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_its_twin_and_reloads(host, tmp_path, name):
    store, config = FORMATS[name]
    save = partial(save_model, store=store, quantization_config=config, head_dim=64)
    twin, other_twin = save(tmp_path / "first"), save(tmp_path / "second", seed=1)
    decoded = host.start(tmp_path / "first").run(decode)
    assert gap(decoded, twin) < MATCH < MISMATCH < gap(decoded, other_twin)
    assert "activations: bf16 x 8" in host.log and "lacks" not in host.log
    host.run(reload, tmp_path / "second")
    assert gap(host.run(decode), other_twin) < MATCH


def test_our_converters_checkpoint(host, tmp_path):
    twin = save_model(tmp_path / "source", layers=r".*(self_attn.*|gate_|up_)proj$")
    convert(tmp_path / "source", tmp_path / "mxfp4", Recipe("bf16", ignore=["down_proj"]))
    assert gap(host.start(tmp_path / "mxfp4").run(decode), twin) < MATCH
    assert "loaded packed x 6" in host.log and "unquantized in the source x 2" in host.log


def captured_calls(llm):
    """Each of our layers' input and output, for one prompt."""
    from vllm import SamplingParams

    calls = {}

    def watch(model):
        for name in our_layers(model):

            def keep(layer, inputs, output, name=name):
                y = output[0] if isinstance(output, tuple) else output
                calls[name] = inputs[0].clone(), y.clone()

            model.get_submodule(f"model.layers.{name}").register_forward_hook(keep)

    llm.apply_model(watch)
    llm.generate(
        {"prompt_token_ids": list(range(20))}, SamplingParams(max_tokens=1), use_tqdm=False
    )
    return calls


def as_mxfp8(x):
    blocks = x.unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(2, keepdim=True).double() / 448).log2().ceil().exp2().float()
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def test_auto_follows_each_layers_declared_activations(host, tmp_path):
    config = ct_config(
        ct_group([r"re:.*0\.mlp\."], 4), ct_group([r"re:.*1\.mlp\."], 8), ct_group(["re:.*attn"])
    )
    twin = save_model(tmp_path, store=twins.packed, quantization_config=config)
    calls = host.start(tmp_path).run(captured_calls)
    roundings = {
        "0.mlp.down_proj": lambda x: twins.encode(x)[2],
        "1.mlp.down_proj": as_mxfp8,
        "1.self_attn.o_proj": lambda x: x,
    }
    for name in roundings:
        (x, y), weight = calls[name], twin.model.layers.get_submodule(name).weight
        errors = {
            key: (y - rounded(x) @ weight.T).abs().max() for key, rounded in roundings.items()
        }
        assert errors.pop(name) < 1e-4 and min(errors.values()) > 1e-2


def differing_transforms(name, weight):
    tensors, effective = twins.per_block(name, weight)
    tensors["input_transform"] = tensors["input_transform"] * (2 if "k_proj" in name else 1)
    return tensors, effective


NVFP4 = ct_group() | {"weights": ct_group()["weights"] | {"group_size": 16}}


@pytest.mark.parametrize(
    "store, config, options, message",
    [
        (twins.packed, ct_config(NVFP4) | {"format": "nvfp4-pack-quantized"}, {}, "(?i)nvfp4"),
        (twins.packed, ct_config(ct_group(["re:.*q_proj"], 4), ct_group()), {}, "qkv_proj as one"),
        (twins.packed, ct_config(), {"ignore": ["o_proj"]}, "o_proj, which .* only in MXFP4"),
        (twins.packed, ct_config(), {"transform": "hadamard"}, "in MXFP4 already"),
        (differing_transforms, ct_config(transform="per-block"), {}, "different transforms"),
    ],
)
def test_refusals(host, tmp_path, store, config, options, message):
    save_model(tmp_path, store=store, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        host.start(tmp_path, options)


def dequantized(model):
    from mxfp4_linear.ops import packing

    layer = model.get_submodule("model.layers.1.mlp.down_proj")
    return packing.dequantize(layer.quant_method.packed(layer, None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, activations",
    [
        ("ct-mxfp4", "mxfp4"),
        ("ct-mxfp4a16", "bf16"),
        ("ct-mxfp4-hadamard", "mxfp4"),
        ("quark-mxfp4", "mxfp4"),
        ("quark-mxfp4-weight-only", "bf16"),
        ("fp8-block", "bf16"),
    ],
)
def test_other_tools_own_checkpoints(host, external_data, tmp_path, name, activations):
    source = external_data / "fixtures" / f"llama-{name}"
    shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("expected.*"))
    expected = load_file(source / "expected.safetensors")["model.layers.1.mlp.down_proj.weight"]
    length = min(256, transformers.AutoConfig.from_pretrained(source).max_position_embeddings)
    host.start(tmp_path / name, dtype="bfloat16", max_model_len=length)
    assert f"activations: {activations} x 8" in host.log
    wanted = twins.encode(expected)[2] if name == "fp8-block" else expected.float()
    assert torch.equal(host.on_model(dequantized)[0], wanted)
