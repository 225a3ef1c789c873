"""What aiter's ASM leaves undone: the bias, and dropping the columns that pad N."""

import triton
import triton.language as tl

from mxfp4_linear.kernels.amd.layout import padded_n
from mxfp4_linear.kernels.epilogue import store_tile


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["bias_ptr"])
def finish_kernel(
    product_ptr, bias_ptr, y_ptr, M, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    """y [M, N] = product [M, padded N] + bias, in place or not. A program owns a [BM, BN] tile."""
    features = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    tokens = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    inside = (tokens < M) & (features < padded_n(N))
    product = tl.load(product_ptr + tokens * padded_n(N) + features, inside).to(tl.float32)
    store_tile(y_ptr, product, bias_ptr, tokens, features, 0, M, N)
