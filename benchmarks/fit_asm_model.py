"""Fit the cost model of aiter's ASM tiles to times that AMD published, and judge it.

    python benchmarks/fit_asm_model.py TIMES.csv [--write]

TIMES.csv has the columns m, n, k, best_kernel (such as asm_32x128) and microseconds. It is made
from the gfx950 rows, with 256 compute units, of the A4W4 tuning tables in ROCm/aiter. Rows whose
best kernel is not an ASM tile are left out. Each (N, K) pair is judged by a fit that never saw it.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd import asm, asm_fit
from weight_tools.layouts.aiter import K_MULTIPLE, N_MULTIPLE
from weight_tools.layouts.plain import round_up

FOLDS = 10
FIRST_GUESS = (3.0, 0.1, 0.7, 5.0, 3.0, 0.4, 0.4)
TILES = [(plan.block_m, plan.block_n) for plan in asm.PLANS]


@dataclass
class Times:
    sizes: Tensor  # [rows, 3]: M, and N and K as padded
    allowed: Tensor  # [rows, tiles]
    best: Tensor  # [rows]: an index into TILES
    microseconds: Tensor

    def __getitem__(self, rows: Tensor) -> "Times":
        return Times(*(column[rows] for column in vars(self).values()))


def read_times(path: Path) -> Times:
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["best_kernel"].startswith("asm_")]
    sizes = [[int(row[size]) for size in "mnk"] for row in rows]
    # A few rows have a K past the layer's limit. Beyond one step, K rules out no tile.
    problems = [Problem(m, n, min(k, 2 * asm.STEP), "mxfp4") for m, n, k in sizes]
    padded = [(m, round_up(n, N_MULTIPLE), round_up(k, K_MULTIPLE)) for m, n, k in sizes]
    names = [f"asm_{height}x{width}" for height, width in TILES]
    return Times(
        torch.tensor(padded).double(),
        torch.tensor([[asm.allows(problem, plan) for plan in asm.PLANS] for problem in problems]),
        torch.tensor([names.index(row["best_kernel"]) for row in rows]),
        torch.tensor([float(row["microseconds"]) for row in rows]).double(),
    )


def predict(times: Times, constants: Tensor, factors: Tensor) -> Tensor:
    """Microseconds [rows, tiles]."""
    return asm.formula(*times.sizes.T[..., None], *torch.tensor(TILES).T, constants, factors)


def fit(times: Times) -> tuple[Tensor, Tensor]:
    """Each row says how long the best tile took, and that no other tile was faster."""
    log_constants = torch.tensor(FIRST_GUESS).double().log().requires_grad_()
    log_factors = torch.zeros(3, len(TILES), dtype=torch.float64, requires_grad=True)
    best = times.best[:, None]
    for sharpness in 25, 100:
        optimizer = torch.optim.LBFGS(
            [log_constants, log_factors], max_iter=100, line_search_fn="strong_wolfe"
        )

        def loss(optimizer: torch.optim.LBFGS = optimizer, sharpness: int = sharpness) -> Tensor:
            optimizer.zero_grad()
            logs = predict(times, log_constants.exp(), log_factors.exp()).log()
            timing = torch.nn.functional.smooth_l1_loss(
                logs.gather(1, best)[:, 0], times.microseconds.log(), beta=0.03
            )
            odds = (-sharpness * logs).masked_fill(~times.allowed, -torch.inf).softmax(1)
            # Where tiles tie, noise picks the best one; the floor keeps such rows from pulling.
            choice = -(odds.gather(1, best) + 0.05).log().mean()
            total = timing + 0.2 * choice + log_factors.square().mean()
            total.backward()
            return total

        optimizer.step(loss)
    return log_constants.detach().exp(), log_factors.detach().exp()


def judge(times: Times, constants: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: whether the model picks the best tile, and its error on that tile's time."""
    predicted = predict(times, constants, factors)
    picked = predicted.masked_fill(~times.allowed, torch.inf).argmin(1)
    error = predicted.gather(1, times.best[:, None])[:, 0] / times.microseconds - 1
    return picked == times.best, error.abs()


def cross_validate(times: Times) -> tuple[Tensor, Tensor]:
    fold_of = times.sizes[:, 1:].unique(dim=0, return_inverse=True)[1] % FOLDS
    results = [judge(times[fold_of == i], *fit(times[fold_of != i])) for i in range(FOLDS)]
    hits, errors = zip(*results, strict=True)
    return torch.cat(hits), torch.cat(errors)


def as_module(constants: Tensor, factors: Tensor) -> str:
    def numbers(values: Tensor) -> str:
        return str(tuple(round(value, 4) for value in values.tolist()))

    rows = "".join(f"    {tile}: {numbers(factors[:, i])},\n" for i, tile in enumerate(TILES))
    return (
        '"""The terms of `asm.formula`, as written by benchmarks/fit_asm_model.py.\n\n'
        "They are fitted to times that AMD measured and published in ROCm/aiter (MIT licence).\n"
        f'"""\n\nCONSTANTS = {numbers(constants)}\n'
        "# Every preshuffled tile that aiter ships, as (rows, columns).\n"
        f"TILE_FACTORS = {{\n{rows}}}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("times", type=Path)
    parser.add_argument("--write", action="store_true", help="ship the fit to all rows")
    options = parser.parse_args()
    times = read_times(options.times)
    fitted = fit(times)
    results = {"held out": cross_validate(times), "fitted": judge(times, *fitted)}
    for name, (hits, errors) in results.items():
        print(
            f"{name}: best tile on {hits.double().mean():.1%} of {len(hits)} rows, "
            f"median time error {errors.median():.1%}"
        )
    if options.write:
        Path(asm_fit.__file__).write_text(as_module(*fitted))


if __name__ == "__main__":
    main()
