"""Fit the constants of Hopper's cost model to the times that the tuner measured.

    mxfp4 tune --shape ... --candidates 40 --json > times.json
    python benchmarks/fit_hopper_model.py times.json

Rewrites `mxfp4_linear/planning/hopper/rates.json`, and prints how much slower than the best timed
plan the model's choice is on weight shapes that were left out of a fit.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, nnls

from mxfp4_linear.planning import Plan, Problem, hopper
from mxfp4_linear.planning.hopper import model
from mxfp4_linear.planning.hopper.model import Rates

FOLDS = 3
# What the hardware rules out: memory above 3.35 TB/s, and resources that hinder one another.
LEAST = {"memory_bytes": 0.2985, "step_sharpness": 1.0, "sharpness": 1.0}
PRIOR_TRIALS = 3  # a kernel's factor is drawn towards 1 as if by so many
Times = dict[Problem, dict[Plan, float]]


class Fit(NamedTuple):
    rates: dict[str, Rates]  # of each path
    expanded: list[float]
    factors: dict[str, float]  # of each kernel


def read(paths: list[Path]) -> Times:
    times: Times = {}
    for path in paths:
        for result in json.loads(path.read_text()):
            problem = Problem(*result["shape"], result["activations"])
            for trial in result["trials"]:
                plan = Plan(**trial["plan"])
                if trial["microseconds"] and hopper.allows(problem, plan):
                    times.setdefault(problem, {})[plan] = trial["microseconds"]
    return times


def fit(times: Times, path: str) -> Rates:
    # Plans near the best count most: it is among them that the model must choose.
    samples = [
        (model.work_of(problem, plan), time, (min(timed.values()) / time) ** 2)
        for problem, timed in times.items()
        for plan, time in timed.items()
        if plan.path == path
    ]
    start = np.log(model.RATES[path])

    def errors(logs: np.ndarray) -> list[float]:
        rates = Rates(*np.exp(logs).tolist())
        misses = [w * np.log(model.modelled(work, rates) / t) for work, t, w in samples]
        return [*misses, *(0.02 * (logs - start))]  # holds the constants that no sample decides

    lowest = np.log([LEAST.get(name, 1e-6) for name in Rates._fields])
    fitted = least_squares(errors, np.maximum(start, lowest), bounds=(lowest, np.inf), max_nfev=25)
    return Rates(*np.exp(fitted.x).tolist())


def fit_expanded(times: Times) -> list[float]:
    plan = hopper.EXPANDING
    rows = [np.divide(model.expanded_work(p), t[plan]) for p, t in times.items() if plan in t]
    return nnls(np.array(rows), np.ones(len(rows)))[0].tolist() if rows else model.EXPANDED_RATES


def fit_all(times: Times) -> Fit:
    rates, misses = {path: fit(times, path) for path in model.RATES}, defaultdict(list)
    plain = Fit(rates, fit_expanded(times), {})
    for problem, timed in times.items():
        for plan, time in timed.items():
            if plan.path in rates:
                misses[plan.name].append(np.log(time / cost(problem, plan, plain)))
    shrunk = {name: sum(own) / (len(own) + PRIOR_TRIALS) for name, own in misses.items()}
    return plain._replace(factors={name: float(np.exp(miss)) for name, miss in shrunk.items()})


def cost(problem: Problem, plan: Plan, fitted: Fit) -> float:
    if plan.path == hopper.EXPANDED:
        return model.expanded(problem, fitted.expanded)
    time = model.modelled(model.work_of(problem, plan), fitted.rates[plan.path])
    return time * fitted.factors.get(plan.name, 1)


def regret(timed: dict[Plan, float], problem: Problem, fitted: Fit) -> float:
    return timed[min(timed, key=lambda plan: cost(problem, plan, fitted))] / min(timed.values())


def save(fitted: Fit) -> None:
    def rounded(constants: dict[str, float]) -> dict[str, float]:
        return {name: float(f"{value:.4g}") for name, value in constants.items()}

    saved = {
        "rates": {path: rounded(own._asdict()) for path, own in fitted.rates.items()},
        "expanded": [float(f"{rate:.4g}") for rate in fitted.expanded],
        "factors": rounded(dict(sorted(fitted.factors.items()))),
    }
    Path(model.__file__).with_name("rates.json").write_text(json.dumps(saved, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="output of `mxfp4 tune --json`")
    times = read(parser.parse_args().files)
    weights = sorted({(problem.n, problem.k) for problem in times})
    regrets = {}
    for fold in range(FOLDS):
        held_out = {p for p in times if (p.n, p.k) in weights[fold::FOLDS]}
        rest = {problem: timed for problem, timed in times.items() if problem not in held_out}
        fitted = fit_all(rest)
        regrets |= {problem: regret(times[problem], problem, fitted) for problem in held_out}
    worst = sorted(regrets, key=regrets.__getitem__)[-5:]
    print(f"{len(times)} cases; mean regret {statistics.geometric_mean(regrets.values()):.3f}")
    print("worst:", *(f"({p.m}, {p.n}, {p.k}) {regrets[p]:.2f}" for p in worst))
    save(fit_all(times))


if __name__ == "__main__":
    main()
