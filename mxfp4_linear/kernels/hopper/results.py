"""Which tokens a layer of `pipeline` holds, and how its sums become results."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from mxfp4_linear.kernels.hopper.e4m3 import with_row_scales
from mxfp4_linear.kernels.hopper.renamed import tma_store
from mxfp4_linear.kernels.hopper.rings import here


@gluon.jit
def drawn_back(first_token, HEIGHT: gl.constexpr, M):
    """Where a layer of bf16 starts. The last repeats tokens, as TMA is slow to fill in zeros."""
    return gl.maximum(gl.minimum(first_token, M - HEIGHT), 0)


@gluon.jit
def tokens_of(first_token, columns, M):
    """Of a layer's columns. Where it has more than there are tokens, its two halves overlap."""
    HALF: gl.constexpr = columns.shape[0] // 2
    overlap = gl.where(M > HALF, gl.maximum(2 * HALF - M, 0), 0)
    return first_token + columns - gl.where(columns < HALF, 0, overlap)


@gluon.jit
def finish_bf16(sums, factor, pointers, corner, M, N: gl.constexpr):
    """`corner` is the tile's (first token, first feature, split of K)."""
    _, _, bias_ptr, out_ptr, _ = pointers
    first_token, first_feature, part = corner
    if sums[0].shape[1] >= 128:  # such tiles have no registers to hold addresses in advance
        first_token, M = here(first_token), here(M)
    for layer in gl.static_range(len(sums)):
        own = first_token + layer * sums[0].shape[1]
        token = drawn_back(own, sums[layer].shape[1], M)
        acc = _with_bias(sums[layer] * factor, bias_ptr, first_feature, N)
        _store(out_ptr, acc, (token, first_feature, part), own, M, N)


@gluon.jit
def finish_e4m3(sums, outlet, pointers, corner, M, GRID: gl.constexpr):
    """With an `outlet`, a descriptor and shared memory, TMA writes while the next tile begins."""
    scales_ptr, x_scales_ptr, bias_ptr, out_ptr, _ = pointers
    # These tiles have no registers to hold addresses in advance.
    scales_ptr, M = here(scales_ptr), here(M)
    feature = here(corner[1] // 16) * 16  # still aligned, so that stores stay wide
    if outlet[0] is not None:
        tma.store_wait(0)
        tl.debug_barrier()
    for layer in gl.static_range(len(sums)):
        token = here(corner[0] + layer * sums[0].shape[1])
        acc = with_row_scales(sums[layer], scales_ptr, feature, GRID.n, GRID.k)
        tokens = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        acc *= gl.load(here(x_scales_ptr) + token + tokens)[None, :]
        acc = _with_bias(acc, bias_ptr, feature, GRID.n)
        if outlet[0] is None:
            _store(out_ptr, acc, (token, feature, 0), token, M, GRID.n)
        else:
            _send(outlet[0], outlet[1][layer], acc, token, feature)


@gluon.jit
def _with_bias(acc, bias_ptr, first_feature, N: gl.constexpr):
    if bias_ptr is not None:
        features = first_feature + gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
        acc += gl.load(bias_ptr + gl.minimum(features, N - 1)).to(gl.float32)[:, None]
    return acc


@gluon.jit
def _store(out_ptr, acc, corner, first_own_token, M, N: gl.constexpr):
    first_token, first_feature, part = corner
    y = acc.to(out_ptr.dtype.element_ty)
    # A warp holds 8 adjacent features of a token. In fp32 they fill a 32-byte sector; 16-bit
    # results are regrouped, so that each thread writes 16 bytes.
    if y.dtype != gl.float32:
        y = gl.convert_layout(y, gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
    features = first_feature + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    columns = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    tokens = tokens_of(first_token, columns, M)[None, :]
    # Not `store_tile`: hiding repeated tokens in its indices makes the tallest tile spill.
    is_own = (tokens >= first_own_token) & (tokens < M) & (features < N)
    gl.store(out_ptr + (part * M + tokens) * N + features, y, is_own)


@gluon.jit
def _send(out, room, acc, first_token, first_feature):
    HEIGHT: gl.constexpr = out.block_type.shape[0]
    TOKENS: gl.constexpr = room.shape[0]
    room.store(acc.to(out.dtype).permute(1, 0))
    hopper.fence_async_shared()
    tl.debug_barrier()
    for top in gl.static_range(0, TOKENS, HEIGHT):
        tma_store(out, [first_token + top, first_feature], room.slice(top, HEIGHT))
