"""`bench`'s rows as a picture: speed against M, with the hardware's limit drawn in."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure

from mxfp4_linear.tools.contest import BF16, OURS, READ_FLOOR, Row
from mxfp4_linear.tools.plots.saving import save

_COLUMNS = 2


def plot_speed(rows: Sequence[Row], path: str | os.PathLike[str], device_name: str) -> None:
    """One panel for each weight shape. Speed is relative to the unquantized product's."""
    by_weight: dict[tuple[int, ...], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.shape.m):
        by_weight[row.shape[1:]].append(row)
    columns = min(len(by_weight), _COLUMNS)
    lines = -(-len(by_weight) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.6 * lines), layout="constrained")
    names = [
        OURS,
        *sorted({n for row in rows for n in row.microseconds} - {OURS, BF16, READ_FLOOR}),
    ]
    for place, ((n, k), panel) in enumerate(by_weight.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        tokens = [row.shape.m for row in panel]
        times = [row.microseconds for row in panel]
        limits = [row.microseconds[BF16] / _limit(row, rows) for row in panel]
        axes.plot(tokens, limits, "k_--", linewidth=1, label="limit: read floor, or bf16's FLOP/s")
        for name in names:
            speeds = [t[BF16] / t.get(name, float("nan")) for t in times]
            width = 2.5 if name == OURS else 1
            axes.plot(tokens, speeds, "o-", markersize=3, linewidth=width, label=name)
        axes.axhline(1, color="grey", linewidth=0.5)
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, map(str, tokens))
        axes.set(title=f"N={n}, K={k}", xlabel="M (tokens)", ylabel="speed over bf16", ylim=0)
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(device_name, parse_math=False)
    save(figure, path, dpi=110)


def _limit(row: Row, rows: Sequence[Row]) -> float:
    """Weights must be read; and unless activations are quantized too, multiplied as bf16."""

    def work(each: Row) -> int:
        return math.prod(each.shape)

    best_rate = max(work(each) / each.microseconds[BF16] for each in rows)
    multiplying = work(row) / best_rate if row.activations == "bf16" else 0
    return max(row.microseconds[READ_FLOOR], multiplying)
