import re

import pytest
import torch
from transformers import AutoTokenizer

from mxfp4_linear.integrations.transformers import sampling
from tests.checkpoints import save, tiny_model
from weight_tools.progress import silent

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"


@pytest.fixture(autouse=True)
def as_written(monkeypatch):
    monkeypatch.setattr(sampling, "_AS_WRITTEN", 1)


def written(folder, model, template=None, windows=7, length=120):
    tokenizer = AutoTokenizer.from_pretrained(save(model, folder))
    tokenizer.chat_template = template
    source = sampling.SelfWritten(lambda: model, tokenizer, windows, length, print, silent)
    tokens = source.read(folder).tokens
    return tokens, tokenizer.batch_decode(tokens)


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
@torch.no_grad()
def test_tokens_follow_the_models_distribution_whatever_its_settings(tmp_path, architecture):
    model = tiny_model(architecture, torch.float32, initializer_range=0.2)
    model.generation_config.update(do_sample=True, top_k=1, suppress_tokens=list(range(128)))
    tokens, _ = written(tmp_path, model)
    assert tokens.shape == (8, 120)
    predicted = model(tokens).logits[:, :-1].log_softmax(-1)
    surprise = -predicted.gather(2, tokens[:, 1:, None]).mean().item()
    assert surprise == pytest.approx(-(predicted.exp() * predicted).sum(-1).mean().item(), abs=0.2)


def test_most_passages_are_read_from_their_middle(tmp_path, monkeypatch):
    model = tiny_model(dtype=torch.float32)
    before, _ = written(tmp_path, model, TEMPLATE)
    monkeypatch.setattr(sampling, "_AS_WRITTEN", 4)
    after, _ = written(tmp_path, model, TEMPLATE)
    assert (before == after).all(1).sum() == 2
    assert torch.equal(before.sort().values, after.sort().values)


def test_half_are_chats_whose_turns_alternate(tmp_path):
    _, texts = written(tmp_path, tiny_model(dtype=torch.float32), TEMPLATE)
    chats = [re.findall("<(user|assistant)>", text) for text in texts if text.startswith("<user>")]
    assert len(chats) == 4 and len(set(texts)) == 8
    assert all(len(r) > 1 and r == (["user", "assistant"] * 9)[: len(r)] for r in chats)


def test_a_model_that_loops_is_kept_from_it(tmp_path):
    model = tiny_model(dtype=torch.float32)
    model.lm_head.weight.data *= 1000  # always the likeliest token, which follows from the last
    for name, weight in model.named_parameters():
        if name.endswith("o_proj.weight"):
            weight.data.zero_()
    tokenizer = AutoTokenizer.from_pretrained(save(model, tmp_path))
    tokens = sampling._write(model, tokenizer, [0, 1], 120, lambda step: None)
    assert all(len(runs.unique(dim=0)) == len(runs) for runs in tokens.unfold(1, 8, 1))


def test_the_text_depends_on_neither_the_batch_nor_torchs_seed(tmp_path, monkeypatch):
    model = tiny_model(dtype=torch.float64)
    monkeypatch.setattr(sampling, "_PASSAGE", 20)
    first, _ = written(tmp_path / "a", model, length=35)
    monkeypatch.setattr(sampling, "_BATCH", 5)
    torch.manual_seed(5)
    assert torch.equal(written(tmp_path / "b", model, length=35)[0], first)
