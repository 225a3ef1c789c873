"""A GPU against the CPU on a real model. MXFP4_TEST_MODEL can name a folder to use instead."""

import os

import pytest
import torch

from mxfp4_linear import MXFP4Linear, load_model
from tests import oracle

pytestmark = pytest.mark.gpu
MODEL = os.environ.get("MXFP4_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = torch.arange(100, 1000, 20)[None]


@torch.inference_mode()
def test_weight_only_log_probabilities_are_the_cpus():
    def log_probabilities(device, activations):
        model = load_model(MODEL, device, activations, dtype=torch.float32)
        return model(TOKENS.to(device)).logits.log_softmax(-1).cpu()

    expected = log_probabilities("cpu", "bf16")
    assert (log_probabilities("cuda", "bf16") - expected).abs().max() < 1e-3
    assert (log_probabilities("cuda", "mxfp8") - expected).abs().max() > 0.05


@pytest.mark.parametrize("activations", ["bf16", "mxfp8", "mxfp4"])
@torch.inference_mode()
def test_every_layer_gives_the_cpus_result_on_its_real_input(activations):
    on_cpu, on_gpu = (load_model(MODEL, device, activations) for device in ("cpu", "cuda"))
    seen = {}
    for name, layer in on_cpu.named_modules():
        if isinstance(layer, MXFP4Linear):
            layer.register_forward_hook(lambda *call, name=name: seen.update({name: call}))
    on_cpu(TOKENS)
    assert len(seen) == 7 * on_cpu.config.num_hidden_layers
    for name, (layer, (x,), y) in seen.items():
        weight, twin = oracle.numbers(layer.dequantize()), on_gpu.get_submodule(name)
        oracle.assert_linear(y, x, weight, None, activations)
        for rows in x, x[:, :1]:
            oracle.assert_linear(twin(rows.cuda()), rows, weight, None, activations)
