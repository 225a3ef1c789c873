"""The CPU: the native kernel where it can be built, and plain torch elsewhere."""

import ctypes
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mxfp4_linear import reference
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Runner
from mxfp4_linear.backends.packed import PackedExperts, PackedWeight, Route
from mxfp4_linear.kernels import cpu as native
from mxfp4_linear.notices import info_once, warn_once
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.cpu import NATIVE
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.reference.nonlinearity import gate_first
from weight_tools.codec import NAN_SCALE, MXFP4Tensor, dequantize, nonzero_blocks
from weight_tools.layouts import cpu as layout
from weight_tools.layouts.plain import round_up

_SLOW_TILE_WEIGHTS = 1 << 20


class CpuBackend(Backend):
    def slowdown(self, q: MXFP4Tensor) -> str | None:
        if _unavailable(torch.backends.cpu.get_cpu_capability()) or not _has_extreme_scales(q):
            return None
        bounds = f"{native.MIN_UNIT_SCALE} to {native.MAX_UNIT_SCALE}"
        return f"it has a scale byte outside {bounds}, on a block that is not all zeros"

    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        return _unavailable(torch.backends.cpu.get_cpu_capability())

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        return dequantize(layout.unshuffle(codes, scales, n, k))

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        return _native_runner(problem) if plan.path == NATIVE else self._torch_runner(problem)

    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        return (_native_experts if plan.path == NATIVE else _torch_experts)(problem)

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


def _has_extreme_scales(q: MXFP4Tensor) -> bool:
    """Looks at one matrix at a time, to keep temporaries small."""
    stacks = (t if t.dim() == 3 else t[None] for t in (q.codes, q.scales))
    for codes, scales in zip(*stacks, strict=True):
        extreme = (scales < native.MIN_UNIT_SCALE) | (scales > native.MAX_UNIT_SCALE)
        if extreme.any() and (extreme & nonzero_blocks(codes) | (scales == NAN_SCALE)).any():
            return True
    return False


def _library() -> ctypes.CDLL:
    return native.load(torch.backends.cpu.get_cpu_capability())


def _native_runner(problem: Problem) -> Runner:
    gemm = _library().mxfp4_gemm

    def run(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        _note_detours(gemm(_gemm_arguments(problem, x, weight, out)))

    return run


def _native_experts(problem: ExpertsProblem) -> ExpertsRunner:
    run_all, projections = _library().mxfp4_experts, (problem.up, problem.down)
    dense = [replace(projection.dense, m=problem.pairs) for projection in projections]

    def run(x: Tensor, route: Route, experts: PackedExperts, out: Tensor) -> None:
        ids, expert_map = (
            route.ids.long(),
            None if route.expert_map is None else route.expert_map.long(),
        )
        weights = None if problem.weights_on_input else route.weights.float()
        if problem.weights_on_input:
            x = (x * route.weights.float()).to(x.dtype)
        inner, rows = (x.new_empty(problem.pairs, each.features) for each in projections)
        up = _gemm_arguments(dense[0], x, experts.up, inner)
        down = _gemm_arguments(dense[1], inner, experts.down, rows)
        for gemm, projection in zip((up, down), projections, strict=True):
            name, gemm.alpha, gemm.beta, gemm.limit = projection.nonlinearity
            gemm.kind, gemm.features = native.KINDS[name], projection.features
            gemm.pairs_per_row = projection.pairs_per_row
        scratch = ids.new_empty(problem.routing.experts + 4 * problem.pairs)
        addresses = (
            t if t is None else t.data_ptr() for t in (ids, expert_map, weights, out, scratch)
        )
        _note_detours(run_all(up, down, native.Route(*addresses, problem.m, *problem.routing)))

    return run


def _torch_experts(problem: ExpertsProblem) -> ExpertsRunner:
    """Dequantizes one expert at a time."""
    tile_m = 1 if problem.batch_invariant else problem.m

    def product(weight: PackedWeight, is_gated: bool) -> reference.Product:
        def weight_of(expert: int) -> Tensor:
            codes, scales, spec = (
                weight.codes[expert, None],
                weight.scales[expert, None],
                weight.spec,
            )
            values = dequantize(layout.unshuffle(codes, scales, spec.n, spec.k))
            return (gate_first(values, problem.intermediate) if is_gated else values)[0]

        return reference.stack_product(
            weight_of, weight.bias, problem.activations, weight.transform
        )

    def run(x: Tensor, route: Route, experts: PackedExperts, out: Tensor) -> None:
        products = product(experts.up, problem.nonlinearity.is_gated), product(experts.down, False)
        places = reference.experts_here(route.ids, problem.routing.experts, route.expert_map)
        tiles = (t.view(problem.m, -1).split(tile_m) for t in (x, places, route.weights, out))
        options = products, problem.nonlinearity, problem.weights_on_input
        for rows, own_places, weights, out_rows in zip(*tiles, strict=True):
            out_rows.copy_(reference.experts(rows, own_places, weights, *options))

    return run


def _gemm_arguments(problem: Problem, x: Tensor, weight: PackedWeight, out: Tensor) -> native.Gemm:
    codes, scales, bias, transform, _ = weight
    m, n, k, block = problem.m, problem.n, problem.k, problem.transform_block
    operands = x.new_empty(m * round_up(k, native.CHUNK_STEPS), dtype=torch.float32)
    arguments = native.Gemm(
        x=x.data_ptr(),
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        out=out.data_ptr(),
        operands=operands.data_ptr(),
        m=m,
        n=n,
        k=k,
        dtype=native.DTYPES[x.dtype],
        rounding=native.ROUNDINGS[problem.activations],
        threads=torch.get_num_threads(),
    )
    if bias is not None:
        bias = (bias if bias.dtype in native.DTYPES else bias.float()).contiguous()
        arguments.bias, arguments.bias_dtype = bias.data_ptr(), native.DTYPES[bias.dtype]
    if transform is not None:
        transform = transform.float().contiguous()
        arguments.matrices, arguments.transform_block = transform.data_ptr(), block
        arguments.matrix_stride = block * block if transform.dim() == 3 else 0
    arguments.keeps_alive = operands, bias, transform
    return arguments


def _note_detours(detours: int) -> None:
    if detours & native.REPEATED:
        warn_once(
            "products near 2^-126 and extreme weight scales are beyond the CPU's bf16 "
            "instructions, so such calls are repeated in fp32"
        )
    if detours & native.TILED:
        info_once(
            "sums that are not finite, products near 2^-126 and extreme weight scales are beyond "
            "the CPU's loop for few rows, so such calls take the slower loop for many"
        )


BACKEND = CpuBackend()
