"""Unquantized checkpoints, quantized as they load."""

import os
import signal
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.integrations.vllm import twins
from tests.integrations.vllm.host import Host
from tests.integrations.vllm.twins import MATCH, MISMATCH, decode, gap, our_layers, save_model

LLAMA = {"family": "Llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
_most_unquantized = 0  # in vLLM's process


def watch_unquantized_weights():
    """Count the unquantized weights that are alive, each time that a layer is quantized."""
    from mxfp4_linear.integrations.serving import shards

    seen, quantize = [], shards.quantize

    def counting(weight, rule):
        global _most_unquantized
        seen.append(StorageWeakRef(weight.untyped_storage()))
        alive = sum(not storage.expired() for storage in seen)
        _most_unquantized = max(_most_unquantized, alive)
        return quantize(weight, rule)

    shards.quantize = counting


def most_unquantized():
    return _most_unquantized


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_parameters()}


def is_tied(model):
    embeddings = [
        m for m in model.modules() if hasattr(m, "org_vocab_size") and hasattr(m, "weight")
    ]
    return len({module.weight.data_ptr() for module in embeddings}) == 1


def linear_bytes(model):
    layers = [model.get_submodule(f"model.layers.{name}") for name in our_layers(model)]
    held = [t for layer in layers for name, t in layer.named_parameters() if name != "bias"]
    return sum(tensor.untyped_storage().nbytes() for tensor in held)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    twin = save_model(folder, **LLAMA)
    with Host(folder / "vllm.log") as host:
        host.call(watch_unquantized_weights)
        yield host.start(folder), folder, twin


def test_matches_its_twin_with_biases_and_tied_embeddings(llama):
    host, _, twin = llama
    assert gap(host.run(decode), twin) < MATCH
    assert host.on_model(is_tied) == [True]


def test_without_the_flag_nothing_changes(llama, host, tmp_path):
    _, folder, twin = llama
    decoded = host.start(folder, quantization=None).run(decode)
    assert gap(decoded, twin) > MISMATCH
    assert gap(decoded, save_model(tmp_path, layers="none", **LLAMA)) < MATCH
    assert "mxfp4_linear" not in host.log.replace(str(folder), "")


def test_one_layer_at_a_time_is_unquantized_and_only_packed_weights_stay(llama):
    host, _, twin = llama
    weights = sum(p.numel() for name, p in twin.named_parameters() if name.endswith("proj.weight"))
    assert host.call(most_unquantized) == 1
    assert host.on_model(linear_bytes) == [weights * 17 // 32]


def test_one_summary_says_what_runs_how(llama):
    log = llama[0].log
    assert log.count("runs 8 linear layers") == 1
    for line in "quantized at load x 8", "1.7 saved", "activations: bf16 x 8", "path: native x 8":
        assert line in log


def test_reload(llama, tmp_path):
    host, folder, twin = llama
    before, places = host.run(decode), host.on_model(addresses)
    other_twin = save_model(tmp_path, seed=1, **LLAMA)
    host.run(reload, tmp_path)
    decoded = host.run(decode)
    assert gap(decoded, other_twin) < MATCH < MISMATCH < gap(decoded, twin)
    host.run(reload, folder)
    assert host.run(decode) == before
    assert host.on_model(addresses) == places


def test_options(host, tmp_path):
    mixing = twins.block_diagonal(twins.sylvester() / 32**0.5, 256)

    def store(name, weight):
        # In fp64, and on weights of 8 bits, no code hangs on the order of the sums.
        return {"weight": weight}, twins.encode(weight @ mixing, top=8)[2] @ mixing

    twin = save_model(
        tmp_path,
        store=store,
        layers=r".*(o|gate|up|down)_proj$",
        head_dim=64,
        intermediate_size=256,
    )
    ignore = ["*.k_proj", "no_such_proj"]
    host.start(tmp_path, {"rule": "floor", "transform": "hadamard", "ignore": ignore})
    assert gap(host.run(decode), twin) < MATCH
    (layers,) = host.on_model(our_layers)
    assert len(layers) == 6 and not any("qkv" in name for name in layers)
    assert host.log.count("matches no layer") == 1 and "'no_such_proj' matches no" in host.log


def test_lora_on_a_quantized_base(host, tmp_path):
    peft = pytest.importorskip("peft")
    twin = save_model(tmp_path)
    host.start(tmp_path, enable_lora=True, max_lora_rank=8, lora_dtype="float16")
    assert gap(host.run(decode), twin) < MATCH
    decoded = host.run(decode)
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(twin, settings).requires_grad_(False)
    for parameter in adapted.parameters():
        parameter.copy_(parameter.bfloat16())
    adapted.save_pretrained(tmp_path / "adapter")
    assert gap(host.run(decode, tmp_path / "adapter"), adapted) < MATCH
    assert gap(decoded, adapted) > MISMATCH


def test_dummy_weights_in_a_packed_format(host, tmp_path):
    config = twins.ct_config(twins.ct_group(activation_bits=4), transform="per-block")
    save_model(tmp_path, quantization_config=config)
    (tmp_path / "model.safetensors").unlink()
    decoded = host.start(tmp_path, load_format="dummy").run(decode)
    assert all(logprob > -100 for _, tokens in decoded for _, logprob in tokens)
    assert "activations: mxfp4 x 8" in host.log and "lacks" not in host.log


def test_an_engine_killed_while_building_a_kernel_holds_up_no_other(llama, tmp_path, new_host):
    _, folder, twin = llama
    victim = Host(tmp_path / "victim.log", XDG_CACHE_HOME=str(tmp_path))
    others = [new_host(XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    process = victim.call(os.getpid)
    with ThreadPoolExecutor(3) as threads:
        doomed = threads.submit(victim.start, folder)
        while not any(tmp_path.glob("mxfp4_linear/*")) and not doomed.done():
            time.sleep(0.01)
        started = threads.map(lambda host: host.start(folder), others)
        os.kill(process, signal.SIGKILL)
        assert isinstance(doomed.exception(), BrokenExecutor)
        assert all(gap(host.run(decode), twin) < MATCH for host in started)


def poisoned(name, weight):
    return {"weight": weight.index_fill(0, torch.tensor([3]), torch.nan)}, weight


@pytest.mark.parametrize(
    "model, options, message",
    [
        ({}, {"activation": "bf16"}, "did you mean 'activations'"),
        ({}, {"table": "no-such-table.json"}, "no-such-table.json"),
        ({}, {"disable": "aitr"}, "cannot switch off 'aitr'"),
        (
            {"store": poisoned, "layers": ".*1.mlp.up_proj"},
            {},
            "1.mlp.gate_up_proj holds non-finite",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "'gptq' int4"),
    ],
)
def test_refusals(host, tmp_path, model, options, message):
    save_model(tmp_path, **model)
    with pytest.raises((ValueError, OSError), match=message):
        host.start(tmp_path, options)


def pretend_vllm_is(version):
    import vllm

    vllm.__version__ = version


def test_an_old_vllm_is_refused_only_when_we_are_asked_for(host, tmp_path):
    save_model(tmp_path)
    host.call(pretend_vllm_is, "0.21.0")
    with pytest.raises(ValueError, match=r"needs vLLM 0\.22 .* not 0\.21\.0"):
        host.start(tmp_path)
    host.start(tmp_path, quantization=None)


def test_a_newer_vllm_runs_with_one_notice(host, tmp_path):
    twin = save_model(tmp_path)
    host.call(pretend_vllm_is, "0.99.0+rocm110")
    assert gap(host.start(tmp_path).run(decode), twin) < MATCH
    assert host.log.count("run untested") == 1
