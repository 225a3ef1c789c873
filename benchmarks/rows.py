"""The row kernels against a copy, and fused producers against their parts, on one GPU.

    python benchmarks/rows.py

All are bf16 at 8192 x 8192, replayed from CUDA graphs. Exits with 1 if a target is missed.
"""

import sys
from functools import partial

import torch

from mxfp4_linear import rows
from mxfp4_linear.backends import rows as launches
from mxfp4_linear.backends import steps
from mxfp4_linear.planning import Problem
from mxfp4_linear.tools.timing import Replay, cold_copies
from weight_tools.transforms import hadamard

SIZE, EPS = 8192, 1e-5
BANDWIDTH_TARGET, FUSION_TARGET = 0.85, 1.4


def main() -> bool:
    x = torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
    residual, weight, inputs = torch.randn_like(x), x[0].clone(), cold_copies(x, x.nbytes, x.device)

    def microseconds(run):
        return Replay(run, inputs, least_calls=8, back_to_back=True).microseconds()

    copy_rate = 2 * x.nbytes / microseconds(torch.clone)
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy_rate / 1e6:.2f} TB/s")
    reductions = rows.sum, rows.min, rows.max, rows.argmin, rows.argmax
    # name -> the kernel, and how many tensors it reads or writes
    kernels = {f.__name__: (f, 1) for f in reductions} | {
        "softmax": (rows.softmax, 2),
        "rms_norm": (partial(rows.rms_norm, weight=weight), 2),
        "layer_norm": (partial(rows.layer_norm, weight=weight, bias=weight), 2),
    }
    down_columns = {f"{f.__name__}, dim 0": (partial(f, dim=0), 1) for f in reductions[:3:2]}
    met = True
    for name, (run, tensors) in (kernels | down_columns).items():
        time = microseconds(run)
        share = tensors * x.nbytes / time / copy_rate
        met &= share >= BANDWIDTH_TARGET or name in down_columns
        print(f"{name:<16}{time:7.1f} us  {share:.0%} of a copy's bandwidth")

    for kind, other, transform in (
        ("rms_norm", None, None),
        ("layer_norm", None, None),
        ("rms_norm", residual, None),
        ("rms_norm", None, hadamard().cuda()),
    ):
        apart, fused = ways_to_produce(kind, other, weight, transform)
        # A norm's sums may run in another order, and so flip a rare rounding.
        if (equal := (apart(x) == fused(x)).float().mean().item()) < 0.9999:
            print(f"WRONG: only {equal:.2%} of the fused {kind}'s values are those of its parts")
            met = False
        times = microseconds(apart), microseconds(fused)
        met &= times[0] / times[1] >= FUSION_TARGET or transform is not None
        name = (
            kind + " with residual" * (other is not None) + ", Hadamard" * (transform is not None)
        )
        print(f"{name}: {times[0]:.1f} us apart, {times[1]:.1f} fused: {times[0] / times[1]:.2f}x")
    return met


def ways_to_produce(kind, residual, weight, transform):
    """The norm and then the layer's own quantizer; and the fused producer."""
    problem = Problem(SIZE, SIZE, SIZE, "mxfp4", transform_block=0 if transform is None else 32)
    quantize = steps.stager(problem)
    produce = launches.producer(problem, steps.bf16_feed(problem, None), kind, EPS, False)

    def apart(x):
        normed, _ = launches.map_rows(x, 1, kind, residual, weight, None, EPS)
        return quantize(normed, transform)

    def fused(x):
        y, summed = torch.empty_like(x), None if residual is None else torch.empty_like(x)
        produce(x, residual, weight, None, summed, transform, y, None)
        return y

    return apart, fused


if __name__ == "__main__":
    sys.exit(not main())
