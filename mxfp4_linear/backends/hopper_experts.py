"""The launches of the experts' two GEMMs on Hopper."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp4_linear.backends import e4m3, experts, steps
from mxfp4_linear.backends.launch import Kernel, multiprocessors
from mxfp4_linear.backends.packed import PackedWeight
from mxfp4_linear.backends.tma import Tiling
from mxfp4_linear.kernels.hopper.grouped import Sizes, grouped_kernel
from mxfp4_linear.kernels.hopper.pairs import pair_kernel, token_kernel
from mxfp4_linear.planning import Plan
from mxfp4_linear.planning.experts import hopper_tiles
from mxfp4_linear.planning.experts_problem import GROUPED, Projection
from mxfp4_linear.planning.hopper import tiles
from mxfp4_linear.planning.problem import ceil_div
from mxfp4_linear.planning.staging import bf16_terms, e4m3_width, staged_width
from weight_tools.layouts import hopper as layout


def projector(projection: Projection, path: str, tile: Plan) -> experts.Project:
    stage: Callable[[Tensor, Tensor | None], Any]
    if tile.path == tiles.FP8:
        stage = e4m3.stager(projection.dense)
    else:
        stage = steps.stager(projection.dense, pdl=True, many_tokens=tile.block_m >= 32)
    gemm = (_grouped if path == GROUPED else _unsorted)(projection, tile)
    rows = projection.dense.m

    def project(x: Tensor, weight: PackedWeight, out: Tensor, *schedule: Tensor | None) -> None:
        gemm(stage(x, weight.transform), *experts.operands(weight, out), *schedule, rows)

    return project


def _constants(projection: Projection, tile: Plan) -> dict[str, Any]:
    sizes = {"BM": tile.block_m, "BN": tile.block_n, "BK": tile.block_k}
    return sizes | {"TERMS": bf16_terms(projection.dense), "launch_pdl": True}


def _unsorted(projection: Projection, tile: Plan) -> Callable[..., None]:
    dense = projection.dense
    constants = _constants(projection, tile) | {"N": dense.n, "K": dense.k}
    constants |= {"WIDTH": staged_width(dense), "ROUTING": projection.routing}
    constants |= {"num_warps": tile.warps}
    tiles_n = ceil_div(dense.n, tile.block_n)
    if projection.is_first:
        constants |= {"F": projection.features, "NONLINEARITY": projection.nonlinearity}
        return Kernel(pair_kernel, (projection.pairs * tiles_n,), **constants)
    grid = (projection.tokens * tiles_n,)
    return Kernel(token_kernel, grid, SLOTS=hopper_tiles.slots(projection), **constants)


def _grouped(projection: Projection, tile: Plan) -> Callable[..., None]:
    dense, groups, count = projection.dense, tile.warps // 4, projection.routing.experts
    strips, k_tiles = layout.tile_counts(dense.n, dense.k)
    group_strips, step_tiles = tile.block_n // groups // 16, tile.block_k // 64
    tilings = [
        Tiling(torch.int32, (count * rows, k_tiles * words), (group_strips, step_tiles * words))
        for rows, words in ((strips, 128), (layout.scale_rows(dense.n, dense.k), 8))
    ]
    is_fp8 = tile.path == tiles.FP8
    width = e4m3_width(dense) if is_fp8 else staged_width(dense)
    at_launch, multiplying, loading = hopper_tiles.ring_registers(projection, tile)
    resident = hopper_tiles.resident(projection, tile)
    pieces = projection.most_tiles(tile.block_m) * ceil_div(dense.n, tile.block_n)
    kernel = Kernel(
        grouped_kernel,
        (min(pieces, multiprocessors() * resident),),
        tilings,
        SIZES=Sizes(dense.n, dense.k, projection.features, width, projection.pairs_per_row),
        NONLINEARITY=projection.nonlinearity,
        HEIGHTS=len(hopper_tiles.heights(tile)),
        STAGES=tile.stages,
        PREFETCH=hopper_tiles.prefetch(projection, tile),
        GROUPS=groups,
        REGISTERS=multiplying,
        LOADER_REGISTERS=loading,
        num_warps=4,
        maxnreg=at_launch,
        **_constants(projection, tile),
    )

    def gemm(x: Any, codes: Tensor, scales: Tensor, *rest: Any) -> None:
        kernel(codes, scales, *(x if is_fp8 else (x, None)), codes, scales, *rest)

    return gemm
