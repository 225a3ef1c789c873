"""What vLLM's own loader makes of checkpoints that are damaged, or odd but sound."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from mxfp4_linear import quantize_model
from mxfp4_linear.tools.check import check
from tests.checkpoints import config_of, convert, rewrite, rounded, tensors_of, tiny_model
from tests.integrations.vllm import built, twins
from tests.integrations.vllm.host import Host
from tests.integrations.vllm.twins import ct_config, save_model
from weight_tools.convert import Recipe

O_PROJ = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """`ask(function, folder, ...)` is `function(model)`."""
    folder = tmp_path_factory.mktemp("host")
    with Host(folder / "vllm.log") as host:
        host.call(built.join_ranks, folder / "store")
        yield partial(host.call, built.inspect)


def o_proj(model):
    layer = model.get_submodule(O_PROJ)
    return built.is_ours(layer), built.matrix_of(layer)


def without(folder, key, **settings):
    return rewrite(folder, {k: t for k, t in tensors_of(folder).items() if k != key}, **settings)


# With a tensor that transformers has no place for, the map is only a guess. vLLM skips this one.
UNMAPPED = {"model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(2)}


@pytest.mark.parametrize("extra", [{}, UNMAPPED], ids=["mapped", "guessed"])
@pytest.mark.parametrize(
    ("key", "store", "named"),
    [
        ("model.layers.1.input_layernorm.weight", None, "1.input_layernorm"),
        ("model.layers.1.self_attn.k_proj.weight", None, "layers.1.self_attn"),
        ("model.layers.1.self_attn.k_proj.weight_scale", twins.packed, "layers.1.self_attn"),
        ("model.layers.1.self_attn.k_proj.weight", twins.fp8, "layers.1.self_attn"),
    ],
)
def test_a_missing_tensor_is_refused(ask, tmp_path, key, store, named, extra):
    config = {None: None, twins.packed: ct_config(), twins.fp8: twins.FP8_CONFIG}[store]
    save_model(tmp_path, store=store, quantization_config=config)
    without(rewrite(tmp_path, tensors_of(tmp_path) | extra), key)
    assert not check(tmp_path, "cpu").ok
    with pytest.raises(
        ValueError, match=f"(lacks|missing|not initialized).*{named}|{named}.*(lacks|missing)"
    ):
        ask(o_proj, tmp_path)


def test_a_missing_expert_is_refused(ask, tmp_path):
    save_model(tmp_path, **twins.MOE)
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    without(rewrite(tmp_path, tensors_of(tmp_path) | UNMAPPED), key)
    with pytest.raises(ValueError, match=r"lacks .*experts\.2\.up_proj"):
        ask(o_proj, tmp_path)


def test_a_bias_that_the_config_does_not_declare_is_refused(ask, tmp_path):
    save_model(tmp_path)
    rewrite(tmp_path, tensors_of(tmp_path) | {f"{O_PROJ}.bias": torch.ones(256)})
    with pytest.raises(ValueError, match=f"holds {O_PROJ}.bias"):
        ask(o_proj, tmp_path)


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_copies(ask, tmp_path, overlay):
    save_model(tmp_path)
    files = dict.fromkeys(tensors_of(tmp_path), "m.safetensors") | {f"{O_PROJ}.weight": overlay}
    newer = torch.randn_like(tensors_of(tmp_path)[f"{O_PROJ}.weight"])
    (tmp_path / "model.safetensors").rename(tmp_path / "m.safetensors")
    save_file({f"{O_PROJ}.weight": newer}, tmp_path / overlay)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(ask(o_proj, tmp_path)[1], rounded(newer))


@pytest.mark.parametrize("ignore", [[], ["re:.*"]], ids=["too short", "too long"])
def test_the_headers_say_what_is_packed_whatever_the_ignore_list_does(ask, tmp_path, ignore):
    layers = r"(?!.*1\.self_attn\.o_proj).*proj$"
    twin = save_model(
        tmp_path, store=twins.packed, layers=layers, quantization_config=ct_config(ignore=ignore)
    )
    is_ours, matrix = ask(o_proj, tmp_path)
    assert not is_ours and torch.equal(matrix, twin.get_submodule(O_PROJ).weight)
    assert len(ask(twins.our_layers, tmp_path)) == len(check(tmp_path, "cpu").layers) == 7


def queries(model):
    layer = model.get_submodule("model.layers.1.self_attn.qkv_proj")
    return built.is_ours(layer), built.matrix_of(layer)


def test_a_fused_layer_that_is_packed_in_part_gets_its_values(ask, tmp_path):
    config = ct_config(ignore=["re:.*[kv]_proj"])
    twin = save_model(
        tmp_path, store=twins.packed, layers=".*[qo]_proj", quantization_config=config
    )
    attention = twin.model.layers[1].self_attn
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    is_ours, matrix = ask(queries, tmp_path)
    assert not is_ours and torch.equal(matrix, torch.cat([part.weight for part in parts]))
    assert check(tmp_path, "cpu").ok


def head(model):
    return model.lm_head.weight.data


def test_a_packed_head_gets_its_values(ask, tmp_path):
    model = tiny_model("qwen2", torch.float32, hidden_size=128)
    expected = rounded(model.lm_head.weight)
    quantize_model(model, ignore=[]).save_pretrained(tmp_path)
    assert "lm_head.weight_packed" in tensors_of(tmp_path) and check(tmp_path, "cpu").ok
    assert torch.equal(ask(head, tmp_path), expected)


@pytest.mark.parametrize("declared", ["as Ministral does", "as ModelOpt does"])
def test_fp8_with_static_scales(ask, tmp_path, declared):
    scale, extra = ("weight_scale_inv", "activation_scale")
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    if "ModelOpt" in declared:
        scale, extra, config = "weight_scale", "input_scale", None

    def store(name, weight):
        tensors, effective = twins.fp8(name, weight, weight.shape, scale)
        return tensors | {scale: tensors[scale].squeeze(), extra: torch.tensor(0.5)}, effective

    twin = save_model(tmp_path, store=store, quantization_config=config)
    if config is None:
        settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert torch.equal(ask(o_proj, tmp_path)[1], twin.get_submodule(O_PROJ).weight)
    assert check(tmp_path, "cpu").ok


def cache_scales(model):
    layers = [module for module in model.modules() if hasattr(module, "_k_scale_float")]
    return [(layer._k_scale_float, layer._v_scale_float) for layer in layers]


@pytest.mark.parametrize("format", [None, "compressed-tensors", "quark"])
def test_the_caches_scales_reach_attention(ask, tmp_path, format):
    save_model(folder := tmp_path / "source")
    scales = {
        f"model.layers.{i}.self_attn.{of}_proj.output_scale": torch.tensor(value * (i + 1))
        for i in range(2)
        for of, value in (("k", 0.25), ("v", 0.125))
    }
    rewrite(folder, tensors_of(folder) | scales)
    if format:
        convert(folder, folder := tmp_path / "dest", Recipe(format=format))
    found = ask(cache_scales, folder, None, {"kv_cache_dtype": "fp8"})
    assert found == [(0.25, 0.125), (0.5, 0.25)]


def read_weight(how, model):
    layer, x = model.get_submodule(O_PROJ), torch.ones(1, 512)
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.uint8, "cpu")
    {
        "linear": lambda: torch.nn.functional.linear(x, layer.weight),
        "transpose": lambda: x @ layer.weight.T,
        "slice": lambda: torch.cat([layer.weight[:64]]),
        "kernel": lambda: torch.ops.aten.mm(x, layer.weight),
    }[how]()


@pytest.mark.parametrize("how", ["linear", "transpose", "slice", "kernel"])
def test_model_code_that_reads_a_weight_is_stopped(ask, tmp_path, how):
    save_model(tmp_path)
    with pytest.raises(ValueError, match="reads the weight of an MXFP4 layer"):
        ask(partial(read_weight, how), tmp_path)


def test_architectures_that_are_known_to_read_weights_keep_them(tmp_path):
    save_model(tmp_path)
    result = check(rewrite(tmp_path, architectures=["MiniMaxM3SparseForCausalLM"]), "mi355x")
    assert result.ok and not result.layers and "reads weights" in result.unquantized[O_PROJ]


def test_formats_without_headers_or_of_one_devices_layout_are_refused(ask, tmp_path):
    save_model(tmp_path, store=twins.fp8, quantization_config=twins.FP8_CONFIG)
    with pytest.raises(ValueError, match="--load-format sharded_state"):
        ask(o_proj, tmp_path, None, {"load_format": "sharded_state"})
    torch.save(tensors_of(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"headers of .* cannot be read"):
        ask(o_proj, tmp_path)


def test_an_unquantized_checkpoint_needs_no_headers(ask, tmp_path):
    twin = save_model(tmp_path, **twins.MOE)
    assert "quantization_config" not in config_of(tmp_path)
    torch.save(tensors_of(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(ask(o_proj, tmp_path)[1], twin.get_submodule(O_PROJ).weight)
