"""Routed experts, served."""

import importlib
from functools import partial
from itertools import product

import pytest
import torch

from mxfp4_linear import quantize_model
from tests import checkpoints
from tests.checkpoints import convert, tensors_of, tiny_model
from tests.integrations.vllm import built, twins
from tests.integrations.vllm.test_method import addresses, reload
from tests.integrations.vllm.twins import MATCH, MISMATCH, MOE, decode, gap, save_model
from weight_tools.convert import Recipe

WIDE = {"hidden_size": 128, "max_position_embeddings": 256}
MODELS = {
    "mixtral": WIDE | {"intermediate_size": 96},  # three blocks, so two ranks differ
    "qwen3_moe": WIDE | {"moe_intermediate_size": 32},  # one block, so a rank has none
    "granitemoe": WIDE | {"intermediate_size": 64},
    "deepseek_v2": WIDE | twins.DEEPSEEK,
}
PARALLEL = {
    "alone": {},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
IN_CI = {
    ("mixtral", False, "tensor"),
    ("qwen3_moe", True, "expert"),
    ("granitemoe", False, "alone"),
    ("deepseek_v2", True, "alone"),
}


def skip_if_its_experts_cannot_be_taken_apart(model):
    if any(type(module).__name__ == "GraniteMoeParallelExperts" for module in model.modules()):
        pytest.skip("this transformers can only have Granite's experts quantized by a server")


@pytest.mark.parametrize(
    ("architecture", "is_converted", "parallel"),
    [
        pytest.param(*case, marks=[] if case in IN_CI else pytest.mark.slow)
        for case in ((a, c, p) for a in MODELS for c in (False, True) for p in PARALLEL)
    ],
)
def test_it_matches_its_twin(host, tmp_path, architecture, is_converted, parallel):
    settings = {key: value for key, value in MODELS[architecture].items() if key != "family"}
    model = tiny_model(architecture, **settings).float()
    folder = checkpoints.save(model, tmp_path / "source")
    if is_converted:
        skip_if_its_experts_cannot_be_taken_apart(model)
        convert(folder, folder := tmp_path / "dest", Recipe(activations="bf16"))
    decoded = host.start(folder, **PARALLEL[parallel]).run(decode)
    control = checkpoints.twin(model, keep=["mlp.experts", "moe.experts", "put_linear"])
    assert gap(decoded, checkpoints.twin(model)) < MATCH < MISMATCH / 5 < gap(decoded, control)


SOURCES = {
    "bf16": {},
    "fp8": {"store": twins.fp8, "quantization_config": twins.FP8_CONFIG},
    "quark": {"store": twins.quark_packed, "quantization_config": twins.quark_config()},
    "hadamard": {
        "store": partial(twins.packed, matrices=twins.sylvester() / 32**0.5),
        "quantization_config": twins.ct_config(ignore=[r"re:.*\.gate$"], transform="hadamard"),
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_format_matches_its_twin_and_reloads_in_place(host, tmp_path, source):
    save = partial(save_model, **SOURCES[source], **MOE)
    twin, other_twin = save(tmp_path / "first"), save(tmp_path / "second", seed=1)
    decoded = host.start(tmp_path / "first").run(decode)
    assert gap(decoded, twin) < MATCH < MISMATCH < gap(decoded, other_twin)
    assert "runs 4 linear layers and 2 layers of experts" in host.log
    places = host.on_model(addresses)
    host.run(reload, tmp_path / "second")
    assert gap(host.run(decode), other_twin) < MATCH
    assert host.on_model(addresses) == places


def first_experts(model):
    return next(m for m in model.modules() if hasattr(m, "moe_config") and built.is_ours(m))


def outputs_of_first_experts(x, ids, weights, model):
    layer = first_experts(model)
    return layer.quant_method.apply(layer, x, weights, ids, None, None)


@pytest.mark.parametrize("form", ["bf16", "published", "converted"])
def test_gpt_oss_experts_match_transformers(host, tmp_path, form):
    """The CPU harness lacks gpt-oss's attention, so its experts are called alone."""
    if form == "bf16":
        model = tiny_model("gpt_oss", head_dim=32)
        folder, twin = checkpoints.save(model, tmp_path / "source"), checkpoints.twin(model)
    else:
        folder, twin = checkpoints.gpt_oss_checkpoint(tmp_path / "source", head_dim=32)
    if form == "converted":
        convert(folder, folder := tmp_path / "dest")
    x, ids, weights = torch.randn(5, 64) * 8, torch.randint(4, (5, 2)), torch.rand(5, 2)
    host.call(built.join_ranks, tmp_path / "store")
    function = partial(outputs_of_first_experts, x, ids, weights)
    with torch.no_grad():
        expected = twin.model.layers[0].mlp.experts(x, ids, weights)
    torch.testing.assert_close(
        host.call(built.inspect, function, folder), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("way", ["convert", "save_pretrained"])
def test_stock_vllm_refuses_gpt_oss_experts_that_it_would_skip(host, tmp_path, way):
    model = tiny_model("gpt_oss", head_dim=32)
    if way == "convert":
        convert(checkpoints.save(model, tmp_path / "source"), tmp_path / "dest")
    else:
        quantize_model(model).save_pretrained(tmp_path / "dest")
    host.call(built.join_ranks, tmp_path / "store")
    with pytest.raises(ValueError, match="serve with --quantization mxfp4_linear"):
        host.call(built.inspect, type, tmp_path / "dest", None, {"quantization": None})


def test_an_option_hands_them_to_vllm(host, tmp_path):
    twin = save_model(tmp_path, layers=twins.DENSE_PROJECTIONS, **MOE)
    assert gap(host.start(tmp_path, {"experts": "vllm"}).run(decode), twin) < MATCH
    assert "experts left to vLLM: unquantized method (the option" in host.log


def test_what_we_lack_is_refused_where_vllm_would_take_more_memory(host, tmp_path):
    save_model(tmp_path, **MOE)
    with pytest.raises(
        ValueError, match=r'cannot run .* with LoRA on experts.*"experts" to "vllm"'
    ):
        host.start(tmp_path, enable_lora=True)


def test_a_transform_is_never_handed_to_kernels_that_would_skip_it(host, tmp_path):
    save_model(tmp_path, **SOURCES["hadamard"], **MOE)
    with pytest.raises(ValueError, match="cannot transform the inputs of routed experts"):
        host.start(tmp_path, {"experts": "vllm"})


def keep_vllms_method_off_the_gpu():
    """Choosing its kernel, and preparing weights for it, needs a GPU."""
    package = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
    module = importlib.import_module(f"{package}.compressed_tensors_moe_w4a4_mxfp4")
    method = module.CompressedTensorsW4A4Mxfp4MoEMethod
    method = getattr(module, "PackedMxfp4MoEMethod", method)  # its base from vLLM 0.36
    method.process_weights_after_loading = lambda self, layer: None
    method._select_backend = lambda self: (module.Mxfp4MoeBackend.EMULATION, None)
    for name in [name for name in vars(module) if name.startswith("select_")]:
        setattr(module, name, lambda *_, **__: (None, None))


def stock_parameters(model):
    layer = next(module for module in model.modules() if hasattr(module, "w2_weight_scale"))
    return {name: tensor.data for name, tensor in layer.named_parameters(recurse=False)}


def test_vllms_method_gets_experts_whose_names_its_model_does_not_know(host, tmp_path):
    model = tiny_model("granitemoe", **MODELS["granitemoe"])
    skip_if_its_experts_cannot_be_taken_apart(model)
    quantize_model(model).save_pretrained(tmp_path)
    host.call(built.join_ranks, tmp_path / "store")
    host.call(keep_vllms_method_off_the_gpu)
    stored, stem = tensors_of(tmp_path), "model.layers.0.block_sparse_moe.experts"
    usual = host.call(built.inspect, stock_parameters, tmp_path, {"experts": "vllm"}), range(4)
    hand_over = partial(hand_three_experts_to_four_places, tmp_path)
    with_spare = host.call(built.inspect, hand_over, tmp_path, {"experts": "vllm"})
    for (held, places), tensor in product((usual, with_spare), ("weight_packed", "weight_scale")):
        gate, up, down = (
            torch.stack([stored[f"{stem}.{e}.{part}_proj.{tensor}"] for e in places])
            for part in ("gate", "up", "down")
        )
        assert torch.equal(held[f"w13_{tensor}"], torch.cat((gate, up), 1))
        assert torch.equal(held[f"w2_{tensor}"], down)


def hand_three_experts_to_four_places(folder, model):
    """Load balancing needs GPUs, so one of the built layer's places is declared spare."""
    from vllm.distributed.eplb.eplb_state import EplbState

    from mxfp4_linear.integrations.transformers.mapping import open_map
    from mxfp4_linear.integrations.vllm.stock_experts import hand_over

    layer = next(module for module in model.modules() if hasattr(module, "w2_weight_scale"))
    layer.moe_config.num_logical_experts = 3
    for entry in open_map(folder).entries.values():
        if entry.expert and entry.expert.number < 3 and ".layers.0." in entry.name:
            for part in entry.matrix.parts:
                hand_over(layer, entry, part.name, part.read())
    return stock_parameters(model), EplbState.build_initial_global_physical_to_logical_map(3, 1)


def test_dummy_weights(host, tmp_path):
    save_model(tmp_path, **MOE)
    (tmp_path / "model.safetensors").unlink()
    decoded = host.start(tmp_path, load_format="dummy").run(decode)
    assert all(logprob > -100 for _, tokens in decoded for _, logprob in tokens)
    assert "2 layers of experts" in host.log
