"""Kernels that work along rows: reductions, softmax, norms, and producers of GEMM activations.

The input is [outer, inner, length] with any strides, and a program owns ROWS of `inner`. All share
one skeleton: fold each row, a chunk at a time, into two fp32 numbers; then store those, or map
the row through them. A row that fits one chunk is read once and stays in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.quantize import store_quantized
from mxfp4_linear.kernels.overlap import let_next_kernel_start, wait_for_previous_kernel
from mxfp4_linear.kernels.staging import store_e4m3, store_staged
from mxfp4_linear.kernels.transform import prefetch_matrices


class Fold(NamedTuple):
    kind: str
    rows: int  # of a program
    block: int  # columns of a chunk
    is_one_chunk: bool


@triton.constexpr_function
def _neutral(kind):
    """What stands in for columns past the end of a row."""
    if kind in ("min", "argmin"):
        return float("inf")
    return float("-inf") if kind in ("max", "argmax", "softmax") else 0.0


@triton.jit
def _locate(inner, outer_stride, row_stride, ROWS: tl.constexpr):
    """This program's rows, as [ROWS, 1]: their offsets, their numbers and which of them exist."""
    tiles = tl.cdiv(inner, ROWS)
    outer = tl.program_id(0) // tiles
    index = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = outer.to(tl.int64) * outer_stride + index.to(tl.int64) * row_stride
    return offsets, outer * inner + index, index < inner


@triton.jit
def _load(
    x_ptr, other_ptr, offsets, exists, start, stop, stride, KIND: tl.constexpr, BLOCK: tl.constexpr
):
    """An fp32 chunk and its columns. `other` is SiLU's multiplier, or else a residual to add."""
    columns = start + tl.arange(0, BLOCK)[None, :]
    offsets += columns.to(tl.int64) * stride
    inside = exists & (columns < stop)
    x = tl.load(x_ptr + offsets, inside, _neutral(KIND)).to(tl.float32)
    if other_ptr is not None:
        other = tl.load(other_ptr + offsets, inside, 0.0).to(tl.float32)
        if KIND == "silu_mul":
            x = x * tl.sigmoid(x) * other
        else:
            x = (x + other).to(x_ptr.dtype.element_ty).to(tl.float32)
    return x, columns


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _shift(largest):
    """What softmax subtracts. Minus infinity would turn a chunk of masked scores into NaN."""
    return tl.where(largest == float("-inf"), 0.0, largest)


@triton.jit
def _summarize(x, columns, count, stop, KIND: tl.constexpr):
    """A chunk's two numbers for each row, as [ROWS, 1]. `count` of its columns exist."""
    if KIND == "sum" or KIND == "rms_norm":
        first = tl.sum(x if KIND == "sum" else x * x, 1, keep_dims=True)
        second = first
    elif KIND == "layer_norm":  # the mean, and the squared distances from it
        first = tl.sum(x, 1, keep_dims=True) / count
        centred = tl.where(columns < stop, x - first, 0.0)
        second = tl.sum(centred * centred, 1, keep_dims=True)
    elif KIND == "softmax":
        first = tl.max(x, 1, keep_dims=True)
        second = tl.sum(tl.exp(x - _shift(first)), 1, keep_dims=True)
    else:  # the largest, or minus the smallest, and where it first occurs. NaN beats all.
        x = x * -1.0 if KIND == "min" or KIND == "argmin" else x
        first = tl.reduce(x, 1, _larger, keep_dims=True)
        second = tl.min(tl.where((x == first) | (x != x), columns, stop), 1, keep_dims=True)
    return first, second


@triton.jit
def _merge(first, second, seen, new_first, new_second, count, KIND: tl.constexpr):
    """The numbers of `seen` columns and those of the `count` that follow, as one."""
    if KIND == "sum" or KIND == "rms_norm":
        first += new_first
    elif KIND == "layer_norm":
        step, share = new_first - first, count.to(tl.float32) / (seen + count)
        first += step * share
        second += new_second + step * step * seen * share
    elif KIND == "softmax":
        largest = tl.maximum(first, new_first)
        second *= tl.exp(first - _shift(largest))
        second += new_second * tl.exp(new_first - _shift(largest))
        first = largest
    else:
        wins = (new_first > first) | ((new_first != new_first) & (first == first))
        first, second = tl.where(wins, new_first, first), tl.where(wins, new_second, second)
    return first, second


@triton.jit
def _fold(x_ptr, other_ptr, offsets, exists, start, stop, stride, FOLD: tl.constexpr):
    """The two numbers of columns `start` to `stop`, and the first chunk of those."""
    KIND: tl.constexpr = FOLD.kind
    BLOCK: tl.constexpr = FOLD.block
    head, head_columns = _load(x_ptr, other_ptr, offsets, exists, start, stop, stride, KIND, BLOCK)
    first, second = _summarize(head, head_columns, tl.minimum(stop - start, BLOCK), stop, KIND)
    if not FOLD.is_one_chunk:
        for at in range(start + BLOCK, stop, BLOCK):
            x, columns = _load(x_ptr, other_ptr, offsets, exists, at, stop, stride, KIND, BLOCK)
            count = tl.minimum(stop - at, BLOCK)
            new_first, new_second = _summarize(x, columns, count, stop, KIND)
            first, second = _merge(first, second, at - start, new_first, new_second, count, KIND)
    return first, second, head


