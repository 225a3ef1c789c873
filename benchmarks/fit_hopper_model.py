"""Fit the constants of Hopper's cost model to the times that the tuner measured.

    mxfp4 tune --shape ... --candidates 40 --json > times.json
    python benchmarks/fit_hopper_model.py times.json

Prints RATES for `mxfp4_linear/planning/hopper/model.py`, and how much slower than the best timed
plan the model's choice is on weight shapes that were left out of a fit.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from mxfp4_linear.planning import Plan, Problem, hopper
from mxfp4_linear.planning.hopper import model
from mxfp4_linear.planning.hopper.model import Rates

FOLDS = 3
# What the hardware rules out: memory above 3.35 TB/s, and resources that hinder one another.
LEAST = {"memory_bytes": 0.2985, "step_sharpness": 1.0, "sharpness": 1.0}
Times = dict[Problem, dict[Plan, float]]


def read(paths: list[Path]) -> Times:
    times: Times = {}
    for path in paths:
        for result in json.loads(path.read_text()):
            problem = Problem(*result["shape"])
            for trial in result["trials"]:
                plan = Plan(**trial["plan"])
                if trial["microseconds"] and hopper.allows(problem, plan):
                    times.setdefault(problem, {})[plan] = trial["microseconds"]
    return times


def fit(times: Times, path: str) -> Rates:
    # Plans near the best count most: it is among them that the model must choose.
    samples = [
        (problem, plan, time, (min(timed.values()) / time) ** 2)
        for problem, timed in times.items()
        for plan, time in timed.items()
        if plan.path == path
    ]
    start = np.log(model.RATES[path])

    def errors(logs: np.ndarray) -> list[float]:
        rates = Rates(*np.exp(logs).tolist())
        misses = [w * np.log(model.modelled(p, plan, rates) / t) for p, plan, t, w in samples]
        return [*misses, *(0.02 * (logs - start))]  # holds the constants that no sample decides

    lowest = np.log([LEAST.get(name, 1e-6) for name in Rates._fields])
    fitted = least_squares(errors, np.maximum(start, lowest), bounds=(lowest, np.inf), max_nfev=25)
    return Rates(*np.exp(fitted.x).tolist())


def regret(timed: dict[Plan, float], problem: Problem, rates: dict[str, Rates]) -> float:
    chosen = min(timed, key=lambda plan: model.modelled(problem, plan, rates[plan.path]))
    return timed[chosen] / min(timed.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="output of `mxfp4 tune --json`")
    times = read(parser.parse_args().files)
    weights = sorted({(problem.n, problem.k) for problem in times})
    regrets = {}
    for fold in range(FOLDS):
        held_out = {p for p in times if (p.n, p.k) in weights[fold::FOLDS]}
        rest = {problem: timed for problem, timed in times.items() if problem not in held_out}
        rates = {path: fit(rest, path) for path in model.RATES}
        regrets |= {problem: regret(times[problem], problem, rates) for problem in held_out}
    worst = sorted(regrets, key=regrets.__getitem__)[-5:]
    print(f"{len(times)} cases; mean regret {statistics.geometric_mean(regrets.values()):.3f}")
    print("worst:", *(f"({p.m}, {p.n}, {p.k}) {regrets[p]:.2f}" for p in worst))
    for path in model.RATES:
        constants = ", ".join(f"{k}={v:.3g}" for k, v in fit(times, path)._asdict().items())
        print(f"{path}: Rates({constants})")


if __name__ == "__main__":
    main()
