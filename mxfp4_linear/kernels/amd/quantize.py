"""Activations in the form that gfx950's scaled matrix cores take.

In memory they are row-major codes, uint8 [M, padded K / 2] for "mxfp4" or [M, padded K] for
"mxfp8", and scales laid out like a weight's. Scale rows past M are left unwritten: they reach only
rows of the result that are never stored.
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.layout import padded_k, scale_offsets
from mxfp4_linear.kernels.mx import encode_e2m1, normalize, round_elements, scale_for
from mxfp4_linear.kernels.transform import transform_activations


@triton.constexpr_function
def code_bytes(elements, activations):
    return elements // 2 if activations == "mxfp4" else elements


@triton.constexpr_function
def _conversion(activations, source):
    """One instruction to a statement, because the compiler puts no wait states inside one."""
    return f"v_cvt_scalef32_pk_{activations[2:]}_{source}"


@triton.jit
def _convert_in_hardware(blocks, ACTIVATIONS: tl.constexpr):
    """[rows, blocks, 32] -> the bytes of their codes, and their scales, two values at a time."""
    pairs = blocks.reshape(blocks.shape[0], blocks.shape[1], 16, 2)
    if blocks.dtype == tl.bfloat16:
        low, high = pairs.to(tl.uint16, bitcast=True).split()
        words = low.to(tl.uint32) | high.to(tl.uint32) << 16
        # Magnitudes order like their bits. The larger lands in the upper half of the word, where
        # it reads as an fp32.
        magnitudes = (words & 0x7FFF7FFF).to(tl.int32)
        amax = tl.max(tl.maximum(magnitudes, magnitudes << 16), axis=2, keep_dims=True)
        if ACTIVATIONS == "mxfp8":  # only its rule looks at the lower half
            amax = amax >> 16 << 16
        scales = scale_for(amax, ACTIVATIONS)
        codes = tl.inline_asm_elementwise(
            _conversion(ACTIVATIONS, "bf16 $0, $1, $2"),
            "=v,v,v",
            [words, scales << 23],
            dtype=tl.uint32,
            is_pure=True,
            pack=1,
        )
    else:
        low, high = pairs.to(tl.float32).to(tl.int32, bitcast=True).split()
        amax = tl.max(tl.maximum(low & 0x7FFFFFFF, high & 0x7FFFFFFF), axis=2, keep_dims=True)
        scales = scale_for(amax, ACTIVATIONS)
        codes = tl.inline_asm_elementwise(
            _conversion(ACTIVATIONS, "f32 $0, $1, $2, $3"),
            "=v,v,v,v",
            [low, high, scales << 23],
            dtype=tl.uint32,
            is_pure=True,
            pack=1,
        )
    if ACTIVATIONS == "mxfp8":
        codes = tl.join(codes, codes >> 8)
    return codes, scales


@triton.jit
def _encode_e4m3(scaled):
    """Times 2^-8, an E4M3 value is an fp16 with the same exponent field, subnormals included."""
    half = (round_elements(scaled, "mxfp8") * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
    return (half >> 8 & 0x80) | (half >> 7 & 0x7F)


@triton.jit
def _quantize_tile(x, transform_ptr, first_column, STAGING: tl.constexpr):
    """The uint8 codes and scales of a tile of x, which is zero past K, after its transform."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // 32
    ACTIVATIONS: tl.constexpr = STAGING.activations
    if transform_ptr is not None:
        x = transform_activations(
            x, transform_ptr, first_column, STAGING.k, STAGING.block, STAGING.per_block
        )
    blocks = x.reshape(ROWS, BLOCKS, 32)
    if STAGING.in_hardware:
        codes, scales = _convert_in_hardware(blocks, ACTIVATIONS)
    else:
        scaled, scales = normalize(blocks.to(tl.float32), ACTIVATIONS)
        if ACTIVATIONS == "mxfp4":
            low, high = encode_e2m1(scaled).reshape(ROWS, BLOCKS, 16, 2).split()
            codes = low | high << 4
        else:
            codes = _encode_e4m3(scaled)
    codes = codes.to(tl.uint8).reshape(ROWS, code_bytes(x.shape[1], ACTIVATIONS))
    return codes, scales.to(tl.uint8).reshape(ROWS, BLOCKS)


@triton.jit
def store_quantized(
    x, transform_ptr, codes_ptr, scales_ptr, rows, first_column, M, STAGING: tl.constexpr
):
    """Transform, quantize and write a tile of x that is zero past K. `rows` is [tile rows, 1].

    The caller's tiles must cover K up to its padding; they may reach further.
    """
    K: tl.constexpr = STAGING.k
    ACTIVATIONS: tl.constexpr = STAGING.activations
    codes, scales = _quantize_tile(x, transform_ptr, first_column, STAGING)
    WIDTH: tl.constexpr = code_bytes(padded_k(K), ACTIVATIONS)
    first_block = first_column >> 5
    columns = first_block * code_bytes(32, ACTIVATIONS) + tl.arange(0, codes.shape[1])[None, :]
    tl.store(codes_ptr + rows * WIDTH + columns, codes, (rows < M) & (columns < WIDTH))
    blocks = first_block + tl.arange(0, scales.shape[1])[None, :]
    inside = (rows < M) & (blocks < padded_k(K) // 32)
    tl.store(scales_ptr + scale_offsets(rows, blocks, K), scales, inside)


@triton.jit
def load_unquantized(x_ptr, rows, k, K: tl.constexpr, BK: tl.constexpr):
    """BK columns of `rows` [rows, 1] of x [M, K], from column `k` on and zero past K."""
    columns = tl.arange(0, BK)[None, :]
    pointers = x_ptr + k + (rows * K + columns)
    return tl.load(pointers) if padded_k(K) == K else tl.load(pointers, k + columns < K, 0.0)


@triton.jit(do_not_specialize=["M"])
def quantize_kernel(
    x_ptr,
    transform_ptr,
    codes_ptr,
    scales_ptr,
    M,
    STAGING: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
):
    """x [M, K] -> codes and scales. A program of a (padded K / BK, M / BM) grid owns one tile."""
    k, tile_m = tl.program_id(0) * BK, tl.program_id(1)
    rows = tile_m * BM + tl.arange(0, BM)[:, None]
    x = load_unquantized(x_ptr, tl.minimum(rows, M - 1), k, STAGING.k, BK)
    store_quantized(x, transform_ptr, codes_ptr, scales_ptr, rows, k, M, STAGING)
