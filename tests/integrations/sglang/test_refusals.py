"""What stops the start, and what a running engine declines."""

from functools import partial

import pytest
import torch

from tests.checkpoints import DOWN, rewrite, save, tensors_of, tiny_model
from tests.integrations.sglang.host import Refused, decode
from tests.integrations.sglang.test_twins import FORMATS, OTHERS, require_match
from tests.integrations.vllm import twins
from tests.integrations.vllm.twins import MOE, save_model

PACKED = {"store": twins.packed, "quantization_config": twins.ct_config()}
CASES = {
    "misspelt option": ({}, {"ingore": []}, {}, "has no option mxfp4_linear.ingore"),
    "format": ({"quantization_config": {"quant_method": "awq", "bits": 4}}, None, {}, "'awq' int4"),
    "load format": ({}, None, {"load_format": "sharded_state"}, "with --load-format sharded_state"),
    "offload": ({}, None, {"cpu_offload_gb": 1}, "with --cpu-offload-gb"),
    "spare experts": (MOE, None, {"ep_num_redundant_experts": 2}, "with --ep-num-redundant"),
    "LoRA on an MoE": (
        MOE,
        None,
        {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"]},
        "experts with --enable-lora",
    ),
    "FP8 experts": (FORMATS["fp8"], {"experts": "sglang"}, {}, "holds experts in FP8"),
    "rotated experts": (FORMATS["hadamard"], {"experts": "sglang"}, {}, "cannot transform"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_named(serve, tmp_path, case):
    model, options, arguments, message = CASES[case]
    save_model(tmp_path, **model)
    with pytest.raises(Refused, match=f"ValueError: .*{message}"):
        serve(tmp_path, options, **arguments)


def test_an_architecture_that_is_known_to_read_weights(serve, tmp_path):
    save_model(tmp_path, **MOE)
    with pytest.raises(Refused, match=r"ValueError: .* cannot run XverseMoeForCausalLM"):
        serve(rewrite(tmp_path, architectures=["XverseMoeForCausalLM"]))


def rename_glms_block():
    from sglang.srt.models.glm4_moe import Glm4MoeSparseMoeBlock

    Glm4MoeSparseMoeBlock.__name__ = "NovelBlock"


def test_a_block_that_may_or_may_not_scale_its_experts(serve, tmp_path):
    save(tiny_model("glm4_moe", **OTHERS["glm4_moe"][0]), tmp_path)
    with pytest.raises(Refused, match="NovelBlock applies its routed_scaling_factor"):
        serve(tmp_path, prepare=rename_glms_block)


@pytest.mark.parametrize("fault", ["lacks", "NaN"])
def test_a_damaged_checkpoint(serve, tmp_path, fault):
    save_model(tmp_path)
    tensors = tensors_of(tmp_path)
    tensors[f"{DOWN}.weight"][3, 4] = torch.nan
    if fault == "lacks":
        del tensors[f"{DOWN}.weight"]
    with pytest.raises(Refused, match=f"ValueError: .*({DOWN}.*{fault}|{fault} {DOWN})"):
        serve(rewrite(tmp_path, tensors))


def change_qwen3(how):
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM, Qwen3MLP

    load = Qwen3ForCausalLM.load_weights
    if how == "reads":
        Qwen3MLP.forward = lambda self, x, *_, **__: x @ self.down_proj.weight
    elif how == "skips":
        Qwen3ForCausalLM.load_weights = lambda self, weights: load(
            self, ((key, tensor) for key, tensor in weights if "1.self_attn.k_proj" not in key)
        )
    else:
        Qwen3ForCausalLM.load_weights = lambda self, weights: load(
            self, ((key, tensor * 1.1) for key, tensor in weights)
        )


@pytest.mark.parametrize(
    "how, message",
    [
        ("reads", "reads the weight of an MXFP4 layer"),
        ("skips", r"weights of model\.layers\.1\.self_attn\.qkv_proj did not reach it"),
        ("scales", "would round them a second time"),
    ],
)
def test_model_code_that_would_get_it_wrong(serve, tmp_path, how, message):
    save_model(tmp_path, **PACKED)
    with pytest.raises(Refused, match=f"ValueError: .*{message}"):
        serve(tmp_path, prepare=partial(change_qwen3, how))


def update_then_decode(folder, engine):
    return engine.update_weights_from_disk(str(folder))[:2], decode(engine)


def test_an_update_is_declined_and_the_old_weights_serve_on(serve, tmp_path):
    twin, new = save_model(tmp_path), save_model(tmp_path / "new", seed=1)
    outcome = serve(tmp_path, then=partial(update_then_decode, tmp_path / "new"))
    (is_done, message), decoded = outcome.result
    assert not is_done and "restart the server" in message
    require_match(decoded, twin, new)
