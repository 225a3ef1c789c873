"""Fit the constants of the experts' cost model on Hopper to the times that the tuner measured.

    mxfp4 tune --experts ... --candidates 30 --json > times.json
    python benchmarks/fit_hopper_experts.py times.json

Prints RATES for `mxfp4_linear/planning/experts/hopper_model.py`, and how much slower than the best
timed plan the model's choice is on layers that were left out of a fit.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.experts import hopper_model as model
from mxfp4_linear.planning.experts.hopper_model import Rates, Work
from mxfp4_linear.tools.shapes import ExpertsShape

FOLDS = 3
PATHS = (
    ("pair", "token"),
    ("grouped",),
    ("grouped_fp8",),
)  # the kernels whose constants are fitted together
# What the hardware rules out: memory above 3.35 TB/s, and resources that hinder one another.
LEAST = {"weight_bytes": 0.2985, "piece_sharpness": 1.0, "sharpness": 1.0}


class Trial(NamedTuple):
    gemms: list[tuple[str, Work]]
    microseconds: float

    def modelled(self, rates: dict[str, Rates]) -> float:
        return sum(model.modelled(work, rates[kernel]) for kernel, work in self.gemms)


Times = dict[ExpertsShape, list[Trial]]


def read(paths: list[Path]) -> Times:
    times: Times = {}
    for result in (result for path in paths for result in json.loads(path.read_text())):
        shape = ExpertsShape(*result["shape"])
        problem = shape.problem(result["activations"])
        for trial in filter(lambda trial: trial["microseconds"], result["trials"]):
            tiles = Plan(**trial["plan"]["up"]), Plan(**trial["plan"]["down"])
            pairs = zip((problem.up, problem.down), tiles, strict=True)
            gemms = [(model.kernel_of(*pair), model.work_of(*pair)) for pair in pairs]
            times.setdefault(shape, []).append(Trial(gemms, trial["microseconds"]))
    return times


def fit(times: Times, kernels: tuple[str, ...]) -> dict[str, Rates]:
    start = np.log([model.RATES[kernel] for kernel in kernels]).ravel()
    cases = [
        (own, np.array([min(t.microseconds for t in trials) / t.microseconds for t in own]) ** 3)
        for trials in times.values()
        if (own := [trial for trial in trials if any(k in kernels for k, _ in trial.gemms)])
    ]

    def rates_of(logs: np.ndarray) -> dict[str, Rates]:
        rows = np.exp(logs).reshape(len(kernels), -1).tolist()
        return {kernel: Rates(*row) for kernel, row in zip(kernels, rows, strict=True)}

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, found = rates_of(logs), [0.02 * (logs - start)]  # holds what no sample decides
        for trials, closeness in cases:
            # Plans near the best count most, and most of all how they differ from one another.
            misses = np.log(
                [trial.modelled(model.RATES | rates) / trial.microseconds for trial in trials]
            )
            found.append(closeness * (misses - 0.6 * np.average(misses, weights=closeness)))
        return np.concatenate(found)

    lowest = np.log([LEAST.get(name, 1e-6) for name in Rates._fields] * len(kernels))
    bounds = lowest, np.inf
    return rates_of(least_squares(errors, np.maximum(start, lowest), bounds=bounds, max_nfev=25).x)


def fit_all(times: Times) -> dict[str, Rates]:
    return {kernel: rates for kernels in PATHS for kernel, rates in fit(times, kernels).items()}


def regret(trials: list[Trial], rates: dict[str, Rates]) -> float:
    chosen = min(trials, key=lambda trial: trial.modelled(rates))
    return chosen.microseconds / min(trial.microseconds for trial in trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="output of `mxfp4 tune --json`")
    times = read(parser.parse_args().files)
    layers, regrets = sorted({shape.sizes for shape in times}), {}
    for fold in range(FOLDS):
        held_out = {shape for shape in times if shape.sizes in layers[fold::FOLDS]}
        rates = fit_all({shape: each for shape, each in times.items() if shape not in held_out})
        regrets |= {shape: regret(times[shape], rates) for shape in held_out}
    worst = sorted(regrets, key=regrets.__getitem__)[-5:]
    print(f"{len(times)} cases; mean regret {statistics.geometric_mean(regrets.values()):.3f}")
    print("worst:", *(f"{tuple(shape)} {regrets[shape]:.2f}" for shape in worst))
    for kernel, rates in fit_all(times).items():
        constants = ", ".join(f"{name}={value:.3g}" for name, value in rates._asdict().items())
        print(f'"{kernel}": Rates({constants}),')


if __name__ == "__main__":
    main()
