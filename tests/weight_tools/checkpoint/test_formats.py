import itertools

import pytest
import torch
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.transform import TransformConfig
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.fuzzing import damaged, seeded
from weight_tools.checkpoint.formats import compressed_tensors, quark, read_scheme
from weight_tools.checkpoint.scheme import Contents, InputTransform, LayerScheme

HADAMARD, PER_BLOCK = InputTransform("hadamard", 32), InputTransform("per_block", 32)


def layers(codes="weight_packed", transform=None):
    modes = {"a.q_proj": "mxfp4", "a.k_proj": "mxfp4", "a.o_proj": "mxfp8", "a.down_proj": "bf16"}
    return {name: LayerScheme("mxfp4", mode, codes, transform) for name, mode in modes.items()}


def written_by(module, packed, unquantized):
    return module.write_config(Contents(packed, unquantized))


def preset(name, format):
    groups = {"group_0": preset_name_to_scheme(name, ["Linear"])}
    return QuantizationConfig(config_groups=groups, format=format).model_dump(mode="json")


@pytest.mark.parametrize(
    ("module", "written"),
    [
        (quark, layers("weight")),
        (compressed_tensors, layers()),
        (compressed_tensors, layers(transform=HADAMARD)),
        (compressed_tensors, layers(transform=PER_BLOCK)),
        (compressed_tensors, layers() | {"b.up_proj": layers(transform=HADAMARD)["a.q_proj"]}),
    ],
)
def test_what_is_written_reads_back(module, written):
    scheme = read_scheme(written_by(module, written, ["lm_head"]))
    assert {name: scheme.stored_as("mxfp4", [name]) for name in written} == written
    assert scheme.declared(["lm_head"]) is None


def test_compressed_tensors_accepts_our_config():
    config = written_by(compressed_tensors, layers(), ["lm_head"])
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    config = written_by(compressed_tensors, layers(transform=HADAMARD), ["lm_head"])
    assert [g.input_activations and g.input_activations.num_bits for g in groups] == [None, 4, 8]
    [transform] = TransformConfig.model_validate(config["transform_config"]).config_groups.values()
    assert (transform.type, transform.head_dim) == ("hadamard", 32)


def test_compressed_tensors_refuses_per_block_transforms():
    config = written_by(compressed_tensors, layers(transform=PER_BLOCK), [])
    with pytest.raises(ValidationError, match="format"):
        QuantizationConfig.model_validate(config)
    with pytest.raises(ValidationError, match="version"):
        TransformConfig.model_validate(config["transform_config"])


@pytest.mark.parametrize(("name", "activations"), [("MXFP4", "mxfp4"), ("MXFP4A16", "bf16")])
def test_activations_are_what_the_checkpoint_declares(name, activations):
    assert (
        read_scheme(preset(name, "mxfp4-pack-quantized")).declared(["x"]).activations == activations
    )


@pytest.mark.parametrize(
    "targets", list(itertools.permutations(["Linear", "re:.*proj", "re:q", "re:[qk]", "k_proj"], 2))
)
def test_where_groups_overlap_we_pick_the_one_that_compressed_tensors_does(targets):
    groups = {
        name: preset_name_to_scheme(name, [target])
        for name, target in zip(["MXFP4", "MXFP4A16"], targets, strict=True)
    }
    config = QuantizationConfig(config_groups=groups, format="mxfp4-pack-quantized")
    model = torch.nn.ModuleDict({n: torch.nn.Linear(32, 32) for n in ("q_proj", "k_proj", "fc")})
    apply_quantization_config(model, config, show_progress=False)
    scheme = read_scheme(config.model_dump(mode="json"))
    for name, module in model.items():
        theirs, ours = getattr(module, "quantization_scheme", None), scheme.declared([name])
        expected = theirs and ("mxfp4" if theirs.input_activations else "bf16")
        assert (ours and ours.activations) == expected, name


def test_quark_prefers_an_exact_name_and_then_its_first_glob():
    config = written_by(quark, layers("weight"), ["b.[gu]*", "c.?_proj"])
    listed = config["layer_quant_config"]
    weight_only, w4a8 = listed["a.down_proj"], listed["a.o_proj"]
    config["layer_quant_config"] = {
        "a.[qk]_proj": w4a8,
        "a.*": weight_only,
        "a.k_proj": weight_only,
    }
    scheme = read_scheme(config)
    found = {name: scheme.declared([f"a.{name}_proj"]).activations for name in "qkv"}
    assert found == {"q": "mxfp8", "k": "bf16", "v": "bf16"}
    assert scheme.declared(["b.up_proj"]) is scheme.declared(["c.q_proj"]) is None


def with_transform(**changes):
    config = written_by(compressed_tensors, layers(transform=HADAMARD), [])
    config["transform_config"]["config_groups"]["v"].update(changes)
    return config


def quark_with(**changes):
    config = written_by(quark, layers("weight"), [])
    config["global_quant_config"]["weight"].update(changes)
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (preset("NVFP4", "nvfp4-pack-quantized"), "NVFP4"),
        (preset("W4A16", "pack-quantized"), "int4"),
        (preset("MXFP8", "mxfp8-quantized"), "MXFP8"),
        (preset("MXFP4", "dense"), "stored as 'dense'"),
        ({"quant_method": "gptq", "bits": 4}, "'gptq' int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (with_transform(type="random-matrix"), "random-matrix"),
        (with_transform(randomize=True), "randomized"),
        (with_transform(head_dim=4096), "size 4096"),
        (with_transform(type="per-block", version=2), "version 2"),
        (with_transform(apply=[{"targets": ["Linear"], "location": "k_cache"}]), "k_cache"),
        (with_transform() | {"moe_sparsity_config": {"method": "prune"}}, "pruned"),
        (quark_with(dtype="int4"), "int4"),
        (quark_with(group_size=16), "not MXFP4"),
        (quark_with() | {"algo_config": [{"name": "rotation"}]}, "rotations"),
        (quark_with() | {"mxfp4_linear": {"format_version": 2}}, "version 2.*upgrade"),
    ],
)
def test_other_meanings_are_refused_by_name(config, named):
    with pytest.raises(ValueError, match=named):
        read_scheme(config)


@seeded(500)
@given(st.data())
def test_a_damaged_config_gives_a_scheme_or_a_plain_error(data):
    fp8 = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "mxfp4_linear": {"format_version": 1},
    }
    config = data.draw(st.sampled_from([with_transform(), quark_with(), fp8]).flatmap(damaged))
    try:
        layer = read_scheme(config, {}).declared(["a.q_proj"])
    except ValueError as error:
        assert type(error) is ValueError and "\n" not in str(error)
    else:
        assert layer is None or layer.weights in ("mxfp4", "fp8")
