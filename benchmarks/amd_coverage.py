"""How many of the kernels that a model can reach on an AMD GPU run under a check at warm-up.

    python -m benchmarks.amd_coverage [MODEL ...] [--device mi300x]

The real warm-up and then traffic of up to 8,192 tokens go through the emulated driver. A kernel is
told by Triton's own key for it, and none is compiled or run. It exits with 1 if any is missed.
"""

import argparse
import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from benchmarks.verifying import MAX_TOKENS, MODELS, TOP_K, WIDTH, Block
from mxfp4_linear.backends.probes import experts, linear
from mxfp4_linear.ops import experts as experts_op
from mxfp4_linear.ops import fused
from mxfp4_linear.ops import linear as linear_op
from tests.gfx950.emulation import emulated
from tests.gfx950.report import emulated_family
from weight_tools.codec import ACTIVATIONS

TOKENS = sorted({*range(1, 65), *(m + i for m in range(64, MAX_TOKENS, 32) for i in (0, 1))})
_CHECKS = (
    (linear.LinearProbe, "fault"),
    (linear.LinearProbe, "producer_fault"),
    (experts.ExpertsProbe, "fault"),
)


def coverage(
    name: str, activations: str, is_fitted: bool = False, arch: str = "gfx950", tokens=TOKENS
) -> tuple[set[Hashable], set[Hashable]]:
    """The kernels that traffic reaches, and those that were checked before it."""
    with _recording(arch) as (launched, checked):
        block = Block(MODELS[name], activations, "cpu", is_fitted)
        block.warm_up()
        before_traffic = set(checked)
        launched.clear()
        for m in tokens:
            _forward(block, m)
    return set(launched), before_traffic


def _forward(block: Block, m: int) -> None:
    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    for weight in block.linears:
        k, flat = weight.spec.k, weight.flatten()
        linear_op.linear(empty(m, k), weight)
        fused.linear(empty(m, 2 * k), None, None, None, 0.0, fused.SILU_MUL, *flat)
        for residual in None, empty(m, k):
            fused.linear(empty(m, k), residual, empty(k), None, 1e-5, "rms_norm", *flat)
    for layer in block.experts:
        route = empty(m, TOP_K, dtype=torch.int32), empty(m, TOP_K, dtype=torch.float32)
        experts_op.experts(empty(m, WIDTH), *route, layer)


@contextmanager
def _recording(arch: str) -> Iterator[tuple[list[Hashable], list[Hashable]]]:
    """Every kernel that is launched, and those among them whose result a probe would judge."""
    launched, checked = [], []

    def note_new(function, key, *rest):
        launched.append((function.__name__, key))

    def note_compiled(launch):  # aiter's, and any that this process already has
        launched.append((launch.name, id(launch.code)))
        return 0

    def note_checked(fill, m, expected, *slack):
        start = len(launched)
        fill(expected.new_empty(m, expected.shape[1]))
        checked.extend(launched[start:])

    def passing(check):
        return lambda *arguments: check(*arguments) and None

    with emulated(arch, tamper=lambda launch: launch.code) as gpu, ExitStack() as stack:
        torch._C._set_deterministic_algorithms(False)  # so that large tensors are never touched
        gpu.sample = note_compiled
        stack.enter_context(mock.patch.object(JITFunction, "_do_compile", note_new))
        for module in linear, experts:
            stack.enter_context(mock.patch.object(module, "fault_of", note_checked))
        for probe, method in _CHECKS:
            stack.enter_context(mock.patch.object(probe, method, passing(getattr(probe, method))))
        yield launched, checked


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device", default="mi355x")
    options, is_met = parser.parse_args(), True
    for name in options.models or MODELS:
        settings = [(each, False) for each in ACTIVATIONS]
        for activations, is_fitted in settings + [("mxfp4", True)] * (not MODELS[name].experts):
            reached, checked = coverage(
                name, activations, is_fitted, emulated_family(options.device).name
            )
            label = f"{name}, {activations}{', fitted transforms' * is_fitted}"
            print(f"{label}: {len(reached & checked)} of {len(reached)}", flush=True)
            for kernel in reached - checked:
                print(f"    missed: {kernel}")
            is_met &= reached <= checked
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
