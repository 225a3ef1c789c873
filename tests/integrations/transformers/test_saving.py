import pytest
import torch

from mxfp4_linear import load_model, quantize_model
from mxfp4_linear.integrations.transformers import save_model
from tests.checkpoints import config_of, convert, distance, save, tensors_of, tiny_model
from weight_tools.convert import Recipe


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt2", "mixtral", "gpt_oss", "llava"])
def test_saving_gives_the_converters_tensors(tmp_path, architecture):
    model = tiny_model(architecture)
    convert(save(model, tmp_path / "source"), tmp_path / "converted")
    quantize_model(model, activations="mxfp8").save_pretrained(tmp_path / "saved")
    saved, converted = tensors_of(tmp_path / "saved"), tensors_of(tmp_path / "converted")
    assert saved.keys() == converted.keys()
    assert all(torch.equal(saved[name], converted[name]) for name in saved)
    assert distance(load_model(tmp_path / "saved"), model) == 0


@pytest.mark.parametrize(
    ("transform", "format"),
    [("hadamard", "mxfp4-pack-quantized"), (torch.eye(16) + 0.2, "mxfp4-per-block-transform-v1")],
)
def test_transforms_and_odd_widths_survive(tmp_path, transform, format):
    model = tiny_model(
        dtype=torch.float32, intermediate_size=128 if transform == "hadamard" else 48
    )
    save_model(quantize_model(model, transform=transform), tmp_path)
    assert config_of(tmp_path)["quantization_config"]["format"] == format
    assert distance(load_model(tmp_path), model) < 1e-4


def test_a_checkpoint_is_never_overwritten(tmp_path):
    model = quantize_model(tiny_model())
    save_model(model, tmp_path, format="quark")
    with pytest.raises(ValueError, match="already holds a checkpoint"):
        save_model(model, tmp_path)
    assert distance(load_model(tmp_path), model) == 0


def test_gpt_oss_is_not_written_in_a_format_that_stock_vllm_would_misread(tmp_path):
    source = save(model := tiny_model("gpt_oss"), tmp_path / "source")
    with pytest.raises(ValueError, match="would skip gpt-oss's experts"):
        convert(source, tmp_path / "dest", Recipe(format="quark"))
    with pytest.raises(ValueError, match="would skip gpt-oss's experts"):
        save_model(quantize_model(model), tmp_path / "dest", "quark")
    assert not (tmp_path / "dest").exists()
