"""Transforms that are fitted as vLLM loads."""

from functools import partial

import torch

from mxfp4_linear import load_model
from tests.integrations.vllm.test_method import reload
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, save_model

FITTED = {"activations": "mxfp4", "transform": "wush"}


def outputs(inputs, model):
    """Of each layer in `inputs`, for this rank's share of its input."""
    results = {}
    for name, x in inputs.items():
        layer = model.get_submodule(name)
        own = x.chunk(x.shape[1] // layer.input_size_per_partition, 1)
        results[name] = layer.quant_method.apply(layer, own[layer.tp_rank % len(own)].contiguous())
    return results


def test_two_ranks_layers_match_load_models(new_host, tmp_path):
    save_model(tmp_path, "Llama")
    host = new_host(XDG_CACHE_HOME=str(tmp_path / "servers-cache"))
    host.start(tmp_path, FITTED, tensor_parallel_size=2)
    assert host.log.count("transforms: per_block of 32 x 8") == 2
    block = "model.layers.1"
    widths = {"self_attn.qkv_proj": 256, "self_attn.o_proj": 256, "mlp.down_proj": 512}
    inputs = {f"{block}.{name}": torch.randn(9, width) for name, width in widths.items()}
    ranks = host.on_model(partial(outputs, inputs))

    def largest_gap(model):
        gaps = []
        for name, x in inputs.items():
            if name.endswith("qkv_proj"):
                parts = [model.get_submodule(name.replace("qkv", p))(x).chunk(2, 1) for p in "qkv"]
                gaps += [ranks[r][name] - torch.cat([p[r] for p in parts], 1) for r in range(2)]
            else:
                gaps.append(ranks[0][name] + ranks[1][name] - model.get_submodule(name)(x))
        return max(each.abs().max().item() for each in gaps)

    # With a cache of its own, so that it fits again.
    assert largest_gap(load_model(tmp_path, **FITTED)) < MATCH
    assert largest_gap(load_model(tmp_path, activations="mxfp4")) > MISMATCH


def test_a_reload_transforms_the_new_weights_with_the_same_matrices(host, tmp_path):
    save_model(tmp_path / "first", "Llama")
    new = save_model(tmp_path / "second", "Llama", layers="none", seed=1)
    host.start(tmp_path / "first", {"transform": "wush"})
    fitted = load_model(tmp_path / "first", transform="wush")
    assert gap(host.run(decode), fitted) < MATCH
    for name, layer in fitted.named_modules():
        if hasattr(layer, "transform"):
            again = type(layer).from_linear(new.get_submodule(name), transform=layer.transform)
            new.set_submodule(name, again)
    host.run(reload, tmp_path / "second")
    decoded = host.run(decode)
    assert gap(decoded, new) < MATCH < MISMATCH < gap(decoded, fitted)
