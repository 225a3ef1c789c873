"""The two yardsticks: the unquantized product, and only reading the packed weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.tools.experts_workload import Batch
from mxfp4_linear.tools.peers import ExpertsRun, Variant
from weight_tools.codec import MXFP4Tensor, dequantize


def bf16(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    yield Variant((dequantize(weight, x.dtype),), lambda w: x @ w[0].T)


def read_floor(x: Tensor, weight: MXFP4Tensor) -> Iterator[Variant]:
    packed = torch.cat((weight.codes.flatten(), weight.scales.flatten()))
    words = packed[: len(packed) // 4 * 4].view(torch.int32)
    if backends.detect(x.device).name == "cpu":
        yield Variant((words,), lambda w: w[0].max().float())
        return
    for block in 1024, 4096, 8192:
        yield Variant((words,), partial(lambda block, w: _read(w[0], None, block), block))


def experts_bf16(up: MXFP4Tensor, down: MXFP4Tensor) -> ExpertsRun:
    """A loop over the experts that have tokens, as transformers runs it."""
    first, second = dequantize(up, torch.bfloat16), dequantize(down, torch.bfloat16)

    def run(x: Tensor, batch: Batch) -> Tensor:
        y = torch.zeros_like(x)
        for expert in batch.reached.tolist():
            tokens, slots = torch.where(batch.ids == expert)
            gate, other = (x[tokens] @ first[expert].T).chunk(2, dim=1)
            rows = (torch.nn.functional.silu(gate) * other) @ second[expert].T
            y.index_add_(0, tokens, (rows * batch.weights[tokens, slots, None]).to(x.dtype))
        return y

    return run


def experts_read_floor(up: MXFP4Tensor, down: MXFP4Tensor) -> ExpertsRun:
    """Reads only the experts that have tokens, in one launch."""
    packed = torch.cat([t.flatten(1) for q in (up, down) for t in (q.codes, q.scales)], dim=1)
    words = packed[:, : packed.shape[1] // 4 * 4].contiguous().view(torch.int32)
    if backends.detect(words.device).name == "cpu":
        return lambda x, batch: torch.stack([words[i].max() for i in batch.reached]).float()
    return lambda x, batch: _read(words, batch.reached, 4096)


def _read(words: Tensor, rows: Tensor | None, block: int) -> Tensor:
    from mxfp4_linear.backends.steps import launch_options  # these two import Triton
    from mxfp4_linear.kernels.read_floor import read_kernel

    count, options = words.shape[-1], launch_options(backends.detect(words.device).name == "sm90")
    grid = -(-count // block), 1 if rows is None else len(rows)
    sums = words.new_empty(grid, dtype=torch.float32)
    read_kernel[grid](words, rows, sums, count, block, **options)
    return sums
