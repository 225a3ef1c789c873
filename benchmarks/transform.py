"""What block transforms cost on a Hopper GPU: alone, fused with quantization, and in a layer."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear import block_transform, reference
from mxfp4_linear.backends import steps
from mxfp4_linear.planning import Problem
from mxfp4_linear.tools.timing import Replay, cold_copies
from mxfp4_linear.tools.workload import Workload

SIZE, BLOCK, TURNS = 4096, 32, 5
DEVICE = torch.device("cuda")


def compare(*contenders: tuple[Callable[[Any], Tensor], Sequence[Any]]) -> list[float]:
    """Median microseconds of each, timed in turns."""
    replays = [Replay(run, copies, back_to_back=True) for run, copies in contenders]
    turns = [[replay.microseconds() for replay in replays] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def quantizer(matrices: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The kernel that a W4A4 layer runs before its GEMM, with the GEMM left out."""
    problem = Problem(SIZE, SIZE, SIZE, "mxfp4", transform_block=0 if matrices is None else BLOCK)
    stage = steps.stager(problem, many_tokens=True)
    return lambda x: stage(x, matrices)


def kernels(name: str, matrices: Tensor) -> None:
    # Multiples of 1/16 make the sums exact, so that the results can be compared bit for bit.
    x = (torch.randn(SIZE, SIZE, device=DEVICE) * 16).round().bfloat16() / 16
    fused, plain = quantizer(matrices), quantizer(None)
    runs = torch.clone, lambda x: block_transform(x, matrices), fused
    runs += (lambda x: plain(block_transform(x, matrices)),)
    expected = reference.round_activations(x, "mxfp4", matrices).bfloat16()
    assert all(torch.equal(run(x), expected) for run in runs[2:])
    copies = cold_copies(x, x.nbytes, DEVICE)
    copy, alone, together, apart = compare(*((run, copies) for run in runs))
    print(f"{name}: block_transform {alone:.1f} us, {copy / alone:.0%} of a copy's bandwidth;")
    print(f"  with quantization {together:.1f} us fused, {apart / together:.2f} times apart")


def layers(activations: str) -> None:
    contenders = []
    for block in 0, BLOCK:
        tokens = Workload(SIZE, SIZE, DEVICE, activations, transform_block=block).tokens(16)
        layer = tokens.workload.layer
        tokens.check(layer(tokens.x))
        copies = cold_copies(layer, layer.codes.nbytes, DEVICE)
        contenders.append((lambda each, x=tokens.x: each(x), copies))
    plain, transformed = compare(*contenders)
    print(
        f"layer at M=16, {activations} activations: {plain:.2f} us, and {transformed:.2f} us "
        f"({transformed / plain - 1:+.0%}) with a matrix for each block"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    per_block = (torch.randint(-2, 3, (SIZE // BLOCK, BLOCK, BLOCK), device=DEVICE) / 8).bfloat16()
    kernels("one matrix", per_block[0])
    kernels("a matrix for each block", per_block)
    for each in "mxfp4", "mxfp8", "bf16":
        layers(each)
