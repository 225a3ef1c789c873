"""NVIDIA Hopper: weights are decoded in registers, on their way to the tensor cores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4_linear.backends import e4m3, experts, hopper_experts, shortcuts, steps
from mxfp4_linear.backends.base import Backend, ExpertsRunner, Feed, Runner
from mxfp4_linear.backends.launch import Kernel, multiprocessors
from mxfp4_linear.backends.memory import allocator
from mxfp4_linear.backends.packed import LayerSpec
from mxfp4_linear.backends.tma import Tiling
from mxfp4_linear.kernels.hopper.dealing import MARK_FLOATS, Grid
from mxfp4_linear.kernels.hopper.decode import decode_kernel
from mxfp4_linear.kernels.hopper.pipeline import pipeline_kernel
from mxfp4_linear.kernels.hopper.stream import stream_kernel
from mxfp4_linear.kernels.hopper.weights import read_hopper_tile
from mxfp4_linear.notices import info_once
from mxfp4_linear.planning import Plan, Problem
from mxfp4_linear.planning.experts_problem import ExpertsPlan, ExpertsProblem
from mxfp4_linear.planning.hopper import dealing, tiles
from mxfp4_linear.planning.problem import ceil_div, power_of_two
from mxfp4_linear.planning.staging import bf16_terms, e4m3_width, needs_staging, staged_width
from weight_tools.codec import MXFP4Tensor
from weight_tools.layouts import hopper as hopper_layout


class HopperBackend(Backend):
    def refusal(self, q: MXFP4Tensor) -> str | None:
        if hopper_layout.decodes_exactly(q):
            return None
        return "its scales span more than 2^128, which Hopper's decoder cannot hold exactly"

    def unfit_path(self, scales: Tensor, spec: LayerSpec) -> tuple[str, str] | None:
        if spec.activations == "bf16" or hopper_layout.fits_e4m3(scales, spec.n):
            return None
        return tiles.FP8, "a row of it is not exact in E4M3 under one scale"

    def unavailable(self, device: torch.device, activations: str) -> frozenset[str]:
        withheld = super().unavailable(device, activations)
        if activations == "bf16" or shortcuts.is_tested(torch):
            return withheld
        info_once(f"{tiles.EXPANDED} is left out, as it needs a torch release that has been tested")
        return withheld | {tiles.EXPANDED}

    def dequantize(self, codes: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
        out = codes.new_empty(n, k, dtype=torch.float32)
        steps.dequantizer(read_hopper_tile, n, k)(codes, scales, out)
        return out

    def runner(self, problem: Problem, plan: Plan) -> Runner:
        gemm = _gemm(problem, plan, starts_early=needs_staging(problem))
        if plan.path not in tiles.ON_FP8_CORES:
            return steps.staging_to_bf16(problem, gemm, pdl=True, many_tokens=plan.block_m >= 96)
        stage = e4m3.stager(problem)
        return lambda x, w, out: gemm(stage(x, w.transform), w.codes, w.scales, w.bias, out)

    def experts_runner(self, problem: ExpertsProblem, plan: ExpertsPlan) -> ExpertsRunner:
        return experts.runner(problem, plan, hopper_experts.projector, pdl=True)

    def feed(self, problem: Problem, plan: Plan) -> Feed:
        gemm = _gemm(problem, plan, starts_early=True)
        if plan.path in tiles.ON_FP8_CORES:
            return e4m3.feed(problem, gemm)
        return steps.bf16_feed(problem, gemm, pdl=True)


class _Start(NamedTuple):
    is_early: bool
    prefetch: int  # tiles of each strip


def _gemm(problem: Problem, plan: Plan, starts_early: bool) -> steps.Gemm:
    """After a kernel of ours it starts early, and fetches weights while it waits.

    After any other, a dependent launch takes up to 0.5 us longer, unless a sum of splits follows.
    """
    if plan.path == tiles.EXPANDED:
        return e4m3.expanding_gemm(problem, plan)
    prefetch = tiles.prefetch(problem, plan) if starts_early else 0
    start = _Start(starts_early or plan.split_k > 1, prefetch)
    launch = {tiles.DECODE: _decode_gemm, tiles.STREAM: _streaming_gemm}.get(plan.path, _pipeline)
    return steps.summing_splits(problem, plan, launch(problem, plan, start), pdl=True)


def _decode_gemm(problem: Problem, plan: Plan, start: _Start) -> steps.Gemm:
    return Kernel(
        decode_kernel,
        (ceil_div(problem.m, plan.block_m), ceil_div(problem.n, plan.block_n) * plan.split_k),
        (),
        start.is_early,
        M=problem.m,
        prefetch=start.prefetch,
        launch_pdl=True,
        GRID=_grid(problem, plan),
        WIDTH=staged_width(problem),
        TERMS=bf16_terms(problem),
        BK=plan.block_k,
        AHEAD=tiles.first_wave(problem, plan),
        num_warps=plan.warps,
    )


def _streaming_gemm(problem: Problem, plan: Plan, start: _Start) -> steps.Gemm:
    share_strips, step_tiles = plan.block_n // 16, tiles.step_width(plan) // 64
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    x = _halves(problem, plan, plan.block_m)
    x_shape, x_block = (k_tiles, *x.shape[:2], 64), (step_tiles, *x.block[:2], 64)
    tilings = (
        x._replace(shape=x_shape, block=x_block, strides=(64, *x.strides)),
        Tiling(torch.int32, (strips, k_tiles, 128), (1, step_tiles, 128)),
        Tiling(torch.int32, (strips, k_tiles * 8), (power_of_two(share_strips), step_tiles * 8)),
    )
    kernel = Kernel(
        stream_kernel,
        (min(tiles.programs(problem, plan), multiprocessors()),),
        tilings,
        start.is_early,
        GRID=_grid(problem, plan),
        SHARES=tiles.shares(problem, plan),
        M=problem.m,
        prefetch=start.prefetch,
        launch_pdl=True,
        **_ring_options(problem, plan),
    )
    return lambda x, codes, scales, bias, y: kernel(x, codes, scales, codes, scales, bias, y)


def _pipeline(problem: Problem, plan: Plan, start: _Start) -> steps.Gemm:
    groups, is_fp8 = tiles.groups(plan), plan.path == tiles.FP8
    deal = dealing.deal(problem, plan, multiprocessors())
    kernel = Kernel(
        pipeline_kernel,
        (deal.programs,),
        _pipeline_tilings(problem, plan),
        start.is_early,
        M=problem.m,
        dealt=deal.tiles,
        dealers=deal.dealers,
        prefetch=start.prefetch,
        launch_pdl=True,
        GRID=_grid(problem, plan),
        TERMS=bf16_terms(problem),
        GROUPS=groups,
        PARTS=tiles.parts(plan),
        **_ring_options(problem, plan),
    )
    scratch_words = deal.dealers * (groups * MARK_FLOATS.value + plan.block_m * plan.block_n)
    new_scratch = allocator((scratch_words,), torch.int32)
    may_deal, has_layers = dealing.applies(problem, plan), len(tiles.layers(plan)) > 1
    sends = tiles.stores_by_tma(problem, plan)

    def gemm(x: Any, codes: Tensor, scales: Tensor, bias: Tensor | None, y: Tensor) -> None:
        values, x_scales = x if is_fp8 else (x, None)
        described = codes, scales, values, values if has_layers else None, y if sends else None
        # One kernel serves every M, so one that deals nothing this time gets a stand-in.
        scratch = new_scratch(y) if deal.tiles else scales if may_deal else None
        kernel(*described, codes, scales, x_scales, bias, y, scratch)

    return gemm


def _pipeline_tilings(problem: Problem, plan: Plan) -> list[Tiling]:
    strips, k_tiles = hopper_layout.tile_counts(problem.n, problem.k)
    group_strips = plan.block_n // tiles.groups(plan) // 16
    step_tiles = plan.block_k // 64
    of_weights = [
        Tiling(torch.int32, (strips, k_tiles * words), (group_strips, step_tiles * words))
        for words in (128, 8)  # a tile's codes, and its scales
    ]
    tilings = of_weights + [_halves(problem, plan, height) for height in tiles.layers(plan)]
    if tiles.stores_by_tma(problem, plan):
        dtype = getattr(torch, problem.dtype)
        tilings.append(Tiling(dtype, (problem.m, problem.n), (64, 64), swizzle_bytes=128))
    return tilings


def _halves(problem: Problem, plan: Plan, height: int) -> Tiling:
    """A layer of x as halves `gap` rows apart, which overlap rather than reach past M.

    TMA takes longer to fill a row with zeros than to load one.
    """
    dtype, rows, width = torch.bfloat16, bf16_terms(problem) * problem.m, staged_width(problem)
    if plan.path == tiles.FP8:
        dtype, rows, width = torch.float8_e4m3fn, problem.m + e4m3.SPARE_ROWS, e4m3_width(problem)
    half = height // 2
    gap = min(problem.m - half, half)
    shape = (2, rows - gap, width) if gap > 0 else (1, rows, width)
    strides = max(gap, 1) * width, width, 1
    return Tiling(dtype, shape, (2, half, plan.block_k), swizzle_bytes=128, strides=strides)


def _grid(problem: Problem, plan: Plan) -> Grid:
    sizes = plan.block_m, plan.block_n, plan.split_k, tiles.steps(problem, plan)
    return Grid(problem.n, problem.k, *sizes)


def _ring_options(problem: Problem, plan: Plan) -> dict[str, Any]:
    at_launch, multiplying, loading = tiles.ring_registers(problem, plan)
    registers = {"REGISTERS": multiplying, "LOADER_REGISTERS": loading}
    return {"STAGES": plan.stages, **registers, "num_warps": 4, "maxnreg": at_launch}


BACKEND = HopperBackend()
