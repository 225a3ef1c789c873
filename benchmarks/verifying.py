"""What verifying the kernels adds to a server's start, on this GPU.

    python -m benchmarks.verifying [MODEL ...] [--activations A]

Each model starts twice in a process of its own. First every kernel is compiled and run on zeros,
as a warm-up that verifies nothing must. Then the real warm-up is timed: all of it counts as added.
It exits with 1 if that takes over 5 s, or if a kernel is found wrong.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch

from mxfp4_linear import backends
from mxfp4_linear.backends import withheld
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight
from mxfp4_linear.ops import calls, fused, packing, verifying, warming
from mxfp4_linear.reference.nonlinearity import Nonlinearity
from tests.gfx950 import shapes
from weight_tools.codec import ACTIVATIONS, BLOCK, MXFP4Tensor

MAX_TOKENS, MOST_SECONDS = 8192, 5


class Model(NamedTuple):
    """On one rank. Only gpt-oss has experts, and it has biases throughout."""

    linears: list[tuple[int, int]]
    experts: int = 0


_GPT_OSS = [(5120, 2880), (2880, 4096)]
TOP_K, WIDTH = 4, 2880  # of its experts
MODELS = {
    "llama-8b": Model(shapes.layers_of(*shapes.MODELS["llama-3.1-8b"], 1)),
    "llama-70b-on-8": Model(shapes.layers_of(*shapes.MODELS["llama-3.3-70b"], 8)),
    "gpt-oss-20b": Model(_GPT_OSS, 32),
    "gpt-oss-120b": Model(_GPT_OSS, 128),
}


class Block:
    """One of a model's blocks, with weights of zero. The others have the same kernels."""

    def __init__(self, model: Model, activations: str, device: str, is_fitted: bool = False):
        def weight(*shape: int) -> MXFP4Tensor:
            codes = torch.zeros(*shape[:-1], shape[-1] // 2, dtype=torch.uint8, device=device)
            scales = codes.new_full((*shape[:-1], shape[-1] // BLOCK), 127)
            return MXFP4Tensor(codes, scales, torch.Size(shape))

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.bfloat16, device=device)

        self.linears: list[PackedWeight] = [
            packing.pack(weight(n, k), activations)._replace(
                bias=zeros(n) if model.experts else None,
                transform=zeros(k // BLOCK, BLOCK, BLOCK) if is_fitted else None,
            )
            for n, k in model.linears
        ]
        self.experts: list[PackedExperts] = []
        if count := model.experts:
            stacks = weight(count, 2 * WIDTH, WIDTH), weight(count, WIDTH, WIDTH)
            packed = packing.pack_experts(*stacks, Nonlinearity.named("swiglu_oai"), activations)
            up = packed.up._replace(bias=zeros(count, 2 * WIDTH))
            down = packed.down._replace(bias=zeros(count, WIDTH))
            self.experts.append(packed._replace(up=up, down=down))

    def warm_up(self) -> None:
        warming.warm_up(self.linears, torch.bfloat16, MAX_TOKENS, producers=True)
        warming.warm_up_experts(self.experts, torch.bfloat16, MAX_TOKENS, TOP_K)


def _seconds(block: Block) -> float:
    start = time.perf_counter()
    block.warm_up()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.inference_mode()
def _start(name: str, activations: str) -> bool:
    block, compile_only = Block(MODELS[name], activations, "cuda"), warming._compile

    def compile_and_run(launches):
        compile_only(launches)
        for call in launches:
            call()

    with (
        mock.patch.object(warming, "_compile", compile_and_run),
        mock.patch.object(verifying, "verify"),
        mock.patch.object(fused, "producer_fault", return_value=None),
    ):
        unverified = _seconds(block)
    calls.forget()
    torch.cuda.reset_peak_memory_stats()
    before, added = torch.cuda.memory_allocated(), _seconds(block)
    memory = (torch.cuda.max_memory_allocated() - before) / 2**30
    device = block.linears[0].codes.device
    wrong = backends.backend_of(backends.detect(device)).failed_checks(device, activations)
    print(
        f"{name}, {activations}: compiling and running took {unverified:.1f} s. Verifying adds "
        f"{added:.2f} s and briefly {memory:.2f} GiB for {len(withheld.findings.right)} checks. "
        f"Found wrong: {', '.join(sorted(wrong)) or 'nothing'}",
        flush=True,
    )
    return added < MOST_SECONDS and not wrong


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--activations", choices=ACTIVATIONS, default="bf16")
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), flush=True)
    names, context = options.models or [*MODELS], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        sys.exit(not all([*pool.map(_start, names, [options.activations] * len(names))]))


if __name__ == "__main__":
    main()
