"""out [SPLIT, M, N] = x [M, K] @ weight [N, K].T, plus bias where K is not split.

A program owns a [BM, BN] tile of one split. x comes in one of three forms:

- Its activations are "bf16": bf16 [terms, M, width], whose terms add up to x (see kernels.staging).
- There are x scales: quantized beforehand (see `quantize`).
- Otherwise as the user gave it, to be transformed and quantized here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.layout import load_codes, load_scales, padded_k
from mxfp4_linear.kernels.amd.quantize import load_quantized, load_unquantized, quantize_tile
from mxfp4_linear.kernels.epilogue import store_tile
from mxfp4_linear.kernels.experts import kernels_around

DIES = tl.constexpr(8)
GROUP_M = tl.constexpr(4)


class Form(NamedTuple):
    """How the main loop reads its operands."""

    activations: str
    width: int
    terms: int
    block: int  # of the transform
    per_block: bool  # the transform has a matrix for each block
    hardware: bool  # quantize with the conversion instructions
    streams: bool  # weights are read only once


@triton.jit
def _cached_order(M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Prefill: programs are dealt to the dies in turn, and each die has an L2 cache of its own.

    So a die gets a run of consecutive tiles, which go down GROUP_M rows of tiles before moving on.
    """
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    tiles_m = tl.cdiv(M, BM)
    tiles = tiles_m * TILES_N
    program = tl.program_id(1) * TILES_N + tl.program_id(0)
    die = program % DIES
    tile = die * (tiles // DIES) + tl.minimum(die, tiles % DIES) + program // DIES
    first_m, in_group = tile // (GROUP_M * TILES_N) * GROUP_M, tile % (GROUP_M * TILES_N)
    height = tl.minimum(tiles_m - first_m, GROUP_M)
    return first_m + in_group % height, in_group // height


@triton.jit
def _multiply_steps(
    x_pointers,
    rows,
    weights,
    tile_m,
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
    """The main loop: `rows` of x times a tile of weights. `tile_m` is None if they are gathered."""
    ACTIVATIONS: tl.constexpr = FORM.activations
    WIDTH: tl.constexpr = FORM.width
    TERMS: tl.constexpr = FORM.terms
    STREAM: tl.constexpr = FORM.streams
    acc = tl.zeros((rows.shape[0], BN), tl.float32)
    for step in range(steps):
        k = (first_step + step) * BK
        w = load_codes(weights[0], tile_n, k, N, K, BN, BK, STREAM, SLOTS).T
        w_scales = load_scales(weights[1], tile_n, k, K, BN, BK, STREAM, SLOTS)
        if ACTIVATIONS == "bf16":
            for term in tl.static_range(TERMS):
                x = load_unquantized(x_pointers[0] + term * M * WIDTH, rows, k, WIDTH, BK)
                acc = tl.dot_scaled(x, None, "bf16", w, w_scales, "e2m1", acc, fast_math=True)
        else:
            if x_pointers[1] is not None:
                x, x_scales = load_quantized(
                    x_pointers[0], x_pointers[1], rows, tile_m, k, K, ACTIVATIONS, BK
                )
            else:
                x = load_unquantized(x_pointers[0], rows, k, K, BK)
                x, x_scales = quantize_tile(
                    x, x_pointers[2], k, K, ACTIVATIONS, FORM.block, FORM.per_block, FORM.hardware
                )
            ELEMENT: tl.constexpr = "e2m1" if ACTIVATIONS == "mxfp4" else "e4m3"
            acc = tl.dot_scaled(x, x_scales, ELEMENT, w, w_scales, "e2m1", acc)
    return acc


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def gemm_kernel(
    x_ptr, x_scales_ptr, transform_ptr, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: tl.constexpr, K: tl.constexpr, FORM: tl.constexpr, DECODE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    tl.assume(M > 0)
    if DECODE:
        tile_m, tile_n = tl.program_id(1), tl.program_id(0)
    else:
        tile_m, tile_n = _cached_order(M, N, BM, BN)

    # The splits' lengths differ by one step at most. Equal ones are known to the compiler.
    STEPS: tl.constexpr = padded_k(K) // BK
    part = tl.program_id(2) if SPLIT > 1 else 0
    if STEPS % SPLIT == 0:
        first_step, steps = part * (STEPS // SPLIT), STEPS // SPLIT
    else:
        first_step = part * (STEPS // SPLIT) + tl.minimum(part, STEPS % SPLIT)
        steps = STEPS // SPLIT + (part < STEPS % SPLIT).to(tl.int32)

    x, weights = (x_ptr, x_scales_ptr, transform_ptr), (codes_ptr, scales_ptr)
    rows = tl.minimum(tile_m * BM + tl.arange(0, BM), M - 1)[:, None]
    acc = _multiply_steps(
        x, rows, weights, tile_m, tile_n, first_step, steps, M, N, K, BN, BK, 1, FORM
    )
    tokens = tile_m * BM + tl.arange(0, BM)[:, None]
    features = tile_n * BN + tl.arange(0, BN)[None, :]
    store_tile(out_ptr, acc, bias_ptr, tokens, features, part, M, N)


@triton.jit
def _multiply_whole(
    x,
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
    return _multiply_steps(x, rows, weights, None, tile_n, 0, STEPS, M, N, K, BN, BK, SLOTS, FORM)


EXPERT_KERNELS = kernels_around(_multiply_whole)
