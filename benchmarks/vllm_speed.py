"""Engines with our method beside a baseline, on one GPU: python -m benchmarks.vllm_speed [CASE]

All engines of a case load one checkpoint of seeded random weights, and are compiled with CUDA
graphs. They start together, then take turns. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import random_checkpoints
from mxfp4_linear.integrations.transformers.fitting import fit_checkpoint
from mxfp4_linear.integrations.transformers.mapping import open_map
from mxfp4_linear.tools.timing import graph_seconds
from tests.integrations.vllm.host import Host

PROMPT_TOKENS = 2048
LARGEST_GAP = 0.15  # between log-probabilities that spread by about 1: bf16's noise over 32 layers
MOST_MEMORY = 1.03  # times the baseline's
FIT_SECONDS = {"fit": 30, "fit, from the cache": 2}
STOCK = {"quantization": None}


@dataclass(frozen=True)
class Case:
    model: str
    format: str | None
    contenders: dict[str, dict]  # the first is the baseline
    targets: dict[str, float]  # how many times better than the baseline "ours" must be


def targets(batch_1, batch_16):
    return {"tokens/s, batch 1": batch_1, "tokens/s, batch 16": batch_16}


CASES = {
    "llama-8b": Case(
        "llama-8b",
        "compressed-tensors",
        {"stock": STOCK, "ours": {}, "ours, unfused": {"options": {"fuse": False}}},
        targets(1.2, 1.15) | {"TTFT ms": 1},
    ),
    "gpt-oss-20b": Case("gpt-oss-20b", "gpt-oss", {"stock": STOCK, "ours": {}}, targets(1.25, 1.1)),
    "qwen3-30b": Case(
        "qwen3-30b", "compressed-tensors", {"stock": STOCK, "ours": {}}, targets(1.25, 1.1)
    ),
    "prefill": Case(
        "llama-8b",
        None,
        {"bf16": STOCK, "ours": {"options": {"activations": "mxfp8"}}},
        {"TTFT ms": 1.2},
    ),
    "fitted": Case(
        "llama-8b",
        None,
        {
            "no transform": {"options": {"activations": "mxfp4"}},
            "ours": {"options": {"activations": "mxfp4", "transform": "wush"}},
        },
        {"tokens/s, batch 16": 0.9},
    ),
}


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
    return figures


def graph_milliseconds(llm, batch, replays=200):
    """A decode step's graph replayed back to back: its time where the host cannot hold it up."""
    graph_type = torch.cuda.CUDAGraph
    with patch.object(graph_type, "replay", autospec=True, side_effect=graph_type.replay) as replay:
        generate(llm, batch, 32, 16)
    graph = statistics.mode(call.args[0] for call in replay.call_args_list)
    return 1e3 * graph_seconds(graph, replays)


def outputs_match(hosts, is_rounding):
    """Two ways of rounding differ by design, so they need only beat the control."""
    (baseline, expected), *others = [(n, host.run(log_probabilities)) for n, host in hosts.items()]
    met = True
    for name, own in others:
        error, control = ((other - expected).abs().max() for other in (own, own.roll(8)))
        print(f"{name}: log-probabilities within {error:.3f} of {baseline} (control {control:.2f})")
        met &= bool(error < control if is_rounding else error < LARGEST_GAP < control)
    return met


def is_fast_enough(hosts, case, steps):
    rounds, met, baseline = {name: [] for name in hosts}, True, next(iter(hosts))
    for _, name in itertools.product(range(3), hosts):
        rounds[name].append(hosts[name].run(measure, steps))
        print(f"{name}:", ", ".join(f"{key} {x:.2f}" for key, x in rounds[name][-1].items()))
    for figure, name in itertools.product(rounds[baseline][0], hosts):
        own, other = (statistics.median(r[figure] for r in rounds[n]) for n in (name, baseline))
        better = own / other if figure.startswith("tokens") else other / own
        met &= name != "ours" or better >= case.targets.get(figure, 0)
        print(f"median {figure:<20}{name:<15}{own:9.2f}  {better:.3f}x as good as {baseline}")
    return met


def fit_is_fast_enough(checkpoint, device):
    """What a start pays for the fit: first with an empty cache, then with a full one."""
    layout, met = open_map(checkpoint), True
    for label, limit in FIT_SECONDS.items():
        start = time.perf_counter()
        fit_checkpoint(layout, torch.device(device))
        seconds = time.perf_counter() - start
        print(f"{label}: {seconds:.2f} s")
        met &= seconds < limit
    return met


def loading_peak(_):
    return torch.cuda.max_memory_allocated() / 2**30


def memory_fits(hosts):
    """By the allocator's count: some of vLLM's methods hold weights that are not parameters."""
    peaks = {name: host.run(loading_peak) for name, host in hosts.items()}
    for name, peak in peaks.items():
        print(f"{name}: at most {peak:.2f} GiB, with 1 for the cache")
    return peaks["ours"] <= MOST_MEMORY * next(iter(peaks.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, default="llama-8b")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    arguments = parser.parse_args()
    case, rehearse = CASES[arguments.case], arguments.rehearse
    device, contenders = "cpu" if rehearse else "cuda", case.contenders
    settings = random_checkpoints.MODELS[case.model]
    if rehearse:  # stock vLLM has no MXFP4 on a CPU
        contenders = {name: {} if own is STOCK else own for name, own in contenders.items()}
        settings = settings | random_checkpoints.TINY
    logs = Path(tempfile.mkdtemp(prefix="vllm-speed-"))
    print(f"Logs are in {logs}", file=sys.stderr)
    engine = {
        "dtype": "bfloat16",
        "enforce_eager": rehearse,
        "max_model_len": PROMPT_TOKENS + 16,
        "max_num_batched_tokens": PROMPT_TOKENS,
        "max_num_seqs": 16,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 1 << 30,
        "compilation_config": {"cudagraph_capture_sizes": [1, 16]},
    }
    with ExitStack() as stack, ThreadPoolExecutor(len(contenders)) as pool:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        hosts = {name: Host(logs / f"{name}.log", device) for name in contenders}
        for host in hosts.values():
            stack.callback(host.close)
        random_checkpoints.write(checkpoint := scratch / "model", settings, case.format, device)
        met = arguments.case != "fitted" or fit_is_fast_enough(checkpoint, device)
        torch.cuda.empty_cache()
        list(pool.map(lambda n: hosts[n].start(checkpoint, **engine, **contenders[n]), hosts))
        met &= rehearse or memory_fits(hosts)
        met &= outputs_match(hosts, is_rounding=case.format is None)
        if arguments.pause:
            input("Press Enter when the GPU is free.\n")
        met &= is_fast_enough(hosts, case, 4 if rehearse else 256)
        for batch, name in itertools.product(() if rehearse else (1, 16), hosts):
            milliseconds = hosts[name].run(graph_milliseconds, batch)
            print(f"decode graph alone, batch {batch:<3}{name:<15}{milliseconds:7.3f} ms")
        return met


if __name__ == "__main__":
    sys.exit(not main())
