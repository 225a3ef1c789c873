"""The layer with its tables switched off, on shapes that its cost model has never seen.

python benchmarks/untuned.py           # against the peers that are installed
python benchmarks/untuned.py --regret  # the cost model's choice against the tuner's best
"""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import geometric_mean

from mxfp4_linear import use_table
from mxfp4_linear.planning.hopper.tiles import BYTES_PER_WEIGHT
from mxfp4_linear.tools.bench import bench, mean_gain
from mxfp4_linear.tools.contest import OURS, READ_FLOOR, Row
from mxfp4_linear.tools.shapes import Shape
from mxfp4_linear.tools.tune import tune

# (N, K) drawn at random from the layers of Llama 3, Qwen 2.5 and 3, Gemma 3 and Mistral Small at
# tensor-parallel sizes 1 to 8, leaving out those that are tuned or were used to fit the model.
WEIGHTS = (
    (2048, 5376), (3584, 4096), (4096, 1792), (4096, 6144), (5120, 12800), (5376, 2048),
    (5376, 2688), (5376, 4096), (5376, 10752), (6144, 5120), (8192, 5376), (8192, 14784),
    (9216, 16384), (12288, 4096), (14784, 8192), (16384, 2048), (16384, 6656), (16384, 8192),
    (16384, 16384), (16384, 26624), (18432, 16384), (26624, 16384), (29568, 8192), (32768, 5120),
)  # fmt: skip
SHAPES = [Shape(m, n, k) for n, k in WEIGHTS for m in (1, 4, 16, 64, 256)]
TURNS, REPLAYS = 3, 5


def summarize(rows: list[Row]) -> None:
    for counts in (1, 4, 16), (64, 256):
        part = [row for row in rows if row.shape.m in counts]
        print(f"M in {counts}: {mean_gain(part):.2f} times the best peer, over {len(part)} cases")
    for row in sorted(rows, key=lambda row: row.gain or 0)[:3]:
        print(f"  among the worst: {row.gain:.2f} times {row.peer} at {row.shape}")
    shares = [
        row.microseconds[READ_FLOOR] / row.microseconds[OURS]
        for row in rows
        if row.shape.m <= 16 and row.shape.n * row.shape.k * BYTES_PER_WEIGHT > 50e6
    ]
    print(f"over 50 MB, M up to 16: {geometric_mean(shares):.1%} of the read floor's speed", end="")
    print(f" ({min(shares):.0%} to {max(shares):.0%})")


def regret() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = tune(
            random.Random(0).sample(SHAPES, 20), Path(folder, "table.json"), candidates=24
        )
    times = [[outcome.microseconds for outcome in each.trials.values()] for each in results]
    ratios = [each[0] / min(filter(None, each)) for each in times]
    print(
        f"the model's choice over the best: {geometric_mean(ratios):.3f}, at most {max(ratios):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--regret", action="store_true")
    if parser.parse_args().regret:
        regret()
    else:
        use_table(shipped=False)
        summarize(list(bench(SHAPES, turns=TURNS, replays=REPLAYS)))
