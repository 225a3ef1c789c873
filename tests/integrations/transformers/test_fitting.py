"""Transforms that are fitted with no text, and what `auto` becomes."""

import copy

import pytest
import torch

from mxfp4_linear import MXFP4Linear, load_model, plan, quantize_model
from mxfp4_linear.integrations.transformers import fitting
from mxfp4_linear.tools.check import check
from mxfp4_linear.tools.convert import convert
from mxfp4_linear.tools.eval import evaluate
from tests import checkpoints
from tests.checkpoints import DOWN, contents, rewrite, tiny_checkpoint, tiny_model, write_text


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, MXFP4Linear)}


def with_outliers(architecture="llama"):
    """A few channels carry most of each input, as in trained models."""
    model = tiny_model(architecture, torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("weight"):
            parameter.data[::16] = 12
        elif name.endswith(
            ("q_proj.weight", "k_proj.weight", "gate_proj.weight", "up_proj.weight")
        ):
            parameter.data[:, ::16] /= 12
    return model


def kl(model, reference):
    got, want = checkpoints.log_probabilities(model), checkpoints.log_probabilities(reference)
    return (want.exp() * (want - got)).sum(-1).mean().item()


def test_every_way_fits_the_same_model_and_it_beats_plain_rounding(tmp_path):
    original = with_outliers()
    source = checkpoints.save(original, tmp_path / "source")
    loaded = load_model(source, activations="mxfp4", transform="wush")
    assert kl(loaded, original) < 0.7 * kl(load_model(source, activations="mxfp4"), original)
    convert(source, tmp_path / "dest", transform="wush")
    swapped = quantize_model(copy.deepcopy(original), activations="mxfp4", transform="wush")
    for other in load_model(tmp_path / "dest"), swapped:
        assert layers_of(other).keys() == layers_of(loaded).keys()
        for name, layer in layers_of(other).items():
            expected = loaded.get_submodule(name)
            assert layer.activations == "mxfp4" and layer.transform.shape[1:] == (32, 32)
            difference = (layer.transform - expected.transform).float().norm()
            assert difference < 0.05 * expected.transform.float().norm()


@pytest.mark.parametrize("architecture", ["gpt2", "mamba", "qwen3_moe", "llava"])
def test_other_kinds_of_model_keep_their_weights_meaning(tmp_path, architecture):
    original = tiny_model(architecture, torch.float32)
    source = checkpoints.save(original, tmp_path)
    resident = quantize_model(copy.deepcopy(original).train(), transform="wush")
    assert resident.training
    for model in load_model(source, transform="wush"), resident.eval():
        fitted = [name for name, layer in layers_of(model).items() if layer.transform is not None]
        assert fitted and not any("experts" in name for name in fitted)
        assert kl(model, original) < 2 * kl(load_model(source), original)


def test_a_second_start_reads_the_cache_unless_a_weight_changed(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source")
    first = load_model(source, transform="wush")
    monkeypatch.setattr(fitting, "LayeredModel", None)
    again = load_model(source, transform="wush", ignore=["o_proj"])
    assert torch.equal(again.get_submodule(DOWN).transform, first.get_submodule(DOWN).transform)
    tensors = checkpoints.tensors_of(source)
    tensors[f"{DOWN}.weight"][-1, -1] += 1
    with pytest.raises(TypeError, match="not callable"):
        load_model(rewrite(source, tensors), transform="wush")


def test_a_resumed_conversion_keeps_its_transforms(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "unbroken", transform="wush")

    def interrupt(stage, done, total):
        if stage == "Writing" and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "dest", transform="wush", progress=interrupt)
    monkeypatch.setattr(fitting, "cached_transforms", None)
    convert(source, tmp_path / "dest", transform="wush")
    assert contents(tmp_path / "dest") == contents(tmp_path / "unbroken")


def modes(layers):
    return {("expert" if "experts" in x.name else "dense", x.activations) for x in layers}


@pytest.mark.parametrize(
    ("architecture", "device", "options", "expected", "why"),
    [
        ("llama", "mi355x", {}, "mxfp4", None),
        ("llama", "mi355x", {"transform": "none"}, "mxfp8", None),
        ("llama", "mi355x", {"transform": "hadamard"}, "mxfp8", None),
        ("llama", "mi355x", {"activations": "bf16"}, "bf16", None),
        ("qwen3_moe", "mi355x", {}, "mxfp8", "routed experts"),
        ("llama", "mi300x", {}, "bf16", None),
        ("llama", "h100", {"transform": "wush"}, "bf16", None),
    ],
)
def test_auto_in_a_server(tmp_path, architecture, device, options, expected, why):
    result = check(tiny_checkpoint(tmp_path, architecture), device, **options)
    assert {layer.activations for layer in result.layers} == {expected}
    assert [why in note for note in result.notes] == [True] * bool(why)


def test_a_dense_model_takes_the_asm_for_prefill_and_a_lone_layer_keeps_eight_bits(tmp_path):
    source = tiny_checkpoint(
        tmp_path, hidden_size=1024, intermediate_size=2048, num_hidden_layers=1
    )
    assert {layer.prefill for layer in check(source, "mi355x").layers} == {"aiter_asm"}
    assert plan(2048, 4096, 4096, "mi355x") == plan(2048, 4096, 4096, "mi355x", "mxfp8")
    assert plan(2048, 4096, 4096, "mi355x").path != "aiter_asm"


def test_the_default_fit_gives_way_where_a_shard_would_cut_its_blocks(tmp_path):
    source = tiny_checkpoint(tmp_path, intermediate_size=96)
    result = check(source, "mi355x", 2)
    assert result.ok
    assert {x.name.rpartition(".")[2] for x in result.layers if x.activations == "mxfp8"} == {
        "down_proj"
    }
    assert "cuts its transform" in check(source, "mi355x", 2, transform="wush").problems[0]


def test_auto_follows_an_mxfp4_checkpoint_and_leaves_gpt_oss_weight_only(tmp_path):
    source, _ = checkpoints.gpt_oss_checkpoint(tmp_path)
    assert modes(check(source, "mi355x").layers) == {("dense", "bf16"), ("expert", "bf16")}


@pytest.mark.parametrize(
    ("options", "dense", "expert"),
    [
        ({}, "bf16", "bf16"),
        ({"transform": "hadamard"}, "bf16", "bf16"),
        ({"transform": "wush"}, "mxfp4", "mxfp8"),
        ({"calibration": "text", "windows": 2, "window_size": 64}, "mxfp4", "mxfp4"),
        ({"activations": "mxfp4"}, "mxfp4", "mxfp4"),
    ],
)
def test_auto_in_convert(tmp_path, monkeypatch, options, dense, expert):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "text")
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    for dry_run in True, False:
        report = convert(source, "dest", dry_run=dry_run, **options)
        assert modes(report.layers) == {("dense", dense), ("expert", expert)}
    assert modes(check("dest", "mi355x").layers) == modes(report.layers)


