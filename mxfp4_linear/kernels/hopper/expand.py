"""A weight written out as E4M3 [N, WIDTH] with a scale for each row, for cuBLAS to multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxfp4_linear.kernels.hopper.e4m3 import decode_step, load_tops, row_scales
from mxfp4_linear.kernels.hopper.registers import code_layout, scale_layout
from mxfp4_linear.kernels.hopper.weights import strips_of
from mxfp4_linear.kernels.overlap import wait_for_previous_kernel


@gluon.jit
def _load_step(base_ptr, tile_n, step, N: gl.constexpr, K: gl.constexpr, TILE_WORDS: gl.constexpr):
    LAYOUT: gl.constexpr = code_layout(4) if TILE_WORDS == 128 else scale_layout(4, 16, 4)
    ROW_WORDS: gl.constexpr = (K + 63) // 64 * TILE_WORDS
    strips = strips_of(tile_n, gl.arange(0, 4, gl.SliceLayout(1, LAYOUT)), N, 64)
    words = 2 * step * TILE_WORDS + gl.arange(0, 2 * TILE_WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(base_ptr + strips[:, None] * ROW_WORDS + words, words < ROW_WORDS, 0)


@gluon.jit
def expand_kernel(
    codes_ptr,
    scales_ptr,
    values_ptr,
    row_scales_ptr,
    N: gl.constexpr,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
):
    """A program owns 64 rows by STEPS steps of 128 columns. `values_ptr` is to words of four."""
    PIECES: gl.constexpr = (K + 128 * STEPS - 1) // (128 * STEPS)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    tile_n, first_step = gl.program_id(0) // PIECES, gl.program_id(0) % PIECES * STEPS
    wait_for_previous_kernel(True)
    tops = load_tops(scales_ptr, tile_n * 4, 4, N, K)
    steps = [
        (
            _load_step(codes_ptr, tile_n, first_step + i, N, K, 128),
            _load_step(scales_ptr, tile_n, first_step + i, N, K, 8),
        )
        for i in (0, 1, 2, 3)[:STEPS]
    ]
    rows = tile_n * 64 + gl.arange(0, 64, gl.SliceLayout(1, ROWS))
    for i in gl.static_range(STEPS):
        words = gl.convert_layout(decode_step(steps[i][0], steps[i][1], tops), ROWS)
        columns = (first_step + i) * 32 + gl.arange(0, 32, gl.SliceLayout(0, ROWS))[None, :]
        inside = (rows[:, None] < N) & (columns < WIDTH // 4)
        gl.store(values_ptr + rows[:, None] * (WIDTH // 4) + columns, words, inside)
    if first_step == 0:
        gl.store(row_scales_ptr + rows, row_scales(scales_ptr, rows, N, K), rows < N)
