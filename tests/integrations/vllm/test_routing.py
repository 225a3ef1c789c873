"""Mixtures of experts and latent attention."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.vllm import twins
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, our_layers, save_model

MOE = {
    "family": "Qwen3Moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
DEEPSEEK = {
    "family": "DeepseekV2", "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 512,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "first_k_dense_replace": 1,
    "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2,
    "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1,
}  # fmt: skip


def test_routers_and_unquantized_experts_stay_with_vllm(host, tmp_path):
    twin = save_model(tmp_path, **MOE)
    decoded = host.start(tmp_path).run(decode)
    unrounded = save_model(tmp_path / "control", layers="none", **MOE)
    assert gap(decoded, twin) < MATCH < MISMATCH < gap(decoded, unrounded)
    assert all("self_attn" in name for name in host.on_model(our_layers)[0])
    assert "routed experts: vLLM's unquantized method" in host.log


def absorbed_keys(model):
    (attention,) = [m for m in model.model.layers[1].modules() if hasattr(m, "W_UK_T")]
    return attention.W_UK_T.data.clone()


def test_latent_attention_absorbs_the_dequantized_weight(host, tmp_path):
    twin = save_model(tmp_path, **DEEPSEEK)
    decoded = host.start(tmp_path).run(decode)
    unrounded = save_model(tmp_path / "control", layers="none", **DEEPSEEK)
    assert gap(decoded, twin) < MATCH < MISMATCH < gap(decoded, unrounded)
    (layers,) = host.on_model(our_layers)
    assert {"1.self_attn.kv_b_proj", "1.mlp.shared_experts.down_proj"} <= layers.keys()
    weight = twin.model.layers[1].self_attn.kv_b_proj.weight
    assert torch.equal(host.on_model(absorbed_keys)[0], weight.view(4, 64, 512)[:, :32])


def test_quantized_activations_do_not_distort_the_absorbed_weight(host, tmp_path):
    config = twins.ct_config(
        twins.ct_group(activation_bits=4),
        ignore=[r"re:.*\.experts\.", r"re:.*\.gate$"],
        transform="per-block",
    )
    twin = save_model(tmp_path, store=twins.per_block, quantization_config=config, **DEEPSEEK)
    host.start(tmp_path)
    weight = twin.model.layers[1].self_attn.kv_b_proj.weight
    torch.testing.assert_close(host.on_model(absorbed_keys)[0], weight.view(4, 64, 512)[:, :32])
    assert host.on_model(our_layers)[0]["1.self_attn.q_b_proj"] == "mxfp4"


class Loaded(Exception):
    """Carries what the first layer's experts were given."""


def stop_before_experts_are_prepared():
    """Preparing quantized experts, like running them, needs a GPU."""
    from vllm.model_executor.model_loader import base_loader

    def report(model, *_):
        layer = next(m for m in model.modules() if hasattr(m, "w2_weight_scale"))
        tensors = {name: p.data.numpy() for name, p in layer.named_parameters() if "w2_" in name}
        raise Loaded(type(layer.quant_method).__name__, tensors, our_layers(model))

    base_loader.process_weights_after_loading = report


def dense_layers_transformed(name, weight):
    return (twins.packed if ".experts." in name else twins.per_block)(name, weight)


def test_quantized_experts_go_to_vllms_method_for_the_checkpoint(host, tmp_path):
    config = twins.ct_config(
        ignore=[r"re:.*\.gate$"], transform="per-block", transformed=["re:.*self_attn"]
    )
    store = {"store": dense_layers_transformed, "layers": twins.PROJECTIONS}
    save_model(tmp_path, quantization_config=config, **store, **MOE)
    host.call(stop_before_experts_are_prepared)
    with pytest.raises(Loaded) as caught:
        host.start(tmp_path, dtype="bfloat16")
    method, tensors, layers = caught.value.args
    assert method == "CompressedTensorsW4A4Mxfp4MoEMethod" and len(layers) == 4
    stored = load_file(tmp_path / "model.safetensors")
    for part in "weight_packed", "weight_scale":
        experts = [stored[f"model.layers.0.mlp.experts.{e}.down_proj.{part}"] for e in range(4)]
        assert torch.equal(torch.from_numpy(tensors[f"w2_{part}"]), torch.stack(experts))


def read_as_kimi_k3(folder, config):
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from mxfp4_linear.integrations.vllm.config import MXFP4Config

    rewriter = MODELS_CONFIG_MAP.get("KimiK3ForConditionalGeneration")
    if rewriter is None:
        return None
    hf_config = SimpleNamespace(quantization_config=config)
    rewriter.verify_and_update_model_config(
        SimpleNamespace(hf_config=hf_config, hf_text_config=None, model_arch_config=None)
    )
    ours = MXFP4Config.from_config(config)
    ours.maybe_update_config(str(folder))
    stored = ours.checkpoint.stored("model.layers.0.self_attn.o_proj")
    codes = stored.scheme and stored.scheme.codes
    return config["quant_method"], codes, ours.checkpoint.stock.get_name()


def test_a_checkpoint_that_vllm_relabels_is_still_read_as_what_it_is(host, tmp_path):
    save_model(tmp_path, store=twins.packed, quantization_config=twins.ct_config())
    found = host.call(read_as_kimi_k3, tmp_path, twins.ct_config())
    if found is None:
        pytest.skip("this vLLM has no Kimi-K3")
    assert found == ("mxfp4", "weight_packed", "mxfp4")


def test_a_transform_on_routed_experts_is_refused(host, tmp_path):
    config = twins.ct_config(ignore=[r"re:.*\.gate$"], transform="hadamard")
    save_model(
        tmp_path, store=twins.packed, layers=twins.PROJECTIONS, quantization_config=config, **MOE
    )
    with pytest.raises(ValueError, match="transforms the inputs of routed experts"):
        host.start(tmp_path)
