"""Architectures that transformers lacks, whose layers are told by their names."""

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.tools.check import check
from tests.checkpoints import ARCHITECTURES, convert, rewrite, tensors_of, tiny_checkpoint
from weight_tools.convert import Recipe


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"granitemoe", "gpt_oss"}))
def test_the_guess_writes_what_the_model_would_have_and_says_that_it_guessed(
    tmp_path, architecture
):
    source = tiny_checkpoint(tmp_path / "source", architecture)
    assert not any("names alone" in note for note in convert(source, tmp_path / "known").notes)
    assert (
        "names alone" in convert(rewrite(source, model_type="novel"), tmp_path / "guessed").notes[0]
    )
    known, guessed = tensors_of(tmp_path / "known"), tensors_of(tmp_path / "guessed")
    assert known.keys() == guessed.keys()
    assert all(torch.equal(known[key], guessed[key]) for key in known)


def test_own_code_that_names_its_tensors_otherwise_is_no_false_alarm(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    renamed = {key.replace("self_attn", "mixer"): t for key, t in tensors_of(source).items()}
    rewrite(source, renamed, auto_map={"AutoModel": "code.Novel"})
    assert len(convert(source, tmp_path / "dest").layers) == 14 and check(source, "cpu").ok
    with pytest.raises(ValueError, match="made for other code"):
        load_model(source)


def test_much_that_is_of_no_known_kind_is_refused_unless_it_is_ignored(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    odd = {"model.layers.0.moe.table": torch.ones(8, 64, 64)}
    rewrite(source, tensors_of(source) | odd, model_type="novel")
    with pytest.raises(ValueError, match=r"31% of .* such as model\.layers\.0\.moe\.table"):
        convert(source, tmp_path / "dest")
    assert len(convert(source, tmp_path / "dest", Recipe(ignore=["table"])).layers) == 14
