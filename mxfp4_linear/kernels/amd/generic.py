"""AMD's GEMM in plain Triton: out [SPLIT, M, N] = x @ weight.T, plus bias where K is not split.

A program owns a [BM, BN] tile of one split. x is bf16 [terms, M, width], whose terms add up to it
(see kernels.staging). This is the kernel of gfx942, and gfx950's fallback.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.layout import load_codes, load_scales, padded_k
from mxfp4_linear.kernels.amd.order import cached_order
from mxfp4_linear.kernels.amd.quantize import load_unquantized
from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.experts import kernels_around


class Form(NamedTuple):
    """How the main loop reads its operands."""

    width: int
    terms: int
    streams: bool  # weights are read only once


@triton.jit
def _multiply_steps(
    x_ptr,
    rows,
    weights,
    tile_n,
    first_step,
    steps,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLOTS: tl.constexpr,
    FORM: tl.constexpr,
):
    """The main loop: `rows` of x times a tile of weights."""
    WIDTH: tl.constexpr = FORM.width
    TERMS: tl.constexpr = FORM.terms
    STREAM: tl.constexpr = FORM.streams
    acc = tl.zeros((rows.shape[0], BN), tl.float32)
    for step in range(steps):
        k = (first_step + step) * BK
        w = load_codes(weights[0], tile_n, k, N, K, BN, BK, STREAM, SLOTS).T
        w_scales = load_scales(weights[1], tile_n, k, K, BN, BK, STREAM, SLOTS)
        for term in tl.static_range(TERMS):
            x = load_unquantized(x_ptr + term * M * WIDTH, rows, k, WIDTH, BK)
            acc = tl.dot_scaled(x, None, "bf16", w, w_scales, "e2m1", acc, fast_math=True)
    return acc


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def generic_kernel(
    x_ptr,
    codes_ptr,
    scales_ptr,
    bias_ptr,
    out_ptr,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    FORM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLIT: tl.constexpr,
):
    tl.assume(M > 0)
    if FORM.streams:
        tile_m, tile_n = tl.program_id(1), tl.program_id(0)
    else:
        tile_m, tile_n = cached_order(M, N, BM, BN)

    # The splits' lengths differ by one step at most. Equal ones are known to the compiler.
    STEPS: tl.constexpr = padded_k(K) // BK
    part = tl.program_id(2) if SPLIT > 1 else 0
    if STEPS % SPLIT == 0:
        first_step, steps = part * (STEPS // SPLIT), STEPS // SPLIT
    else:
        first_step = part * (STEPS // SPLIT) + tl.minimum(part, STEPS % SPLIT)
        steps = STEPS // SPLIT + (part < STEPS % SPLIT).to(tl.int32)

    weights = codes_ptr, scales_ptr
    rows = tl.minimum(tile_m * BM + tl.arange(0, BM), M - 1)[:, None]
    acc = _multiply_steps(x_ptr, rows, weights, tile_n, first_step, steps, M, N, K, BN, BK, 1, FORM)
    tokens = tile_m * BM + tl.arange(0, BM)[:, None]
    features = tile_n * BN + tl.arange(0, BN)[None, :]
    store_tile(out_ptr, acc, bias_ptr, tokens, features, part, M, N)


@triton.jit
def _multiply_whole(
    x_ptr,
    rows,
    weights,
    tile_n,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLOTS: tl.constexpr,
    FORM: tl.constexpr,
):
    """As `kernels.experts` calls it."""
    tl.assume(M > 0)
    STEPS: tl.constexpr = padded_k(K) // BK
    return _multiply_steps(x_ptr, rows, weights, tile_n, 0, STEPS, M, N, K, BN, BK, SLOTS, FORM)


EXPERT_KERNELS = kernels_around(_multiply_whole)
