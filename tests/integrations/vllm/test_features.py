"""vLLM's FP8 KV cache and speculative decoding, around our layers."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.checkpoints import convert, rewrite, rounded, tensors_of
from tests.integrations.vllm import built
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, save_model
from weight_tools.convert import Recipe

K_SCALE, V_SCALE = 0.003, 0.002  # small enough to clip, so that a lost scale shows


def with_fp8_cache(twin, k_scale, v_scale):
    def cached(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attention(module, query, key, value, *rest, **named):
        key, value = cached(key, k_scale), cached(value, v_scale)
        return sdpa_attention_forward(module, query, key, value, *rest, **named)

    transformers.AttentionInterface.register("fp8_cache", attention)
    twin.config._attn_implementation = "fp8_cache"
    return twin


def test_an_fp8_cache_takes_the_scales_of_a_converted_checkpoint(host, tmp_path):
    twin = save_model(source := tmp_path / "source")
    scales = {
        f"model.layers.{i}.self_attn.{name}": torch.tensor(value)
        for i in range(2)
        for name, value in (("k_scale", K_SCALE), ("v_scale", V_SCALE))
    }
    convert(rewrite(source, tensors_of(source) | scales), tmp_path / "dest")
    # Among the thousands of values of a long prompt, fp32's last place would flip a code.
    decoded = host.start(tmp_path / "dest", kv_cache_dtype="fp8").run(decode)[:2]
    assert gap(decoded, with_fp8_cache(twin, K_SCALE, V_SCALE)) < MATCH
    assert gap(decoded, with_fp8_cache(twin, 1, 1)) > MISMATCH


def drafted_and_accepted(llm):
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return [counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]


def speculate(host, folder, **speculation):
    settings = {"num_speculative_tokens": 2} | speculation
    return host.start(folder, speculative_config=settings, disable_log_stats=False).run(decode)


@pytest.mark.parametrize(
    "quantization", [pytest.param(None, marks=pytest.mark.slow), "mxfp4_linear"]
)
def test_a_draft_model(host, tmp_path, quantization):
    """The draft is the model itself, so in MXFP4 it is always right."""
    twin = save_model(tmp_path)
    draft = {"method": "draft_model", "model": str(tmp_path), "quantization": quantization}
    assert gap(speculate(host, tmp_path, **draft), twin) < MATCH
    drafted, accepted = host.run(drafted_and_accepted)
    assert drafted and (accepted == drafted) == bool(quantization)


GLM = {
    "family": "Glm4Moe",
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "head_dim": 64,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
}


def speculative_block(worker):
    (layer,) = worker.model_runner.speculator.model.model.layers.values()
    experts = next(m for m in layer.modules() if hasattr(m, "moe_config") and built.is_ours(m))
    return built.matrix_of(layer.mtp_block.self_attn.o_proj), built.stacks_of(experts)[1]


def on_worker(llm, function):
    return llm.collective_rpc(function)[0]


@pytest.mark.parametrize("is_converted", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_checkpoints_own_speculative_layer(host, tmp_path, is_converted):
    twin = save_model(folder := tmp_path / "source", **GLM)
    tensors, own = tensors_of(folder), "model.layers.2"
    added = {
        key.replace("model.layers.1", own): -tensor if tensor.dim() == 2 else tensor
        for key, tensor in tensors.items()
        if key.startswith("model.layers.1.")
    }
    added |= {f"{own}.{x}norm.weight": torch.ones(256) for x in ("e", "h", "shared_head.")}
    added[f"{own}.eh_proj.weight"] = torch.randn(256, 512) * 0.05
    rewrite(folder, tensors | added, num_nextn_predict_layers=1)
    if is_converted:
        convert(folder, folder := tmp_path / "dest", Recipe(activations="bf16"))
    assert gap(speculate(host, folder, method="mtp"), twin) < MATCH
    assert host.run(drafted_and_accepted)[0] > 0
    o_proj, down = host.run(on_worker, speculative_block)
    stored = torch.stack([added[f"{own}.mlp.experts.{e}.down_proj.weight"] for e in range(4)])
    assert torch.equal(o_proj, rounded(added[f"{own}.self_attn.o_proj.weight"]))
    assert torch.equal(down, rounded(stored))