def test_the_summarys_error_includes_the_rounding_of_activations(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    errors = [convert(source, tmp_path / a, activations=a).worst.error for a in ("bf16", "mxfp4")]
    assert errors[1] / errors[0] == pytest.approx(2**0.5, rel=0.1)  # two equal, independent parts


def test_eval_measures_what_an_mi355x_serves(tmp_path):
    source = checkpoints.save(with_outliers(), tmp_path / "source")
    text = write_text(tmp_path / "text")
    default, plain = (evaluate(source, text, windows=2, activations=a) for a in ("auto", "mxfp4"))
    assert default.activations == plain.activations == ["mxfp4"] and default.kl < 0.7 * plain.kl
    assert evaluate(source, text, windows=2, transform="none").activations == ["mxfp8"]


def test_a_model_that_cannot_be_run_falls_back_unless_the_fit_was_asked_for(
    tmp_path, monkeypatch, notices
):
    text = write_text(tiny_checkpoint(tmp_path) / "text")
    monkeypatch.setattr(fitting, "fit_transforms", lambda *_: 1 / 0)
    assert evaluate(tmp_path, text, windows=1).activations == ["mxfp8"]
    assert "no transforms can be fitted: ZeroDivisionError" in notices.text
    with pytest.raises(ZeroDivisionError):
        load_model(tmp_path, transform="wush")


def test_what_cannot_be_fitted_is_refused_by_name(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "packed")
    with pytest.raises(ValueError, match="in MXFP4 already"):
        load_model(tmp_path / "packed", transform="wush")
    with pytest.raises(ValueError, match="does not know the model type"):
        convert(rewrite(source, model_type="novel"), tmp_path / "dest", transform="wush")
    with pytest.raises(ValueError, match="needs a transformers model"):
        quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), transform="wush")
