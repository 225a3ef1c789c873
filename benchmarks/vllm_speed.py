"""Our method against stock vLLM's MXFP4 on one GPU: python -m benchmarks.vllm_speed

Every engine loads the same seeded random MXFP4 weights in Llama-3.1-8B's shape, and is compiled
with CUDA graphs. They start together, then take turns. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.integrations.vllm.host import Host
from tests.integrations.vllm.twins import ct_config

LLAMA_8B = {
    "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
TINY = LLAMA_8B | {
    "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512,
    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
CONTENDERS = {
    "stock": {"quantization": None},
    "ours": {},
    "ours, unfused": {"options": {"fuse": False}},
}
# How many times better than stock each figure of "ours" must be.
TARGETS = {
    "tokens/s, batch 1": 1.2,
    "tokens/s, batch 16": 1.15,
    "TTFT ms": 1,
    "weights GiB": 1 / 1.03,
}
PROMPT_TOKENS = 2048
LARGEST_GAP = 0.15  # between log-probabilities that spread by about 1: bf16's noise over 32 layers


def register_seeded_weights(device):
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

    @register_model_loader("seeded")
    class SeededLoader(DefaultModelLoader):
        def get_all_weights(self, model_config, model):
            with torch.device("meta"):
                shapes = LlamaForCausalLM(model_config.hf_config).state_dict()
            seeded = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
            for name, shape in ((name, tensor.shape) for name, tensor in shapes.items()):
                if name.endswith("proj.weight"):
                    (n, k), as_bytes = shape, seeded | {"dtype": torch.uint8}
                    yield f"{name}_packed", torch.randint(256, (n, k // 2), **as_bytes)
                    yield f"{name}_scale", torch.randint(118, 120, (n, k // 32), **as_bytes)
                elif len(shape) == 1:
                    yield name, torch.ones(shape, device=device)
                else:
                    spread = shape[1] ** -0.5 if "lm_head" in name else 1
                    yield name, torch.randn(shape, **seeded) * spread


def generate(llm, batch, prompt_tokens, new_tokens, **settings):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(i, i + prompt_tokens))} for i in range(batch)]
    settings = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **settings)
    return llm.generate(prompts, settings, use_tqdm=False)


def log_probabilities(llm):
    """Of one forced token, so that engines cannot drift apart: for each timed kind of step."""
    runs = (1, 32, 8), (16, 32, 8), (1, PROMPT_TOKENS, 1)
    results = [r for run in runs for r in generate(llm, *run, logprobs=0, allowed_token_ids=[7])]
    return torch.tensor([step[7].logprob for r in results for step in r.outputs[0].logprobs])


def weight_bytes(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def measure(llm, steps):
    def seconds(*run):
        start = time.perf_counter()
        generate(llm, *run)
        return time.perf_counter() - start

    # The difference between a long and a short run leaves decode alone.
    figures = {
        f"tokens/s, batch {b}": b * steps / (seconds(b, 32, 16 + steps) - seconds(b, 32, 16))
        for b in (1, 16)
    }
    figures["TTFT ms"] = 1e3 * statistics.median(seconds(1, PROMPT_TOKENS, 1) for _ in range(3))
    (weights,) = llm.apply_model(weight_bytes)
    return figures | {"weights GiB": weights / 2**30}


def graph_milliseconds(llm, batch, replays=200):
    """A decode step's graph replayed back to back: its time where the host cannot hold it up."""
    graph_type = torch.cuda.CUDAGraph
    with patch.object(graph_type, "replay", autospec=True, side_effect=graph_type.replay) as replay:
        generate(llm, batch, 32, 16)
    graph = statistics.mode(call.args[0] for call in replay.call_args_list)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(replays):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / replays


def outputs_match(hosts):
    got = {name: host.run(log_probabilities) for name, host in hosts.items()}
    expected, met = got.pop("stock"), True
    for name, own in got.items():
        error, control = ((other - expected).abs().max() for other in (own, own.roll(8)))
        print(f"{name}: log-probabilities within {error:.3f} of stock's (control {control:.2f})")
        met &= bool(error < LARGEST_GAP < control)
    return met


def is_fast_enough(hosts, steps):
    rounds, met = {name: [] for name in hosts}, True
    for _, name in itertools.product(range(3), hosts):
        rounds[name].append(hosts[name].run(measure, steps))
        print(f"{name}:", ", ".join(f"{key} {x:.2f}" for key, x in rounds[name][-1].items()))
    for (figure, target), name in itertools.product(TARGETS.items(), hosts):
        own, stock = (statistics.median(r[figure] for r in rounds[n]) for n in (name, "stock"))
        better = own / stock if figure.startswith("tokens") else stock / own
        met &= name != "ours" or better >= target
        print(f"median {figure:<20}{name:<15}{own:9.2f}  {better:.3f}x as good as stock")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    arguments = parser.parse_args()
    rehearse = arguments.rehearse
    device = "cpu" if rehearse else "cuda"
    # Stock vLLM has no MXFP4 on a CPU.
    contenders = {"stock": CONTENDERS["ours, unfused"], "ours": {}} if rehearse else CONTENDERS
    folder = Path(tempfile.mkdtemp(prefix="vllm-speed-"))
    print(f"Logs are in {folder}", file=sys.stderr)
    LlamaConfig(
        **(TINY if rehearse else LLAMA_8B), architectures=["LlamaForCausalLM"],
        max_position_embeddings=8192, quantization_config=ct_config(),
    ).save_pretrained(folder)  # fmt: skip
    engine = {
        "load_format": "seeded", "dtype": "bfloat16", "enforce_eager": rehearse,
        "max_model_len": PROMPT_TOKENS + 16, "max_num_batched_tokens": PROMPT_TOKENS,
        "max_num_seqs": 16, "enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 30,
        "compilation_config": {"cudagraph_capture_sizes": [1, 16]},
    }  # fmt: skip

    def start(name):
        hosts[name].call(register_seeded_weights, device)
        hosts[name].start(folder, **engine, **contenders[name])

    with ExitStack() as stack, ThreadPoolExecutor(len(contenders)) as pool:
        hosts = {name: Host(folder / f"{name}.log", device) for name in contenders}
        for host in hosts.values():
            stack.callback(host.close)
        list(pool.map(start, contenders))
        match = outputs_match(hosts)
        if arguments.pause:
            input("Press Enter when the GPU is free.\n")
        met = is_fast_enough(hosts, 4 if rehearse else 256)
        for batch, name in itertools.product(() if rehearse else (1, 16), hosts):
            milliseconds = hosts[name].run(graph_milliseconds, batch)
            print(f"decode graph alone, batch {batch:<3}{name:<15}{milliseconds:7.3f} ms")
        return met and match


if __name__ == "__main__":
    sys.exit(not main())
