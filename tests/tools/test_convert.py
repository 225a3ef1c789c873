"""Calibrated conversions, judged through the real layer on text that they did not see."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model
from mxfp4_linear.integrations.transformers import sampling
from mxfp4_linear.tools.convert import convert
from mxfp4_linear.tools.eval import evaluate
from tests.checkpoints import (
    DOWN,
    contents,
    rewrite,
    rounded,
    stored_weight,
    tensors_of,
    tiny_checkpoint,
    write_text,
)
from weight_tools.calibration import choice, experts
from weight_tools.calibration.regression import Regression
from weight_tools.transforms import transform_weight


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "calibration.txt")


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source")


def kl(model, source, **options):
    held_out = write_text(source.parent / "test.txt", seed=1)
    return evaluate(model, held_out, reference=source, windows=4, device="cpu", **options).kl


@pytest.mark.parametrize(
    ("architecture", "transform", "activations", "most"),
    [
        ("qwen2", "none", "bf16", 0.5),
        ("qwen2", "hadamard", "mxfp8", 0.5),
        ("qwen2", "wush", "mxfp4", 0.7),
        ("gpt2", "wush", "bf16", 0.5),
        ("gemma2", "hadamard", "bf16", 0.5),
        ("llava", "hadamard", "bf16", 0.5),
        ("deepseek_v3", "wush", "bf16", 0.7),
    ],
)
def test_calibration_beats_rounding(
    tmp_path, text, device, architecture, transform, activations, most
):
    source, dest = tiny_checkpoint(tmp_path / "source", architecture), tmp_path / "dest"
    options = {"transform": transform, "activations": activations, "device": device}
    report = convert(source, dest, calibration=text, windows=16, **options)
    assert kl(dest, source) < most * kl(source, source, activations=activations)
    assert not any("rounded to nearest" in note for note in report.notes)


@pytest.mark.parametrize(
    ("architecture", "transform", "activations"),
    [
        ("granitemoe", "wush", "mxfp4"),
        ("qwen3_moe", "hadamard", "bf16"),
        ("gpt_oss", "none", "bf16"),
        ("llama4_text", "wush", "bf16"),
    ],
)
def test_calibration_covers_experts(tmp_path, text, device, architecture, transform, activations):
    source, dest = tiny_checkpoint(tmp_path / "source", architecture), tmp_path / "dest"
    options = {"activations": activations, "ignore": ["self_attn", "shared_expert"]}
    convert(source, tmp_path / "plain", **options)
    report = convert(
        source, dest, calibration=text, windows=32, transform=transform, device=device, **options
    )
    assert {x.transform for x in report.layers} == {"hadamard" if transform == "wush" else None}
    assert kl(dest, source) < 0.7 * kl(tmp_path / "plain", source)


def test_an_expert_that_no_token_reaches_is_rounded(tmp_path, text, notices):
    source = tiny_checkpoint(tmp_path / "source", "gpt_oss")
    tensors = tensors_of(source)
    tensors["model.layers.0.mlp.router.bias"][3] = -1e4
    report = convert(rewrite(source, tensors), tmp_path / "dest", calibration=text, windows=16)
    name = "model.layers.0.mlp.experts.3.down_proj"
    weight = tensors["model.layers.0.mlp.experts.down_proj"][3].T
    assert torch.equal(stored_weight(tensors_of(tmp_path / "dest"), name), rounded(weight))
    assert next(x.error for x in report.layers if x.name == name) == pytest.approx(0.11, abs=0.02)
    assert "layers.0.mlp.experts: 2 of 8 projections are left uncalibrated" in notices.text


def test_an_experts_prior_leaves_no_direction_unseen(tmp_path, text, monkeypatch):
    priors, assume = [], Regression.assume
    monkeypatch.setattr(Regression, "assume", lambda *call: (priors.append(call[1]), assume(*call)))
    source = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    convert(source, tmp_path / "dest", calibration=text, windows=16)
    assert priors and all(torch.linalg.matrix_rank(prior) == len(prior) for prior in priors)


def test_calibrated_experts_resume_to_the_same_bytes(tmp_path, text, monkeypatch):
    def stop(stage, done, total):
        if (stage, done) == ("Calibrating", 1):
            raise KeyboardInterrupt

    source, fits = tiny_checkpoint(tmp_path / "source", "qwen3_moe"), []
    options = {"calibration": text, "windows": 8, "transform": "wush"}
    convert(source, tmp_path / "unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "dest", progress=stop, **options)
    monkeypatch.setattr(experts, "choose", lambda *a: fits.append(1) or choice.choose(*a))
    convert(source, tmp_path / "dest", **options)
    assert len(fits) == 8 and contents(tmp_path / "dest") == contents(tmp_path / "unbroken")


def test_per_block_transforms_are_shared_and_stock_transformers_refuses_them(
    source, text, tmp_path
):
    convert(source, tmp_path / "dest", calibration=text, windows=4, transform="wush")
    attention = load_model(tmp_path / "dest").model.layers[0].self_attn
    assert attention.q_proj.transform is attention.v_proj.transform
    assert attention.q_proj.transform.shape == (2, 32, 32)
    assert not torch.equal(attention.q_proj.transform, attention.o_proj.transform)
    with pytest.raises(ValueError, match="mxfp4-per-block-transform-v1"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "dest")


def test_mixed_precision_keeps_its_budget_and_finds_the_sensitive_layer(source, text, tmp_path):
    tensors = tensors_of(source)
    for name in tensors:  # every other layer now adds next to nothing to the residual stream
        if name.endswith(("o_proj.weight", "0.mlp.down_proj.weight")):
            tensors[name] *= 0.001
    rewrite(source, tensors)
    options = {"calibration": text, "windows": 8, "transform": "hadamard"}
    plain = convert(source, tmp_path / "plain", **options)
    report = convert(source, tmp_path / "mixed", mxfp8_share=0.4, unquantized_share=0.12, **options)
    total = sum(layer.n * layer.k for layer in plain.layers)
    finer = sum(layer.n * layer.k for layer in report.layers if layer.activations == "mxfp8")
    assert 0.3 * total < finer <= 0.4 * total
    assert [kept.name for kept in report.unquantized if "sensitive" in kept.reason] == [DOWN]
    model = load_model(tmp_path / "mixed")
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert all(model.get_submodule(x.name).activations == x.activations for x in report.layers)
    for layer in model.model.layers:
        attention = layer.self_attn
        assert (
            attention.q_proj.activations
            == attention.k_proj.activations
            == attention.v_proj.activations
        )
        assert layer.mlp.gate_proj.activations == layer.mlp.up_proj.activations
    assert kl(tmp_path / "mixed", source) < 0.7 * kl(tmp_path / "plain", source)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_unquantized_layers_make_up_for_earlier_error(tmp_path, text, architecture):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    options = {"calibration": text, "windows": 24, "transform": "hadamard"}
    convert(source, tmp_path / "plain", **options)
    report = convert(source, tmp_path / "mixed", unquantized_share=0.5, **options)
    names = [f"{kept.name}.weight" for kept in report.unquantized if "sensitive" in kept.reason]
    before, after = tensors_of(source), tensors_of(tmp_path / "mixed")
    assert names
    assert all((after[n].shape, after[n].dtype) == (before[n].shape, torch.bfloat16) for n in names)
    compensated = kl(tmp_path / "mixed", source)
    assert compensated < kl(tmp_path / "plain", source)
    rewrite(tmp_path / "mixed", after | {name: before[name] for name in names})
    assert compensated < kl(tmp_path / "mixed", source)


@pytest.mark.parametrize(("transform", "share"), [("hadamard", 0), ("wush", 0), ("wush", 0.6)])
def test_an_interrupted_calibration_resumes_to_the_same_bytes(
    source, text, tmp_path, monkeypatch, notices, transform, share
):
    def stop(stage, done, total):
        if (stage, done) == ("Calibrating", 1):
            raise KeyboardInterrupt

    options = {"calibration": text, "windows": 4, "transform": transform}
    options["unquantized_share"] = share
    convert(source, tmp_path / "unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "dest", progress=stop, **options)
    with pytest.raises(ValueError, match="a different calibration"):
        convert(source, tmp_path / "dest", **options | {"windows": 5})
    fits, regression = [], choice.Regression
    monkeypatch.setattr(choice, "Regression", lambda *a: fits.append(1) or regression(*a))
    convert(source, tmp_path / "dest", **options)
    assert len(fits) == 4
    assert notices.text.count("resuming") == notices.text.count("1 of 2 decoder layers") == 1
    assert contents(tmp_path / "dest") == contents(tmp_path / "unbroken")


def test_a_non_finite_weight_is_named(source, text, tmp_path):
    tensors = tensors_of(source)
    tensors[f"{DOWN}.weight"][0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{DOWN} holds non-finite"):
        convert(
            rewrite(source, tensors),
            tmp_path / "dest",
            calibration=text,
            transform="wush",
            mxfp8_share=0.5,
        )
    assert not (tmp_path / "dest").exists()


def test_a_dry_run_counts_the_transforms(source, text, tmp_path):
    options = {"calibration": text, "windows": 2, "transform": "wush"}
    predicted = convert(source, tmp_path / "dest", dry_run=True, **options)
    report = convert(source, tmp_path / "dest", **options)
    # No dry run can know where held-out text will speak against a transform.
    given_up = [layer.k * 32 * 2 for layer in report.layers if layer.transform is None]
    assert len(given_up) < len(report.layers) / 2
    assert predicted.bytes_after == report.bytes_after + sum(given_up)


@pytest.mark.parametrize("transform", ["none", "wush"])
@pytest.mark.parametrize("factor", [3e3, 1e8])
def test_a_huge_channel_overflows_nothing(source, text, tmp_path, transform, factor):
    tensors = tensors_of(source)
    for part in "gate", "up":
        tensors[f"model.layers.0.mlp.{part}_proj.weight"][3] *= factor
    options = {"calibration": text, "windows": 8, "transform": transform}
    convert(rewrite(source, tensors), tmp_path / "dest", **options)
    assert kl(tmp_path / "dest", source) < kl(source, source, activations="mxfp4")


@pytest.mark.parametrize("transform", ["none", "hadamard", "wush"])
def test_a_fit_that_is_worse_than_rounding_is_not_kept(
    source, text, tmp_path, monkeypatch, notices, transform
):
    gptq = choice.gptq
    monkeypatch.setattr(choice, "gptq", lambda w, m: gptq(-w if w.shape[1] == 128 else w, m))
    report = convert(source, tmp_path / "dest", calibration=text, windows=8, transform=transform)
    down = load_model(tmp_path / "dest").get_submodule(DOWN)
    weight = tensors_of(source)[f"{DOWN}.weight"].float()
    if down.transform is not None:
        weight = transform_weight(weight, down.transform)
    assert (down.dequantize() == rounded(weight)).float().mean() > 0.98  # a GPU's fit is in bf16
    assert notices.text.count("down_proj: left uncalibrated") == 2
    assert report.worst.error < 1


def test_repeated_text_is_refused_before_anything_is_written(source, text, tmp_path):
    text.write_text("The quick brown fox jumps over the lazy dog. " * 200)
    with pytest.raises(ValueError, match=r"calibration\.txt repeats itself"):
        convert(source, tmp_path / "dest", calibration=text)
    assert not (tmp_path / "dest").exists()


def test_the_error_includes_the_rounding_of_activations(source, text, tmp_path):
    tensors, errors = tensors_of(source), {}
    rewrite(source, {n: rounded(t).bfloat16() if "proj" in n else t for n, t in tensors.items()})
    for mode in "bf16", "mxfp4":
        report = convert(source, tmp_path / mode, calibration=text, windows=8, activations=mode)
        errors[mode] = next(x.error for x in report.layers if x.name == DOWN)
    assert errors["mxfp4"] > 0.1 and errors["bf16"] < 0.01


def test_text_that_the_model_writes_beats_rounding(source, tmp_path, device):
    # Its own text shows a random model nothing to fit to. A trained one has outlying channels.
    tensors = tensors_of(source)
    for name in tensors:
        if name.endswith("layernorm.weight"):
            tensors[name][::32] *= 8
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "up_proj.weight")):
            tensors[name][:, ::32] /= 8
    rewrite(source, tensors)
    options = {"transform": "wush", "activations": "mxfp4", "device": device}
    convert(source, tmp_path / "dest", calibration="auto", windows=16, **options)
    assert kl(tmp_path / "dest", source) < 0.8 * kl(source, source, activations="mxfp4")


@pytest.mark.parametrize(
    ("where", "batches"), [(("Sampling text", 70), 1), (("Calibrating", 1), 0)]
)
def test_interrupted_sampling_resumes_to_the_same_bytes(
    source, tmp_path, monkeypatch, notices, where, batches
):
    def stop(stage, done, total):
        if (stage, done) == where:
            raise KeyboardInterrupt

    monkeypatch.setattr(sampling, "_BATCH", 2)
    options, steps = {"calibration": "auto", "windows": 3, "window_size": 64}, []
    convert(source, tmp_path / "unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "dest", progress=stop, **options)
    convert(source, tmp_path / "dest", progress=lambda *at: steps.append(at[0]), **options)
    assert steps.count("Sampling text") == 63 * batches
    assert f"resuming: {2 - batches} of 2 batches" in notices.text
    assert contents(tmp_path / "dest") == contents(tmp_path / "unbroken")


def test_chats_calibrate_as_their_rendered_text_does(source, text, tmp_path):
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    text.write_text("Q: " + (question := text.read_text()))
    chats = [[{"role": "user", "content": question}]]
    for name, calibration in ("chats", chats), ("text", text):
        convert(source, tmp_path / name, calibration=calibration, windows=1)
    assert contents(tmp_path / "chats") == contents(tmp_path / "text")
