from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from mxfp4_linear.integrations.transformers.tokenizer import load_tokenizer
from mxfp4_linear.tools import convert as tool
from mxfp4_linear.tools.eval import evaluate
from tests import checkpoints
from tests.checkpoints import tiny_checkpoint, write_text
from weight_tools.checkpoint.reader import Checkpoint


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt", words=200)


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source")


def test_the_figures_are_those_of_the_twin(source, text):
    result = evaluate(source, text, activations="bf16", windows=3, window_size=50, device="cpu")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(source)(text.read_text()).input_ids[:150]
    ).view(3, 50)
    exact = checkpoints.tiny_model().float()
    twin = checkpoints.twin(exact)
    want, got = (checkpoints.log_probabilities(m, tokens)[:, :-1] for m in (exact, twin))
    kl = torch.nn.functional.kl_div(got, want, log_target=True, reduction="none").sum(-1).mean(1)
    assert (result.kl, result.kl_se) == pytest.approx(
        (kl.mean().item(), kl.std().item() / 3**0.5), rel=1e-3
    )
    for figure, model in (result.perplexity, twin), (result.reference_perplexity, exact):
        assert figure == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-4)
    assert result.top1_agreement == pytest.approx(
        (got.argmax(-1) == want.argmax(-1)).float().mean().item()
    )
    assert len(result.error_by_layer) == 2 and min(result.error_by_layer) > 0.01


def test_auto_is_fitted_mxfp4_and_a_converted_model_scores_the_same(source, text, tmp_path, device):
    tool.convert(source, tmp_path / "dest", transform="wush", device=device)
    at_load = evaluate(source, text, windows=1, device=device)
    assert (at_load.activations, at_load.window_size, at_load.kl_se) == (["mxfp4"], 128, None)
    converted = evaluate(tmp_path / "dest", text, reference=source, windows=1, device=device)
    assert converted == replace(at_load, model=str(tmp_path / "dest"))
    alone = evaluate(tmp_path / "dest", text, windows=1, device=device)
    assert (alone.perplexity, alone.kl) == (at_load.perplexity, None)


def test_text_as_windows_saves_it_scores_the_same(source, text):
    clean = evaluate(source, text, windows=2)
    text.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert evaluate(source, text, windows=2) == clean


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"short", {}, "5 tokens, which is shorter than one window of 128"),
        (b"", {}, "nothing to score"),
        ("café ".encode("cp1252") * 99, {}, "save it as UTF-8"),
        ("text ".encode("utf-16") * 99, {}, "save it as UTF-8"),
        ("text ".encode("utf-16-le") * 99, {}, "save it as UTF-8"),
        (b"text " * 99, {"window_size": 129}, "context of 128"),
    ],
)
def test_unusable_text(source, text, content, options, message):
    text.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        evaluate(source, text, **options)


def test_a_reference_with_another_vocabulary(source, text, tmp_path):
    with pytest.raises(ValueError, match="different vocabularies"):
        evaluate(source, text, reference=tiny_checkpoint(tmp_path / "other", vocab_size=300))


def test_chats_are_scored_on_the_assistants_tokens(source):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    pairs = [("Who?", "Me"), ("And why is that?", "For a much longer reason")]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    result = evaluate(source, chats, activations="bf16", device="cpu")
    tokenizer, exact, losses = AutoTokenizer.from_pretrained(source), checkpoints.tiny_model(), []
    for question, answer in pairs:
        tokens = torch.tensor([tokenizer(question + answer).input_ids])
        labels = tokens.clone().index_fill(1, torch.arange(len(question)), -100)
        losses += [exact.float()(tokens, labels=labels).loss.item()] * len(answer)
    assert (result.windows, result.scored_tokens) == (2, len(losses))
    want = torch.tensor(losses).mean().exp().item()
    assert result.reference_perplexity == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("architecture", sorted(checkpoints.ARCHITECTURES))
def test_a_block_at_a_time_gives_the_whole_models_figures(
    tmp_path, text, monkeypatch, architecture
):
    monkeypatch.setattr("mxfp4_linear.tools.eval._BATCH_TOKENS", 64)
    # Some models scale or cap their logits after the head.
    settings = {"logits_scaling": 3.0} if architecture == "granitemoe" else {}
    exact = checkpoints.tiny_model(architecture, torch.float32, **settings)
    source = checkpoints.save(exact, tmp_path / "source")
    result = evaluate(source, text, activations="bf16", windows=3, window_size=32, device="cpu")
    tokens = torch.tensor(load_tokenizer(Checkpoint.open(source))(text.read_text()).input_ids[:96])
    tokens = tokens.view(3, 32)
    want, got = (
        -checkpoints.log_probabilities(m, tokens)[:, :-1]
        .gather(2, tokens[:, 1:, None])
        .mean((1, 2))
        for m in (exact, checkpoints.twin(exact))
    )
    ratio = (got - want).mean().exp().item()
    assert result.reference_perplexity == pytest.approx(want.mean().exp().item(), rel=1e-4)
    assert result.perplexity_ratio == pytest.approx(ratio, rel=1e-4) != 1
    paired = ratio * (got - want).std().item() / 3**0.5
    assert result.perplexity_ratio_se == pytest.approx(paired, rel=1e-2)


def test_a_model_that_is_held_whole_is_compared_with_its_source(source, text, monkeypatch, notices):
    options = {"activations": "bf16", "windows": 2, "window_size": 32, "device": "cpu"}
    streamed = evaluate(source, text, **options)
    monkeypatch.setattr("mxfp4_linear.integrations.transformers.layered.obstacle", lambda _: "so")
    assert evaluate(source, text, **options).kl == pytest.approx(streamed.kl, rel=1e-4) != 0
    assert "the whole model is held in memory: so" in notices.text
