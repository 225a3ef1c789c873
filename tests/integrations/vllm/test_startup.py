"""Compiled, with CUDA graphs and under traffic. `-m slow` rehearses the same steps on the CPU."""

import copy
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests import checkpoints
from tests.integrations.vllm.test_fusion import COMPILED, median_gap
from tests.integrations.vllm.test_method import LLAMA, reload
from tests.integrations.vllm.twins import MISMATCH, decode, gap, our_layers, save_model

GPU_MATCH = 1e-3  # in fp32, with the matrix cores' truncated sums


pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)


@pytest.fixture
def launch(device, new_host, tmp_path):
    environment = {"MXFP4_CPU_HARNESS_PIECEWISE": "1", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    return partial(new_host, device, **environment)


def start(host, folder, options=None, graphs=(1, 4), custom_ops="none", **arguments):
    compilation = {"cudagraph_capture_sizes": list(graphs), "custom_ops": [custom_ops]}
    if host.device == "cpu":  # custom ops turn on two of vLLM's passes that 0.22 has only on GPUs
        compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}
    host.start(folder, options, compilation_config=compilation, **COMPILED, **arguments)
    assert host.device == "cpu" or "Graph capturing finished" in host.log


report = partial(print, "RESULT")  # shown by pytest -rP


def test_matches_its_twin_before_and_after_a_reload(launch, tmp_path):
    host = launch()
    twin, other_twin = save_model(tmp_path, **LLAMA), save_model(tmp_path / "new", seed=1, **LLAMA)
    start(host, tmp_path)
    decoded = host.run(decode)
    report("gap to the twin", gap(decoded, twin), "control", gap(decoded, other_twin))
    assert gap(decoded, twin) < GPU_MATCH < MISMATCH < gap(decoded, other_twin)
    host.run(reload, tmp_path / "new")
    assert gap(host.run(decode), other_twin) < GPU_MATCH
    host.run(reload, tmp_path)
    assert host.run(decode) == decoded


def kernels_of_one_step(llm):
    from vllm import SamplingParams

    with torch.profiler.profile() as profile:
        llm.generate({"prompt_token_ids": [3]}, SamplingParams(max_tokens=1), use_tqdm=False)
    return Counter(event.name for event in profile.events() if event.device_type.name == "CUDA")


@pytest.mark.parametrize("custom_ops", ["none", "all"])
def test_fusion_saves_kernels_and_keeps_the_result(launch, tmp_path, custom_ops):
    hosts = launch(), launch()
    twin = save_model(tmp_path, "Llama")
    options = [{"activations": "mxfp4", "fuse": fuse} for fuse in (False, True)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(partial(start, custom_ops=custom_ops), hosts, [tmp_path] * 2, options))
    apart, together = (host.run(decode) for host in hosts)
    assert median_gap(apart, together) < GPU_MATCH < MISMATCH < gap(together, twin)
    before, after = (host.run(kernels_of_one_step) for host in hosts)
    report("kernels", before.total(), "->", after.total(), before - after, after - before)
    if hosts[0].device == "cuda":
        assert (before["stage_kernel"], before["map_kernel"]) == (8, 0)
        assert (after["stage_kernel"], after["map_kernel"]) == (2, 6)
        assert after.total() < before.total()


def compiled_kernels():
    from triton import JITFunction

    gc.unfreeze()  # vLLM hides what it made at start-up from the collector
    found = [f for f in gc.get_objects() if issubclass(type(f), JITFunction)]
    ours = [f for f in found if f.__module__.startswith("mxfp4_linear")]
    return sum(len(cache[0]) for function in ours for cache in function.device_caches.values())


