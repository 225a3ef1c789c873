"""The layer against torch's bf16 linear on the CPU, in one run: python benchmarks/cpu.py

The two take turns, and each cycles through 256 MiB of weights or more, so that none stay in cache.
Exits with 1 if a target is missed.
"""

import copy
import statistics
import sys
import time

import torch

from mxfp4_linear import MXFP4Linear

N, K = 14336, 4096
COLD_BYTES = 256 << 20
TARGETS = {1: 2.5, 8: None, 64: None, 512: 0.8}  # least speed-up for each M


def seconds_per_call(layers: list[torch.nn.Module], x: torch.Tensor) -> float:
    start = time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - start) / len(layers)


@torch.inference_mode()
def main() -> bool:
    dense = torch.nn.Linear(K, N, bias=False, dtype=torch.bfloat16)
    ours = MXFP4Linear.from_linear(dense, activations="bf16")
    dense.weight.copy_(ours.dequantize())
    contenders = [
        [copy.deepcopy(layer) for _ in range(-(-COLD_BYTES // size))]
        for layer, size in ((dense, dense.weight.nbytes), (ours, ours.codes.nbytes))
    ]
    print(f"N={N} K={K}, {torch.get_num_threads()} threads, median of 7")
    met = True
    for m, target in TARGETS.items():
        x = torch.randn(m, K, dtype=torch.bfloat16)
        torch.testing.assert_close(ours(x), dense(x), atol=1e-4, rtol=2**-7)
        rounds = [[seconds_per_call(layers, x) for layers in contenders] for _ in range(7)]
        torch_time, our_time = map(statistics.median, zip(*rounds, strict=True))
        speed_up = torch_time / our_time
        met &= speed_up >= (target or 0)
        print(
            f"M={m:<4} torch bf16 {torch_time * 1e3:7.2f} ms, MXFP4 {our_time * 1e3:7.2f} ms: "
            f"{speed_up:.2f}x" + (f" (target {target}x)" if target else "")
        )
    return met


if __name__ == "__main__":
    sys.exit(not main())
