"""The layer on an H100 with its tables off, at random M and shapes: random_cases.py --seed N

M is drawn on a log scale, and shapes from models that the cost model was not fitted to. Exits with
1 if a target is missed.
"""

import argparse
import itertools
import math
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

from mxfp4_linear import planning, use_table
from mxfp4_linear.tools import timing
from mxfp4_linear.tools.bench import bench
from mxfp4_linear.tools.contest import BF16, OURS, READ_FLOOR, Row
from mxfp4_linear.tools.shapes import Shape
from mxfp4_linear.tools.workload import Workload

# The hidden size, the MLP's, and the widths of the queries and of the keys.
MODELS = {
    "Falcon3-10B": (3072, 23040, 3072, 1024),
    "Gemma-2-9B": (3584, 14336, 4096, 2048),
    "Gemma-3-12B": (3840, 15360, 4096, 2048),
    "Llama-3.2-3B": (3072, 8192, 3072, 1024),
    "Mistral-Large": (12288, 28672, 12288, 1024),
    "Phi-4": (5120, 17920, 5120, 1280),
    "Qwen2.5-7B": (3584, 18944, 3584, 512),
    "Qwen2.5-14B": (5120, 13824, 5120, 1024),
    "Qwen2.5-32B": (5120, 27648, 5120, 1024),
    "Qwen3-4B": (2560, 9728, 4096, 1024),
    "Qwen3-14B": (5120, 17408, 5120, 1024),
    "Yi-34B": (7168, 20480, 7168, 1024),
}
WEIGHTS, DRAWS = 14, 3  # cases in a row: so many values of M for each weight
TURNS, REPLAYS = 3, 5
LEAST_GAIN, MOST_INVERSION = 0.97, 1.05


class Range(NamedTuple):
    activations: str
    least: int
    most: int
    over_peer: float
    over_bf16: float = 0


RANGES = Range("bf16", 1, 16, 1.3), Range("bf16", 17, 512, 1.2), Range("mxfp8", 1024, 8192, 1, 1.3)
Cases = dict[Range, list[Shape]]


def layer_shapes() -> list[tuple[int, int]]:
    shapes = set()
    for (hidden, mlp, queries, keys), ranks in itertools.product(MODELS.values(), (1, 2, 4)):
        shapes |= {((queries + 2 * keys) // ranks, hidden), (hidden, queries // ranks)}
        shapes |= {(2 * mlp // ranks, hidden), (hidden, mlp // ranks)}
    return sorted(shapes)


def draw(seed: int) -> list[Cases]:
    """The cases of each weight."""
    dice = random.Random(seed)

    def token_counts(span: Range) -> list[int]:
        counts: set[int] = set()
        while len(counts) < DRAWS:
            counts.add(int(math.exp(dice.uniform(math.log(span.least), math.log(span.most + 1)))))
        return sorted(counts)

    weights = dice.sample(layer_shapes(), WEIGHTS)
    return [{span: [Shape(m, *w) for m in token_counts(span)] for span in RANGES} for w in weights]


@torch.inference_mode()
def worst_inversion(n: int, k: int, turns: int) -> tuple[float, str]:
    """How much slower fewer tokens are than more, on both sides of every change of plan."""
    workload = Workload(n, k, "cuda", "bf16")
    layer, longest = workload.layer, workload.tokens(RANGES[1].most)
    starts = planning.distinct_plans(longest.problem, workload.family).values()
    copies = timing.cold_copies(layer, layer.codes.nbytes + layer.scales.nbytes, workload.device)
    replays = {
        m: timing.Replay(lambda each, x=longest.x[:m]: each(x), copies)
        for m in sorted({m for start in starts for m in (max(start - 1, 1), start)})
    }
    rounds = [[replay.microseconds(REPLAYS) for replay in replays.values()] for _ in range(turns)]
    times = dict(zip(replays, map(median, zip(*rounds, strict=True)), strict=True))
    return max(
        (times[few] / times[many], f"M={few} against {many}, N={n}, K={k}")
        for few, many in itertools.combinations(times, 2)
    )


def measure(cases: Cases, turns: int) -> tuple[dict[Range, list[Row]], tuple[float, str]]:
    use_table(shipped=False)
    rows = {span: [*bench(cases[span], "cuda", span.activations, turns, REPLAYS)] for span in cases}
    inversion = worst_inversion(*cases[RANGES[0]][0][1:], turns)
    torch.cuda.empty_cache()
    return rows, inversion


def summarize(span: Range, rows: list[Row]) -> bool:
    def over(name: str) -> float:
        return geometric_mean(row.microseconds[name] / row.microseconds[OURS] for row in rows)

    if not (contested := [row for row in rows if row.gain]):
        sys.exit(f"no peer ran with {span.activations} activations: install Humming")
    gain = geometric_mean(row.gain for row in contested)
    worst = min(contested, key=lambda row: row.gain)
    print(
        f"{span.activations}, M from {span.least} to {span.most}, {len(contested)} cases: "
        f"{gain:.2f} times the best peer, {over(BF16):.2f} times bf16, {over(READ_FLOOR):.0%} of "
        f"the read floor's speed; at worst {worst.gain:.2f} times {worst.peer}, at {worst.shape}"
    )
    is_even = span.activations != "bf16" or worst.gain >= LEAST_GAIN
    return gain >= span.over_peer and over(BF16) >= span.over_bf16 and is_even


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile beforehand")
    parser.add_argument("--pause", action="store_true", help="wait for Enter before timing")
    arguments = parser.parse_args()
    weights = draw(arguments.seed)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(measure, weights, itertools.repeat(1)))
    if arguments.pause:
        input("Press Enter when the GPU is free.\n")
    rows: dict[Range, list[Row]] = {span: [] for span in RANGES}
    inversions = []
    for cases in weights:
        own, inversion = measure(cases, TURNS)
        inversions.append(inversion)
        rows = {span: rows[span] + own[span] for span in RANGES}
        for row in itertools.chain(*own.values()):
            times = ", ".join(f"{name} {time:.1f}" for name, time in row.microseconds.items())
            print(*row.shape, row.plan.name, row.plan.split_k, times, *row.failures, flush=True)
    for ratio, where in sorted(inversions)[-3:]:
        print(f"fewer tokens take {ratio:.2f} times as long at {where}")
    met = [summarize(span, rows[span]) for span in RANGES]
    return all(met) and max(inversions)[0] <= MOST_INVERSION


if __name__ == "__main__":
    sys.exit(not main())
