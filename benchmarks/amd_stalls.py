"""How gfx950's GEMMs wait for memory, from their machine code in the emulator. None is a time.

    python -m benchmarks.amd_stalls peers [--aiter CHECKOUT]    ours beside aiter's kernels
    python -m benchmarks.amd_stalls decode [--other-models]     each shape, against the targets
    python -m benchmarks.amd_stalls prefill [--other-models]

It exits with 1 if a target is missed. Only the first and the last program of each GEMM run.
"""

import argparse
import importlib
import json
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from rich.console import Console
from rich.table import Table

from mxfp4_linear import backends, planning
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.amd.chips import ASM, DECODE, PREFILL, padded_k, padded_n
from mxfp4_linear.planning.amd.cost import weight_bytes
from mxfp4_linear.planning.devices import family_named
from tests.gfx950 import replay, shapes, stalls
from tests.gfx950.cases import Case
from tests.gfx950.emulation import compiling, poisoning_fresh_memory
from weight_tools.codec import ACTIVATIONS
from weight_tools.layouts import aiter, plain

BYTES_PER_TRIP, LARGE_WEIGHTS = 21 * 1024, 32e6  # 8 TB/s needs so much in flight on every unit
ONE_LAUNCH, MATRIX_SHARE = 0.9, 0.75
PREFILL_SHAPE = 4096, 8192, 8192
PEER_SHAPES = (16, 28672, 4096), (1, 8192, 28672), PREFILL_SHAPE

_MI355X = family_named("gfx950")
_HEAD = 256  # rows of weights at each end that hold values, at least


@dataclass
class Figures:
    kernel: str
    launches: int
    trips: int
    bytes_per_trip: int
    drains: int
    lds_writes_in_loop: int
    matrix_share: list[float] | None
    spills: int


def measure(m, n, k, activations, without=(), path=None) -> Figures:
    """Of the plan for that shape, or the best on `path`. Few tokens are checked too."""
    problem = Problem(m, n, k, activations, unavailable=frozenset(without))
    ranked = (each for each in planning.ranked(problem, _MI355X) if each.path == path)
    plan = next(ranked) if path else planning.choose(problem, _MI355X)

    def call(x, codes, scales, out):
        weight = PackedWeight(codes, scales, None, None, None)
        backends.backend_of(_MI355X).runner(problem, plan)(x, weight, out)

    return _figures(problem, plan.name + f" / {plan.split_k}" * (plan.split_k > 1), call)


