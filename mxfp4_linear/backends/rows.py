"""Tiles and launches of the row kernels, on any GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp4_linear import backends
from mxfp4_linear.backends.base import Feed
from mxfp4_linear.backends.launch import Kernel
from mxfp4_linear.backends.steps import launch_options
from mxfp4_linear.kernels.rows import Fold, map_kernel, reduce_kernel
from mxfp4_linear.kernels.staging import Staging
from mxfp4_linear.planning import Problem
from mxfp4_linear.planning.problem import ceil_div, power_of_two
from weight_tools.codec import BLOCK

_CHUNK = 8192  # elements that a program holds at a time
_PIECE = 1 << 17  # longer rows are reduced by several programs
_ENOUGH_PROGRAMS = 512

# produce(x, other, weight, bias, summed, transform, codes_or_values, scales_or_None)
Produce = Callable[..., None]


class _Tile(NamedTuple):
    rows: int
    block: int
    least_warps: int = 1
    most_warps: int = 8
    per_warp: int = 512

    @property
    def warps(self) -> int:
        return min(max(self.rows * self.block // self.per_warp, self.least_warps), self.most_warps)


def reduce(x: Tensor, dim: int, kind: str) -> Tensor:
    """`kind` along `dim` of a tensor that is not empty. The result is flat."""
    x = _as_rows(x, dim)
    outer, inner, length = x.shape
    # Interleaved rows make for few programs unless those share the length too.
    piece = max(_PIECE >> 7, power_of_two(length) >> 10) if _is_interleaved(x) else _PIECE
    tile, pieces = _tile(x), ceil_div(length, piece)
    values = x.new_empty(outer * inner, pieces, dtype=x.dtype if pieces == 1 else torch.float32)
    indices = torch.empty_like(values, dtype=torch.int64) if kind.startswith("arg") else None
    grid = outer * ceil_div(inner, tile.rows), pieces
    fold = Fold(kind, tile.rows, tile.block, length <= tile.block)
    kernel = Kernel(reduce_kernel, grid, FOLD=fold, PIECE=piece, num_warps=tile.warps)
    kernel(x, values, indices, inner, length, *_strides(x))
    if pieces == 1:
        return (values if indices is None else indices).flatten()
    overall = reduce(values, 1, kind)
    return overall.to(x.dtype) if indices is None else indices.gather(1, overall[:, None]).flatten()


def map_rows(
    x: Tensor,
    dim: int,
    kind: str,
    other: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """`kind` along `dim` of a tensor that is not empty, and its sum with a residual."""
    shape = x.movedim(dim, -1).shape
    x, other = _as_rows(x, dim), None if other is None else _as_rows(other, dim)
    if other is not None and other.stride() != x.stride():
        x, other = x.contiguous(), other.contiguous()
    outer, inner, length = x.shape
    tile, y = _tile(x), x.new_empty(shape)
    summed = None if other is None or kind == "silu_mul" else torch.empty_like(y)
    weight, bias = (None if t is None else t.contiguous() for t in (weight, bias))
    kernel, span = _mapper(kind, outer * ceil_div(inner, tile.rows), length, tile, Staging())
    kernel(x, other, weight, bias, summed, None, y, None, inner, length, *_strides(x), eps, span)
    return y.movedim(-1, dim).contiguous(), summed


def can_produce(problem: Problem, kind: str, per_block: bool) -> bool:
    """Whether `producer` takes this case.

    A norm wants a program for each row, and these matrices want 16 rows each. A program that
    folded 16 rows itself took 11 us longer on an H100 than a second launch does.
    """
    return kind == "silu_mul" or not _shares_matrices(problem, per_block)


def normalizer(problem: Problem, kind: str, eps: float, pdl: bool) -> Produce:
    """f(x, residual, weight, bias, summed, y) is a plain norm of contiguous rows."""
    m, k = problem.m, problem.k
    tile = _Tile(1, min(max(power_of_two(k), 512), _CHUNK))
    kernel, span = _mapper(kind, m, k, tile, Staging(), pdl)
    return lambda *tensors: kernel(*tensors[:-1], None, tensors[-1], None, m, k, 0, k, 1, eps, span)


def producer(problem: Problem, feed: Feed, kind: str, eps: float, per_block: bool) -> Produce:
    """Turns contiguous rows into what `feed` takes. Its kernel is the same for every M."""
    m, k, size = problem.m, problem.k, problem.transform_block
    if feed.whole_rows:
        tile = _Tile(1, max(power_of_two(feed.width), 512), most_warps=16, per_warp=1024)
    elif _shares_matrices(problem, per_block):
        tile = _Tile(16, max(size, 64), least_warps=8 if size > BLOCK else 1)
    else:
        whole = max(power_of_two(feed.width), 512)
        tile = _Tile(1, 1024 if kind == "silu_mul" else min(whole, _CHUNK))
    hardware = feed.converts_in_hardware
    form = Staging(k, feed.width, problem.activations, feed.terms, size, per_block, hardware)
    kernel, span = _mapper(kind, ceil_div(m, tile.rows), k, tile, form, feed.pdl)
    row_stride = 2 * k if kind == "silu_mul" else k
    return lambda *tensors: kernel(*tensors, m, k, 0, row_stride, 1, eps, span)


def _shares_matrices(problem: Problem, per_block: bool) -> bool:
    """Whether rows must share each matrix that is fetched. The matrix cores want 16 of them."""
    return per_block or problem.transform_block > BLOCK


def _mapper(
    kind: str, row_tiles: int, length: int, tile: _Tile, form: Staging, pdl: bool = False
) -> tuple[Kernel, int]:
    """The kernel, and how many blocks each of its programs writes.

    Programs that share a row each fold all of it, so a row is shared only to fill the GPU.
    """
    blocks = ceil_div(form.width or length, tile.block)
    sharers = blocks if kind == "silu_mul" else min(ceil_div(_ENOUGH_PROGRAMS, row_tiles), 32)
    span = ceil_div(blocks, min(sharers, 2**16 - 1))
    fold = Fold(kind, tile.rows, tile.block, max(length, form.width) <= tile.block)
    options = {"num_warps": tile.warps, "num_stages": 1, **launch_options(pdl)}
    kernel = Kernel(
        map_kernel, (row_tiles, ceil_div(blocks, span)), FOLD=fold, STAGING=form, **options
    )
    return kernel, span


def _as_rows(x: Tensor, dim: int) -> Tensor:
    """[outer, inner, length], and a view wherever the strides allow one."""
    before, length = math.prod(x.shape[:dim]), x.shape[dim]
    rows = x.reshape(before, length, -1).mT
    return rows.transpose(0, 1) if rows.shape[1] == 1 else rows


def _strides(rows: Tensor) -> list[int]:
    """A lone element's stride is arbitrary, and an odd one would rule out vector loads."""
    return [stride * (size > 1) for size, stride in zip(rows.shape, rows.stride(), strict=True)]


def _is_interleaved(rows: Tensor) -> bool:
    return _strides(rows)[1] == 1


def _tile(rows: Tensor) -> _Tile:
    """Long along whichever way is contiguous, so that neighbouring threads read neighbours."""
    _, inner, length = rows.shape
    if _is_interleaved(rows):
        height = min(power_of_two(inner), 64)
        # Each row spans all warps, and folding across them is what limits this case.
        # AMD keeps a comparison in scalar registers, which a whole chunk would overflow.
        chunk = _CHUNK // 4 if backends.detect(rows.device).name.startswith("gfx") else _CHUNK
        return _Tile(height, min(power_of_two(length), chunk // height), most_warps=4)
    block = min(power_of_two(length), _CHUNK)
    return _Tile(max(_CHUNK // 8 // block, 1), block)
