"""out [SPLIT, M, N] = x [M, K] @ weight [N, K].T, plus bias where K is not split.

A program owns a [BM, BN] tile of one split. x comes in one of three forms:

- ACTIVATIONS is "bf16": bf16 [TERMS, M, WIDTH], whose terms add up to x (see kernels.staging).
- There are x scales: quantized beforehand (see `quantize`).
- Otherwise as the user gave it, to be transformed and quantized here.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.layout import load_codes, load_scales, padded_k
from mxfp4_linear.kernels.amd.quantize import load_quantized, load_unquantized, quantize_tile
from mxfp4_linear.kernels.epilogue import store_tile

DIES = tl.constexpr(8)
GROUP_M = tl.constexpr(4)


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


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def gemm_kernel(
    x_ptr, x_scales_ptr, transform_ptr, codes_ptr, scales_ptr, bias_ptr, out_ptr, M,
    N: tl.constexpr, K: tl.constexpr, ACTIVATIONS: tl.constexpr, DECODE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
    WIDTH: tl.constexpr, TERMS: tl.constexpr,
    G: tl.constexpr, PER_BLOCK: tl.constexpr, HARDWARE: tl.constexpr,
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

    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        k = (first_step + step) * BK
        w = load_codes(codes_ptr, tile_n, k, N, K, BN, BK, STREAM=DECODE).T
        w_scales = load_scales(scales_ptr, tile_n, k, K, BN, BK, STREAM=DECODE)
        if ACTIVATIONS == "bf16":
            for term in tl.static_range(TERMS):
                x = load_unquantized(x_ptr + term * M * WIDTH, tile_m, k, M, WIDTH, BM, BK)
                acc = tl.dot_scaled(x, None, "bf16", w, w_scales, "e2m1", acc, fast_math=True)
        else:
            if x_scales_ptr is not None:
                x, x_scales = load_quantized(
                    x_ptr, x_scales_ptr, tile_m, k, M, K, ACTIVATIONS, BM, BK
                )
            else:
                x = load_unquantized(x_ptr, tile_m, k, M, K, BM, BK)
                x, x_scales = quantize_tile(
                    x, transform_ptr, k, K, ACTIVATIONS, G, PER_BLOCK, HARDWARE
                )
            ELEMENT: tl.constexpr = "e2m1" if ACTIVATIONS == "mxfp4" else "e4m3"
            acc = tl.dot_scaled(x, x_scales, ELEMENT, w, w_scales, "e2m1", acc)

    tokens = tile_m * BM + tl.arange(0, BM)[:, None]
    features = tile_n * BN + tl.arange(0, BN)[None, :]
    store_tile(out_ptr, acc, bias_ptr, tokens, features, part, M, N)