def _figures(problem, name, call) -> Figures:
    m, n, k = problem.m, problem.n, problem.k
    is_checked = m <= 16
    # numpy's zeros take no memory until they are touched.
    codes = torch.from_numpy(np.zeros((padded_n(problem), padded_k(problem) // 2), np.uint8))
    scales = codes.new_zeros(plain.round_up(n, aiter.SCALE_ROW_MULTIPLE), padded_k(problem) // 32)
    x, out = torch.zeros(m, k).bfloat16(), torch.full((m, n), torch.nan).bfloat16()
    if is_checked:
        gap = max((n - 1) // _HEAD - 1, 0) * _HEAD
        case = Case(m, n - gap, k, problem.activations)
        for whole, ends in zip((codes, scales), aiter.shuffle(case.weight), strict=True):
            whole[:_HEAD], whole[_HEAD + gap :] = ends[:_HEAD], ends[_HEAD:]
        x = case.x
    with compiling() as gpu, poisoning_fresh_memory():
        gpu.sample = lambda launch: 1 if launch.is_gemm else None if is_checked else 0
        call(x, codes, scales, out)
    (gemm,) = (launch for launch in gpu.launches if stalls.working_traces(launch))
    if is_checked:
        y = torch.cat([out[:, :_HEAD], out[:, _HEAD + gap :]], 1)
        unwritten = int(y.isnan().sum())
        if unwritten == y.numel() or case.wrong(y, name.partition(":")[0]) != unwritten:
            raise ArithmeticError(f"{name} is wrong at {m} x {n} x {k}")
    share = None if is_checked else replay.matrix_share(gemm)
    spills = sum(launch.code.spills + launch.code.scratch_bytes for launch in gpu.launches)
    return Figures(
        name, len(gpu.launches), **stalls.of_gemm(gemm), matrix_share=share, spills=spills
    )


def measure_aiters_triton(checkout: Path, m: int, n: int, k: int) -> Figures:
    """Its W4A4 kernel that quantizes inside, with the config that it ships for any shape."""
    package, tables = types.ModuleType("aiter"), mock.Mock()
    package.__path__ = [str(checkout / "aiter")]
    folders = {}
    for name in "aiter.ops", "aiter.ops.triton":  # their own imports would need a GPU
        folders[name] = types.ModuleType(name)
        folders[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
    folders |= {"aiter": package, "aiter.ops.triton.utils.gemm_config_utils": tables}
    with mock.patch.dict(sys.modules, folders):
        module = importlib.import_module("aiter.ops.triton._triton_kernels.gemm.basic.gemm_a16wfp4")
    configs = checkout / "aiter/ops/triton/configs/gemm/gfx950-GEMM-A16WFP4_PRESHUFFLED.json"
    config = json.loads(configs.read_text())["any"] | {"SPLITK_BLOCK_SIZE": k, "PREQUANT": True}
    tile = [config[f"BLOCK_SIZE_{axis}"] for axis in "MNK"]

    def call(x, codes, scales, out):
        strides = k, 1, 8 * k, 1, 0, n, 1, k, 1
        grid = (triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)
        kernel = module._gemm_a16wfp4_preshuffle_kernel[grid]
        kernel(x, codes, out, scales, m, n, k // 2, *strides, **config)

    return _figures(Problem(m, n, k, "mxfp4"), "aiter's Triton:" + "x".join(map(str, tile)), call)


def peers(options) -> bool:
    rows = []
    for shape in PEER_SHAPES:
        rows += [(shape, each, measure(*shape, each, (ASM,))) for each in ACTIVATIONS]
        rows.append((shape, "bf16", measure(*shape, "bf16", (ASM, DECODE, PREFILL))))
        rows.append((shape, "mxfp4", measure(*shape, "mxfp4", (DECODE,), ASM)))
        if options.aiter and shape != PREFILL_SHAPE:
            rows.append((shape, "mxfp4", measure_aiters_triton(options.aiter, *shape)))
    _show(rows)
    return True


def decode(options) -> bool:
    layers, is_met = _layers(options), True
    for activations in options.activations or ACTIVATIONS:
        rows = []
        for n, k in sorted(set(layers))[:: options.every]:
            problem = Problem(16, n, k, activations)
            if options.all_sizes or weight_bytes(problem) > LARGE_WEIGHTS:
                sizes = options.tokens or planning.distinct_plans(problem, _MI355X).values()
                rows += [((m, n, k), activations, measure(m, n, k, activations)) for m in sizes]
        large = [row for row in rows if weight_bytes(Problem(*row[0])) > LARGE_WEIGHTS]
        worst = min(large, key=lambda row: row[2].bytes_per_trip)
        flawed = [
            row for row in rows if row[2].drains or row[2].lds_writes_in_loop or row[2].spills
        ]
        single = min(_share_of_one_launch(m, layers, activations) for m in (1, 2, 4))
        _show([worst, *flawed])
        print(
            f"{activations}: {len(rows)} kernels equal the oracle, and {len(flawed)} drain, use "
            f"LDS or spill. At least {worst[2].bytes_per_trip / 1024:.1f} KB a trip over 32 MB. "
            f"Up to 4 tokens, {single:.1%} of {len(layers)} shapes take one launch.",
            flush=True,
        )
        is_met &= worst[2].bytes_per_trip >= BYTES_PER_TRIP and not flawed and single >= ONE_LAUNCH
    return is_met


def prefill(options) -> bool:
    """At 4,096 tokens, on the target's shape and on layers with at least as many tiles as units."""
    wide = [(4096, n, k) for n, k in sorted(set(_layers(options))) if n >= 4096 and k >= 2048]
    rows = [
        (shape, each, measure(*shape, each, (ASM,)))
        for shape in (PREFILL_SHAPE, *wide[:: options.every])
        for each in options.activations or ACTIVATIONS
    ]
    _show(rows)
    return all(min(row[2].matrix_share) >= MATRIX_SHARE and not row[2].spills for row in rows)


def _layers(options):
    return shapes.OTHER_LAYERS if options.other_models else shapes.LAYERS


def _share_of_one_launch(m, layers, activations) -> float:
    plans = [planning.choose(Problem(m, n, k, activations), _MI355X) for n, k in layers]
    return sum(p.split_k == 1 and (p.fused or activations == "bf16") for p in plans) / len(plans)


def _show(rows) -> None:
    headings = "M, N, K", "activations", "kernel", "launches", "trips", "KB a trip", "drains"
    table = Table(*headings, "LDS writes", "matrix share", "spills", box=None)
    for shape, activations, each in rows:
        share = each.matrix_share and "{:.0%} to {:.0%}".format(*each.matrix_share)
        counts = each.launches, each.trips, f"{each.bytes_per_trip / 1024:.1f}", each.drains
        cells = shape, activations, each.kernel, *counts, each.lds_writes_in_loop, share or ""
        table.add_row(*map(str, (*cells, each.spills)))
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("peers", "decode", "prefill"))
    parser.add_argument(
        "--aiter", type=Path, help="a checkout of ROCm/aiter, for its Triton kernel"
    )
    parser.add_argument("--other-models", action="store_true", help="not the 128 usual shapes")
    parser.add_argument("--activations", choices=ACTIVATIONS, action="append")
    parser.add_argument("--tokens", type=int, action="append", help="default: every plan up to 16")
    parser.add_argument("--all-sizes", action="store_true", help="weights under 32 MB too")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth shape")
    options = parser.parse_args()
    print(f"Triton {triton.__version__}")
    sys.exit(not {"peers": peers, "decode": decode, "prefill": prefill}[options.what](options))


if __name__ == "__main__":
    main()
