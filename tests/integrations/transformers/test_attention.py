from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from mxfp4_linear.integrations.transformers.attention import window_by_window
from tests.checkpoints import tiny_model

WINDOWS, LENGTH, HEADS = 4, 50, 4
SMALL = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": HEADS}
LEGACY = {"bloom": {}, "mpt": {}, "gptj": {"rotary_dim": 8}}


class LargestScores(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-2:] == (LENGTH, LENGTH):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3", *LEGACY])
@torch.no_grad()
def test_one_windows_scores_are_held_and_linears_see_all_windows(architecture):
    if architecture in LEGACY:
        config = transformers.AutoConfig.for_model(architecture, **SMALL, **LEGACY[architecture])
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        ).eval()
    else:
        model = tiny_model(architecture, torch.float32, num_hidden_layers=1)
    layer = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[0]
    tokens, calls = torch.randint(3, 256, (WINDOWS, LENGTH)), []

    def halved(linear, x):
        calls.append((linear, x.shape))
        return torch.nn.functional.linear(x, linear.weight / 2, linear.bias)

    def run():
        calls.clear()
        with LargestScores() as scores:
            return model(tokens, use_cache=False).logits, list(calls), scores.elements

    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = partial(halved, module)
    want, wanted_calls, all_scores = run()
    with window_by_window(layer, WINDOWS, model.config._attn_implementation == "eager"):
        got, got_calls, held = run()
    torch.testing.assert_close(got, want)
    assert got_calls == wanted_calls
    assert (all_scores, held) == (WINDOWS * HEADS * LENGTH**2, HEADS * LENGTH**2)
