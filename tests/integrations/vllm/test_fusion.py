"""torch.compile: the fusion pass and the cache."""

import sys
from collections import Counter

import pytest
import torch

from tests.integrations.vllm import twins
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, save_model

COMPILED = {"enforce_eager": False}
OPT = {"family": "OPT", "ffn_dim": 512, "layers": r".*(proj|fc\d)$", "init_std": 0.05}
LLAMA_FUSIONS = {"rms_norm": 1, "add_rms_norm": 3, "silu_mul": 2}


@pytest.fixture
def compiling_host(new_host, tmp_path):
    """Hosts that share one compile cache, empty at first."""

    def make(piecewise=False):
        return new_host(
            VLLM_CACHE_ROOT=str(tmp_path / "cache"),
            MXFP4_CPU_HARNESS_PIECEWISE=str(int(piecewise)),
        )

    return make


def fused_calls(llm):
    """Each op of ours in one forward pass: its producer, and the activations that it rounds to."""
    from vllm import SamplingParams

    calls = Counter()

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_run":
            module, names = frame.f_globals["__name__"], frame.f_locals
            if module == "mxfp4_linear.ops.fused":
                kind = "add_" * (names["residual"] is not None) + names["producer"]
                calls[kind, names["flat_weight"][7]] += 1
            elif module == "mxfp4_linear.ops.linear":
                calls["linear", names["weight"].spec.activations] += 1

    sys.setprofile(record)
    llm.generate({"prompt_token_ids": [3, 4, 5]}, SamplingParams(max_tokens=1), use_tqdm=False)
    sys.setprofile(None)
    return calls


def expected_calls(fusions, activations):
    """On the CPU a fused op runs its producer and then the linear op."""
    return {(kind, activations): count for kind, count in (fusions | {"linear": 8}).items()}


def median_gap(decoded, other):
    """Rounded activations let one flipped code move a token far, so this takes the median."""
    pairs = [zip(a[1], b[1], strict=True) for a, b in zip(decoded, other, strict=True)]
    return torch.tensor([abs(x[1] - y[1]) for pair in pairs for x, y in pair]).median().item()


@pytest.mark.parametrize(
    "model, piecewise, fusions",
    [
        ({"family": "Llama"}, False, LLAMA_FUSIONS),
        pytest.param({"family": "Llama"}, True, LLAMA_FUSIONS, marks=pytest.mark.slow),
        pytest.param({"family": "Qwen3"}, False, LLAMA_FUSIONS, marks=pytest.mark.slow),
        pytest.param(OPT, False, {"add_layer_norm": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_pass_fires_and_keeps_the_result(compiling_host, tmp_path, model, piecewise, fusions):
    twin = save_model(tmp_path, **model)
    options = {"activations": "mxfp4"}
    eager = compiling_host().start(tmp_path, options).run(decode)
    host = compiling_host(piecewise).start(tmp_path, options, **COMPILED)
    assert host.run(fused_calls) == expected_calls(fusions, "mxfp4")
    assert median_gap(host.run(decode), eager) < MATCH
    assert gap(eager, twin) > MISMATCH  # the activations are rounded


def test_converting_again_in_place_misses_the_warm_cache(compiling_host, tmp_path):
    def convert(activation_bits):
        config = twins.ct_config(twins.ct_group(activation_bits=activation_bits))
        return save_model(tmp_path / "model", store=twins.packed, quantization_config=config)

    def start():
        return compiling_host(piecewise=True).start(tmp_path / "model", **COMPILED)

    convert(4)
    cold, warm = start(), start()
    assert "fused into" in cold.log and "fused into" not in warm.log
    assert "Directly load" in warm.log
    assert warm.run(fused_calls) == expected_calls(LLAMA_FUSIONS, "mxfp4")
    assert warm.run(decode) == cold.run(decode)
    twin = convert(None)
    assert gap(start().run(decode), twin) < MATCH < MISMATCH < gap(warm.run(decode), twin)
