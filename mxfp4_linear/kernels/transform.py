"""Block transforms: each block of G columns times its own or a shared G x G matrix."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.mx import split_bf16
from mxfp4_linear.kernels.overlap import prefetch


@triton.constexpr_function
def _bf16_terms(dtype):
    return 1 if dtype.is_bf16() else 2 if dtype.is_fp16() else 3


@triton.jit
def _terms(x):
    """Three bf16 tensors that add up to x. Those past `_bf16_terms` are zero and go unused."""
    first, rest = split_bf16(x.to(tl.float32))
    second, rest = split_bf16(rest)
    return x if x.dtype == tl.bfloat16 else first, second, rest.to(tl.bfloat16)


@triton.jit
def _exact_dot(a, b):
    """a @ b on the matrix cores, with fp32 sums and no rounding of either operand."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        acc = tl.dot(a, b)
    else:
        acc, a_terms, b_terms = None, _terms(a), _terms(b)
        # Small products first, as matrix cores truncate their sums. The least is negligible.
        for order in tl.static_range(4):
            for i in tl.static_range(_bf16_terms(a.dtype)):
                for j in tl.static_range(_bf16_terms(b.dtype)):
                    if i + j == 3 - order:
                        acc = tl.dot(a_terms[i], b_terms[j], acc)
    return acc


@triton.jit
def prefetch_matrices(
    matrices_ptr,
    first_column,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    G: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Ask L2 for the matrices of some columns, which a model last read a whole step ago."""
    if matrices_ptr is not None:
        COUNT: tl.constexpr = K * G if PER_BLOCK else G * G
        sectors = first_column * G % COUNT + tl.arange(0, min(COLUMNS * G // 16, 1024)) * 16
        prefetch(matrices_ptr + tl.minimum(sectors, COUNT - 1), PDL)


@triton.jit
def transform_blocks(
    x,
    matrices_ptr,
    first_column,
    K: tl.constexpr,
    G: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
):
    """The fp32 transform of a tile [rows, columns] that starts at `first_column` of K.

    The matrix cores need G >= 16, and 16 rows or more. Columns past K must be zero, and stay so.
    """
    ROWS: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // G
    inputs, outputs = tl.arange(0, G)[:, None], tl.arange(0, G)[None, :]
    offsets = inputs * G + outputs if TRANSPOSED else outputs * G + inputs
    if PER_BLOCK:
        blocks = tl.minimum(first_column // G + tl.arange(0, BLOCKS), K // G - 1)
        matrices = tl.load(matrices_ptr + blocks[:, None, None] * (G * G) + offsets[None, :, :])
    else:
        matrices = tl.load(matrices_ptr + offsets)

    if G < 16:
        terms = x.to(tl.float32).reshape(ROWS, BLOCKS, G, 1) * matrices.to(tl.float32)
        y = tl.sum(terms, axis=2)
    elif PER_BLOCK and BLOCKS > 1:
        y = _exact_dot(x.reshape(ROWS, BLOCKS, G).permute(1, 0, 2), matrices).permute(1, 0, 2)
    else:
        y = _exact_dot(x.reshape(ROWS * BLOCKS, G), matrices.reshape(G, G))
    return y.reshape(x.shape)


@triton.jit
def transform_activations(
    x, matrices_ptr, first_column, K: tl.constexpr, G: tl.constexpr, PER_BLOCK: tl.constexpr
):
    """The transform of a tile that a quantizer may read next, in the dtype of x."""
    if G == 16 and not PER_BLOCK:
        # Triton 3.6 gets blocks of 32 wrong on AMD when each is two rows of a product. So take two
        # blocks at once, with the matrix twice on a diagonal.
        inputs, outputs = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
        offsets = outputs % 16 * 16 + inputs % 16
        twice = tl.load(matrices_ptr + offsets, inputs // 16 == outputs // 16, 0.0)
        y = _exact_dot(x.reshape(x.shape[0] * x.shape[1] // 32, 32), twice).reshape(x.shape)
    else:
        y = transform_blocks(x, matrices_ptr, first_column, K, G, PER_BLOCK)
    return y.to(x.dtype)


@triton.jit(do_not_specialize=["M"])
def transform_kernel(
    x_ptr,
    matrices_ptr,
    y_ptr,
    M,
    K: tl.constexpr,
    G: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
):
    """y [M, K] = the transform of x [M, K]. A program owns a [BM, BK] tile."""
    TILES_K: tl.constexpr = (K + BK - 1) // BK
    first_row = (tl.program_id(0) // TILES_K).to(tl.int64) * BM
    first_column = tl.program_id(0) % TILES_K * BK
    rows, columns = tl.arange(0, BM)[:, None], first_column + tl.arange(0, BK)[None, :]
    inside = (first_row + rows < M) & (columns < K)
    x = tl.load(x_ptr + first_row * K + (rows * K + columns), inside, 0.0)
    y = transform_blocks(x, matrices_ptr, first_column, K, G, PER_BLOCK, TRANSPOSED)
    tl.store(y_ptr + first_row * K + (rows * K + columns), y, inside)
