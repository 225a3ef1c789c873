"""Log-probabilities against those of a dequantized twin in transformers."""

import json
import re
from functools import partial
from unittest import mock

import pytest
import transformers
from safetensors.torch import save_file

from mxfp4_linear.tools.convert import convert
from tests import checkpoints
from tests.checkpoints import tiny_model
from tests.integrations.vllm import twins
from tests.integrations.vllm.twins import MATCH, MISMATCH, MOE, gap, save_model

WIDE = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256}
MODELS = {
    "llama": WIDE | {"attention_bias": True, "head_dim": 24},  # two ranks part inside a block
    "qwen3_moe": WIDE | {"moe_intermediate_size": 96},  # three blocks, so two ranks differ
}


def require_match(decoded, twin, control):
    found = gap(decoded, twin), gap(decoded, control)
    print("gap to the twin {:.1e}, to the control {:.1e}".format(*found))
    assert found[0] < MATCH < MISMATCH < found[1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", ["at load", "converted"])
@pytest.mark.parametrize("architecture", MODELS)
def test_a_dense_model_and_an_moe(serve, tmp_path, architecture, form, ranks):
    model = tiny_model(architecture, **MODELS[architecture]).float()
    folder = checkpoints.save(model, tmp_path / "source")
    if form == "converted":
        convert(folder, folder := tmp_path / "dest")
    decoded, log = serve(folder, tp_size=ranks)
    control = checkpoints.twin(model, keep=["mlp."])
    require_match(decoded, checkpoints.twin(model), control)
    layers = "8 linear layers" if architecture == "llama" else "4 linear layers and 2 layers of"
    origin = "loaded packed" if form == "converted" else "quantized at load"
    assert len(re.findall(rf"runs {layers}.*\n  weights: {origin} x \d+\n", log)) == ranks


DEEPSEEK = {key: value for key, value in twins.DEEPSEEK.items() if key != "family"} | {
    "hidden_size": 128,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 256,
}
# On a CPU, SGLang's DeepSeek takes no other kind.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
PUBLISHED = {
    "rope_parameters": YARN,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
OTHERS = {
    # SGLang would swap in another model class.
    "mixtral": (WIDE | {"intermediate_size": 32}, {"tp_size": 2}),  # a rank gets no block
    "qwen3_moe": (MODELS["qwen3_moe"], {"tp_size": 2, "ep_size": 2}),
    "llama": (WIDE | {"tie_word_embeddings": False}, {"pp_size": 2}),
    "qwen2": (WIDE, {}),
    "phi3": (WIDE, {}),
    "gpt2": ({"n_embd": 128, "max_position_embeddings": 256}, {}),  # its loader transposes
    "granitemoe": (WIDE | {"intermediate_size": 64}, {}),
    "glm4_moe": (WIDE | DEEPSEEK | {"partial_rotary_factor": 0.5}, {}),  # a scaling factor
    "mistral": (WIDE, {"model_impl": "transformers"}),
}


@pytest.mark.parametrize("architecture", OTHERS)
def test_other_models_and_kinds_of_parallelism(serve, tmp_path, architecture):
    settings, parallel = OTHERS[architecture]
    model = tiny_model(architecture, **settings).float()
    convert(checkpoints.save(model, tmp_path / "source"), tmp_path / "dest")
    decoded, _ = serve(tmp_path / "dest", **parallel)
    require_match(
        decoded,
        checkpoints.twin(model),
        checkpoints.twin(model, keep=["mlp.", "moe."]),
    )


def always_absorb():
    """SGLang's attention for a CPU takes latent attention only in that form."""
    from sglang.srt.models import deepseek_v2

    absorbed = deepseek_v2.AttnForwardMethod.MLA
    deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: absorbed


@pytest.mark.parametrize("form", ["at load", "converted"])
def test_deepseek(serve, tmp_path, form):
    model = tiny_model("deepseek_v3", **DEEPSEEK | PUBLISHED).float()
    folder, keep = checkpoints.save(model, tmp_path / "source"), ["kv_b_proj"]
    if form == "converted":
        convert(folder, folder := tmp_path / "dest")
        keep = []
    decoded, log = serve(folder, prepare=always_absorb, tp_size=2)
    control = checkpoints.twin(model, keep=[*keep, "_a_proj"])
    require_match(decoded, checkpoints.twin(model, keep), control)
    assert re.search(r"left to SGLang: latent attention reads its weight[ (a-z)]* x 2\n", log)


def rotate_in_place():
    """As the GPUs' kernels do. SGLang's Llama 4 relies on it."""
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    def forward(self, positions, q, k):
        rotated = self.forward_native(positions, q, k)
        return q.copy_(rotated[0]), k.copy_(rotated[1])

    RotaryEmbedding.forward = forward


def test_llama4_whose_loader_reorders_rows_and_whose_router_scales_inputs(serve, tmp_path):
    text = checkpoints.ARCHITECTURES["llama4_text"] | WIDE
    text |= {"num_experts_per_tok": 1, "use_qk_norm": False}
    vision = dict.fromkeys(("hidden_size", "projector_input_dim", "projector_output_dim"), 32)
    vision |= {"intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Llama4Config(text_config=text, vision_config=vision)
    model = transformers.Llama4ForConditionalGeneration(config).eval()
    convert(checkpoints.save(model, tmp_path / "source"), tmp_path / "dest")
    decoded, _ = serve(tmp_path / "dest", prepare=rotate_in_place)
    require_match(decoded, checkpoints.twin(model), checkpoints.twin(model, keep=[".experts"]))


def scale_as_on_cuda():
    """There GLM's block leaves its scaling factor to the experts."""
    from sglang.srt.models import glm4_moe

    from mxfp4_linear.integrations.sglang import experts

    def forward(*arguments, original=glm4_moe.Glm4MoeSparseMoeBlock.forward_normal, **named):
        with mock.patch.object(glm4_moe, "_is_cuda", True):
            return original(*arguments, **named)

    glm4_moe.Glm4MoeSparseMoeBlock.forward_normal, experts.is_cuda = forward, lambda: True


def test_the_scaling_factor_is_applied_once_where_it_falls_to_us(serve, tmp_path):
    model = tiny_model("glm4_moe", **OTHERS["glm4_moe"][0]).float()
    unscaled = tiny_model("glm4_moe", **OTHERS["glm4_moe"][0] | {"routed_scaling_factor": 1.0})
    decoded, _ = serve(checkpoints.save(model, tmp_path), prepare=scale_as_on_cuda)
    require_match(decoded, checkpoints.twin(model), checkpoints.twin(unscaled))


ROTATED = twins.ct_config(ignore=[r"re:.*\.gate$"], transform="hadamard")
FORMATS = {
    "fp8": {"store": twins.fp8, "quantization_config": twins.FP8_CONFIG, **MOE},
    "quark": {"store": twins.quark_packed, "quantization_config": twins.quark_config(), **MOE},
    "hadamard": {
        "store": partial(twins.packed, matrices=twins.sylvester() / 32**0.5),
        "quantization_config": ROTATED,
        **MOE,
    },
    "per block": {
        "store": twins.per_block,
        "quantization_config": twins.ct_config(transform="per-block"),
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_on_two_ranks(serve, tmp_path, name):
    twin = save_model(tmp_path / "served", **FORMATS[name])
    control = save_model(tmp_path / "other", **FORMATS[name] | {"layers": "none"})
    require_match(serve(tmp_path / "served", tp_size=2).result, twin, control)


def test_options(serve, tmp_path):
    def floored(name, weight):
        return {"weight": weight}, twins.encode(weight, top=8)[2]

    layers = r".*\.1\.self_attn\..*proj$"
    twin = save_model(tmp_path, store=floored, layers=layers, **MOE)
    control = save_model(tmp_path / "other", layers=layers, **MOE)
    options = {"rule": "floor", "ignore": ["layers.0", "nothing"], "experts": "sglang"}
    decoded, log = serve(tmp_path, options)
    require_match(decoded, twin, control)
    assert "linear layers left to SGLang: ignored by 'layers.0' x 2" in log
    assert "the option mxfp4_linear.experts x 1" in log
    assert "'nothing' matches no layer" in log and "of this stage" not in log


def test_without_the_flag_nothing_changes(serve, tmp_path):
    control = save_model(tmp_path)
    unquantized = save_model(tmp_path / "other", layers="none")
    decoded, log = serve(tmp_path, quantization=None)
    require_match(decoded, unquantized, control)
    assert "model_loader" not in "".join(re.findall("Applied .* hook.*", log))


def test_the_index_decides_between_copies(serve, tmp_path):
    twin = save_model(tmp_path)
    control = save_model(tmp_path / "stale", seed=1)
    right, stale = checkpoints.tensors_of(tmp_path), checkpoints.tensors_of(tmp_path / "stale")
    (tmp_path / "model.safetensors").unlink()
    norm = "model.norm.weight"
    files = {"a": stale | {norm: right[norm]}, "b": right | {norm: stale[norm]}}
    for name, tensors in files.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
    places = dict.fromkeys(right, "b.safetensors") | {norm: "a.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    require_match(serve(tmp_path).result, twin, control)


def test_dummy_weights(serve, tmp_path):
    save_model(tmp_path, **MOE)
    (tmp_path / "model.safetensors").unlink()
    decoded, log = serve(tmp_path, load_format="dummy")
    assert all(logprob > -100 for _, tokens in decoded for _, logprob in tokens)
    assert "4 linear layers and 2 layers of experts" in log