def serve_traffic(llm, count):
    """Keeps 64 requests in flight, and cancels every seventh after its first token."""
    from vllm import SamplingParams

    engine, draw = llm.llm_engine, random.Random(count)
    waiting, running, outcomes = list(range(count)), {}, Counter()
    while waiting or running:
        while waiting and len(running) < 64:
            name, tokens = str(waiting.pop()), draw.randint(2, 64 if count > 50 else 4)
            length = int(2 ** draw.uniform(0, 10.5 if count > 50 else 6))
            prompt = {"prompt_token_ids": draw.choices(range(512), k=length)}
            settings = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0, logprobs=0)
            engine.add_request(name, prompt, settings)
            running[name] = tokens
        for result in engine.step():
            name, output = result.request_id, result.outputs[0]
            if name not in running:
                continue
            if result.finished:
                is_whole = len(output.token_ids) == running.pop(name)
                outcomes["done" if is_whole and output.cumulative_logprob > -1e4 else "failed"] += 1
            elif int(name) % 7 == 0:
                engine.abort_request([name])
                outcomes["cancelled"] += bool(running.pop(name))
    return outcomes, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def run_every_token_count(model):
    for name in [name for name in our_layers(model) if name.startswith("0.")]:
        layer = model.get_submodule(f"model.layers.{name}")
        x = layer.codes.new_zeros(4096, layer.input_size, dtype=torch.bfloat16)
        for m in range(1, 4097, 1 if x.is_cuda else 500):
            layer(x[:m])


@pytest.mark.parametrize("activations", ["bf16", "mxfp4"])
def test_traffic_fails_nothing_compiles_nothing_and_leaks_nothing(launch, tmp_path, activations):
    host = launch()
    save_model(tmp_path, "Llama")
    start(
        host,
        tmp_path,
        {"activations": activations},
        graphs=(1, 8, 64),
        dtype="bfloat16",
        max_model_len=2048,
        max_num_seqs=64,
        max_num_batched_tokens=4096,
        kv_cache_memory_bytes=1 << 28,
    )
    at_start, is_gpu = host.call(compiled_kernels), host.device == "cuda"
    _, *memory = host.run(serve_traffic, 100 if is_gpu else 8)
    outcomes, *memory_after = host.run(serve_traffic, 500 if is_gpu else 20)
    report(outcomes, at_start, "kernels; allocated, reserved:", memory, "->", memory_after)
    host.on_model(run_every_token_count)
    assert outcomes.keys() == {"done", "cancelled"} and outcomes.total() == (500 if is_gpu else 20)
    assert host.call(compiled_kernels) == at_start >= is_gpu
    assert memory_after[0] <= memory[0] + 2**20  # vLLM holds on to its last step's tensors


def first_in_a_batch(llm, others):
    from vllm import SamplingParams

    prompts = [list(range(5, 45))] + [list(range(i, 2 * i + 3)) for i in range(others)]
    settings = SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
    return [{t: p.logprob for t, p in step.items()} for step in results[0].outputs[0].logprobs]


def are_batch_invariant(model):
    layers = (model.get_submodule(f"model.layers.{name}") for name in our_layers(model))
    return [layer.quant_method.spec.batch_invariant for layer in layers]


def test_batch_invariant_mode(launch, tmp_path):
    host = launch(VLLM_BATCH_INVARIANT="1")
    # Wide enough that the usual plans split K differently as the batch grows.
    save_model(tmp_path, "Llama", hidden_size=1024, intermediate_size=4096, num_attention_heads=8)
    start(
        host,
        tmp_path,
        graphs=(1, 4, 32),
        dtype="bfloat16",
        enable_prefix_caching=False,
        max_num_seqs=32,
        max_num_batched_tokens=512,
    )
    assert host.on_model(are_batch_invariant) == [[True] * 8]
    alone = host.run(first_in_a_batch, 0)
    many = 30 if host.device == "cuda" else 8  # the CPU interprets vLLM's invariant kernels
    assert host.run(first_in_a_batch, 3) == alone == host.run(first_in_a_batch, many)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_experts_match_their_twin_before_and_after_a_reload(launch, tmp_path, architecture):
    host = launch()
    if (host.device, architecture) == ("cpu", "gpt_oss"):
        pytest.skip("the CPU harness lacks gpt-oss's attention")
    sizes = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 256}
    model = checkpoints.tiny_model(architecture, **sizes, initializer_range=0.05).float()
    other = copy.deepcopy(model)
    for name, parameter in other.named_parameters():
        if ".experts." in name:
            parameter.data = parameter.data.roll(1, 0)
    start(host, checkpoints.save(model, tmp_path / "first"))
    twin, other_twin = checkpoints.twin(model), checkpoints.twin(other)
    decoded = host.run(decode)
    report("gap to the twin", gap(decoded, twin), "control", gap(decoded, other_twin))
    assert gap(decoded, twin) < GPU_MATCH < MISMATCH < gap(decoded, other_twin)
    host.run(reload, checkpoints.save(other, tmp_path / "second"))
    assert gap(host.run(decode), other_twin) < GPU_MATCH
