"""The CPU: the native kernel where it can be built, and plain torch elsewhere."""

from functools import cache

import torch
from torch import Tensor

from mxfp4_linear import reference
from mxfp4_linear.backends.base import Backend, Runner
from mxfp4_linear.kernels import cpu as native
from mxfp4_linear.notices import warn_once
from mxfp4_linear.packed import PackedWeight
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.cpu import NATIVE
from weight_tools.codec import dequantize
from weight_tools.layouts import cpu as layout
from weight_tools.layouts.plain import round_up

_SLOW_TILE_WEIGHTS = 1 << 20


class CpuBackend(Backend):
    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        return _unavailable(torch.backends.cpu.get_cpu_capability())

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        return dequantize(layout.unshuffle(codes, scales, n, k))

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        return _native_runner(problem) if plan.path == NATIVE else self._torch_runner(problem)

    def _torch_runner(self, problem: Problem) -> Runner:
        """Dequantizes a tile at a time, so that the weight never exists in full."""
        tile_n = round_up(1 + _SLOW_TILE_WEIGHTS // problem.k, layout.PANEL)
        tile_m = 1 if problem.batch_invariant else problem.m

        def run(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
            codes, scales, bias, transform, _ = weight
            x, out = x.view(problem.m, -1), out.view(problem.m, -1)
            rounded = [
                reference.round_activations(rows, problem.activations, transform)
                for rows in x.split(tile_m)
            ]
            for start in range(0, problem.n, tile_n):
                stop = min(start + tile_n, problem.n)
                panels = slice(start // layout.PANEL, (start + tile_n) // layout.PANEL)
                tile = self.dequantize(codes[panels], scales[panels], stop - start, problem.k)
                tile_bias = None if bias is None else bias[start:stop]
                for rows, out_rows in zip(rounded, out.split(tile_m), strict=True):
                    out_rows[:, start:stop] = reference.linear(rows, tile, tile_bias)

        return run


@cache
def _unavailable(instruction_set: str) -> frozenset[str]:
    try:
        native.load(instruction_set)
    except native.Unavailable as reason:
        warn_once(f"taking the slow path on this CPU, without the native kernel: {reason}")
        return frozenset({NATIVE})
    return frozenset()


def _native_runner(problem: Problem) -> Runner:
    gemm = native.load(torch.backends.cpu.get_cpu_capability()).mxfp4_gemm
    m, n, k, block = problem.m, problem.n, problem.k, problem.transform_block
    rounding = native.ROUNDINGS[problem.activations]

    def run(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        codes, scales, bias, transform, _ = weight
        operands = x.new_empty(m * round_up(k, native.CHUNK_STEPS), dtype=torch.float32)
        arguments = native.Gemm(
            x=x.data_ptr(), codes=codes.data_ptr(), scales=scales.data_ptr(), out=out.data_ptr(),
            operands=operands.data_ptr(), m=m, n=n, k=k, dtype=native.DTYPES[x.dtype],
            rounding=rounding, threads=torch.get_num_threads(),
        )  # fmt: skip
        if bias is not None:
            bias = (bias if bias.dtype in native.DTYPES else bias.float()).contiguous()
            arguments.bias, arguments.bias_dtype = bias.data_ptr(), native.DTYPES[bias.dtype]
        if transform is not None:
            transform = transform.float().contiguous()
            arguments.matrices, arguments.transform_block = transform.data_ptr(), block
            arguments.matrix_stride = block * block if transform.dim() == 3 else 0
        if gemm(arguments):
            warn_once(
                "products near 2^-126 and extreme weight scales are beyond the CPU's bf16 "
                "instructions, so such calls are repeated in fp32"
            )

    return run


BACKEND = CpuBackend()