@triton.jit
def reduce_kernel(
    x_ptr,
    values_ptr,
    indices_ptr,
    inner,
    length,
    outer_stride,
    row_stride,
    stride,
    FOLD: tl.constexpr,
    PIECE: tl.constexpr,
):
    """Each PIECE columns of a row -> values and, if wanted, indices: [outer * inner, pieces]."""
    offsets, rows, exists = _locate(inner, outer_stride, row_stride, FOLD.rows)
    start = tl.program_id(1) * PIECE
    stop = start + tl.minimum(length - start, PIECE)
    value, index, _ = _fold(x_ptr, None, offsets, exists, start, stop, stride, FOLD)
    places = rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    value = value * -1.0 if FOLD.kind == "min" or FOLD.kind == "argmin" else value
    tl.store(values_ptr + places, value, exists)
    if indices_ptr is not None:
        tl.store(indices_ptr + places, index, exists)


@triton.jit
def _map(x, first, second, weight_ptr, bias_ptr, columns, length, eps, KIND: tl.constexpr):
    if KIND == "softmax":
        x = tl.exp(x - _shift(first)) * (1.0 / second)
    elif KIND == "rms_norm":
        x *= tl.rsqrt(first / length + eps)
    elif KIND == "layer_norm":
        x = (x - first) * tl.rsqrt(second / length + eps)
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + columns, columns < length, 0.0).to(tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, columns < length, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["inner", "span"])
def map_kernel(
    x_ptr,
    other_ptr,
    weight_ptr,
    bias_ptr,
    summed_ptr,
    transform_ptr,
    y_ptr,
    scales_ptr,
    inner,
    length,
    outer_stride,
    row_stride,
    stride,
    eps,
    span,
    FOLD: tl.constexpr,
    STAGING: tl.constexpr,
    PDL: tl.constexpr,
):
    """Rows -> y, and with a residual also their sum. A program writes `span` blocks of its rows.

    y is plain [outer * inner, length], unless STAGING has a width. Then it is rounded to the dtype
    of x, transformed and quantized: into bf16, or E4M3 or codes beside their `scales`. The kind
    "copy" does only that.
    """
    KIND: tl.constexpr = FOLD.kind
    BLOCK: tl.constexpr = FOLD.block
    PER_BLOCK: tl.constexpr = STAGING.per_block
    let_next_kernel_start(PDL)
    if PER_BLOCK and tl.program_id(0) == 0:
        first_column = tl.program_id(1) * span * BLOCK
        prefetch_matrices(
            transform_ptr, first_column, BLOCK, STAGING.k, STAGING.block, PER_BLOCK, PDL
        )
    wait_for_previous_kernel(PDL)
    offsets, rows, exists = _locate(inner, outer_stride, row_stride, FOLD.rows)
    first, second = 0.0, 0.0
    FOLDS: tl.constexpr = KIND != "silu_mul" and KIND != "copy"
    if FOLDS:
        first, second, head = _fold(x_ptr, other_ptr, offsets, exists, 0, length, stride, FOLD)
    HELD: tl.constexpr = FOLD.is_one_chunk and FOLDS
    for step in range(1 if HELD else span):
        if HELD:
            start = 0
            x, columns = head, tl.arange(0, BLOCK)[None, :]
        else:
            start = (tl.program_id(1) * span + step) * BLOCK
            x, columns = _load(
                x_ptr, other_ptr, offsets, exists, start, length, stride, KIND, BLOCK
            )
        places, inside = rows.to(tl.int64) * length + columns, exists & (columns < length)
        if summed_ptr is not None:
            tl.store(summed_ptr + places, x, inside)
        y = _map(x, first, second, weight_ptr, bias_ptr, columns, length, eps, KIND)
        y = y.to(x_ptr.dtype.element_ty)
        if STAGING.width == 0:
            tl.store(y_ptr + places, y, inside)
        else:
            _store_for_gemm(y, transform_ptr, y_ptr, scales_ptr, rows, start, inner, STAGING)


@triton.jit
def _store_for_gemm(y, transform_ptr, y_ptr, scales_ptr, rows, start, M, STAGING: tl.constexpr):
    K: tl.constexpr = STAGING.k
    WIDTH: tl.constexpr = STAGING.width
    ACTIVATIONS: tl.constexpr = STAGING.activations
    if K // y.shape[1] * y.shape[1] < K or WIDTH > K:
        y = tl.where(start + tl.arange(0, y.shape[1])[None, :] < K, y, 0.0).to(y.dtype)
    if y_ptr.dtype.element_ty == tl.float8e4nv:
        store_e4m3(y, y_ptr, scales_ptr, rows, WIDTH, ACTIVATIONS)
    elif scales_ptr is not None:
        store_quantized(y, transform_ptr, y_ptr, scales_ptr, rows, start, M, STAGING)
    else:
        store_staged(y, transform_ptr, y_ptr, rows, start, M, STAGING)
