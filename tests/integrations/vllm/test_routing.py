"""Latent attention, and checkpoints that vLLM relabels."""

from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm import built, twins
from tests.integrations.vllm.twins import (
    DEEPSEEK,
    MATCH,
    MISMATCH,
    decode,
    gap,
    our_layers,
    save_model,
)
from weight_tools.checkpoint.formats import read_scheme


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
    twin = save_model(
        tmp_path,
        store=twins.per_block,
        layers=twins.DENSE_PROJECTIONS,
        quantization_config=config,
        **DEEPSEEK,
    )
    host.start(tmp_path)
    weight = twin.model.layers[1].self_attn.kv_b_proj.weight
    torch.testing.assert_close(host.on_model(absorbed_keys)[0], weight.view(4, 64, 512)[:, :32])
    assert host.on_model(our_layers)[0]["1.self_attn.q_b_proj"] == "mxfp4"


def pretend_aiter_has_its_fp4_product():
    from vllm._aiter_ops import rocm_aiter_ops

    rocm_aiter_ops.is_fp4bmm_enabled = lambda: True


def test_the_absorbed_weight_is_not_rounded_again_where_aiter_is_on(host, tmp_path):
    twin = save_model(tmp_path, **DEEPSEEK)
    host.call(built.join_ranks, tmp_path / "store")
    host.call(pretend_aiter_has_its_fp4_product)
    keys = host.call(built.inspect, absorbed_keys, tmp_path, None, {"dtype": "bfloat16"})
    weight = twin.model.layers[1].self_attn.kv_b_proj.weight
    assert torch.equal(keys.float(), weight.view(4, 64, 512)[:, :32])


def read_as_kimi_k3(config):
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from mxfp4_linear.integrations.vllm.config import MXFP4Config

    rewriter = MODELS_CONFIG_MAP.get("KimiK3ForConditionalGeneration")
    if rewriter is None:
        return None
    hf_config = SimpleNamespace(quantization_config=config)
    rewriter.verify_and_update_model_config(
        SimpleNamespace(hf_config=hf_config, hf_text_config=None, model_arch_config=None)
    )
    scheme = read_scheme(config).declared(["model.layers.0.self_attn.o_proj"])
    return config["quant_method"], scheme.codes, MXFP4Config.from_config(config).stock.get_name()


def test_a_checkpoint_that_vllm_relabels_is_still_read_as_what_it_is(host):
    found = host.call(read_as_kimi_k3, twins.ct_config())
    if found is None:
        pytest.skip("this vLLM has no Kimi-K3")
    assert found == ("mxfp4", "weight_packed", "mxfp4")
