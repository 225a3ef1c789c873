"""Routed experts beside the installed peers on one GPU, with the tuned tables switched off.

The cost model was fitted to five of the six `reference` layers, and to none of the `unseen` ones.
Exits with 1 if a target is missed.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

from mxfp4_linear import use_table
from mxfp4_linear.tools.bench import bench
from mxfp4_linear.tools.contest import OURS, READ_FLOOR, Row
from mxfp4_linear.tools.experts_workload import ExpertsWorkload
from mxfp4_linear.tools.peers import experts_cuda
from mxfp4_linear.tools.shapes import ExpertsShape

# Experts, top k, hidden and intermediate, on one rank.
LAYERS = {
    "reference": {
        "gpt-oss-20b": (32, 4, 2880, 2880),
        "gpt-oss-120b": (128, 4, 2880, 2880),
        "Qwen3-30B-A3B": (128, 8, 2048, 768),
        "DeepSeek-V3, 8 ranks": (256, 8, 7168, 256),
        "Qwen3-235B, 4 ranks": (128, 8, 4096, 384),
        "Mixtral-8x7B": (8, 2, 4096, 14336),
    },
    "unseen": {
        "GLM-5, 4 ranks": (256, 8, 6144, 512),
        "MiniMax-M2.5, 2 ranks": (256, 8, 3072, 768),
        "Qwen3.5-397B, 4 ranks": (512, 10, 4096, 256),
        "DeepSeek-V4-Flash, 2 ranks": (256, 6, 4096, 1024),
        "Llama-4-Scout": (16, 1, 5120, 8192),
    },
}
# Times the best peer, as a geometric mean, by number of tokens; and the least for any one case.
TARGETS = {1: 1.6, 4: 1.3, 16: 1.15, 64: 1.15, 256: 1.15, 2048: 1.0}
LEAST = 0.9


def fill_caches(sizes: tuple[int, int, int, int], name: str) -> None:
    """One contender's kernels for one layer, compiled to disk."""
    try:
        call_once_each(sizes, name)
    finally:  # the workers share the GPU's memory
        gc.collect()
        torch.cuda.empty_cache()


def call_once_each(sizes: tuple[int, int, int, int], name: str) -> None:
    use_table(shipped=False)
    workload = ExpertsWorkload(sizes, "cuda")
    peer = None if name == OURS else experts_cuda.ADAPTERS[name](workload.up, workload.down)
    for tokens in map(workload.tokens, TARGETS):
        if peer:
            peer(tokens.x, tokens.last)
        else:
            tokens.run((workload.module, tokens.last))


def compile_side_by_side(layers: dict[str, tuple[int, int, int, int]], jobs: int) -> None:
    work = [(sizes, name) for sizes in layers.values() for name in (*experts_cuda.ADAPTERS, OURS)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for job, future in [(job, pool.submit(fill_caches, *job)) for job in work]:
            if error := future.exception():
                print(f"not compiled ahead: {job}: {error!r:.200}")


def report(name: str, rows: list[Row]) -> None:
    cells = [
        f"{row.microseconds[OURS]:.1f} us, {row.gain or 0:.2f}x {row.peer}, "
        f"floor {row.microseconds[READ_FLOOR]:.1f}"
        for row in rows
    ]
    print(name, *cells, sep=" | ", flush=True)
    for row in rows:
        for peer, failure in row.failures.items():
            print(f"  {peer} is left out at {row.shape.m} tokens: {failure.splitlines()[0][:80]}")


def meets_targets(group: str, rows: list[Row]) -> bool:
    gains = {m: [row.gain or 0.0 for row in rows if row.shape.m == m] for m in TARGETS}
    worst = min(map(min, gains.values()))
    if not worst:
        sys.exit("error: a case has no peer. Install vLLM 0.22 and Humming")
    means = {m: statistics.geometric_mean(each) for m, each in gains.items()}
    print(group, *(f"{m} tokens {mean:.2f}x" for m, mean in means.items()), f"worst {worst:.2f}x")
    return worst >= LEAST and all(means[m] >= target for m, target in TARGETS.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--group", choices=LAYERS, action="append", help="both, unless given")
    parser.add_argument("--jobs", type=int, default=4, help="to compile; up to 13 GiB each")
    parser.add_argument("--json", type=Path, help="append each row to this file")
    options = parser.parse_args()
    groups = {group: LAYERS[group] for group in options.group or LAYERS}
    compile_side_by_side({n: s for each in groups.values() for n, s in each.items()}, options.jobs)
    use_table(shipped=False)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    met = True
    for group, layers in groups.items():
        every = []
        for name, sizes in layers.items():
            rows = [*bench([ExpertsShape(m, *sizes) for m in TARGETS], turns=3, replays=3)]
            report(name, rows)
            every += rows
            if options.json:
                with options.json.open("a") as file:
                    file.writelines(json.dumps(asdict(row)) + "\n" for row in rows)
        met &= meets_targets(group, every)
    sys.exit(not met)


if __name__ == "__main__":
    main()
