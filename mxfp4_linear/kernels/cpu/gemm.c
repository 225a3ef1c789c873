// out[M, N] = A(x[M, K]) @ W.T + bias, for W in the CPU layout: codes [N/16, K/8, 16, 4 bytes] and
// scales [N/16, K/32, 16], with N padded to 64 and K to 32.
//
// A task owns TILE_N columns and up to TASK_ROWS rows. For a few rows it decodes the weights in
// registers; for more, a chunk of K at a time, into a tile that stays in L1. Every output is one
// fp32 sum over K in one fixed order, so its bits depend on neither M, the number of threads nor
// the instruction set.
//
// For routed experts W is a stack, and a `Grouping` says which rows meet which of its matrices.
#include "vector.h"
#include "activations.h"
#include "nonlinearity.h"
#include "schedule.h"

enum {
    TILE_N = LANES * VECTORS,
    N_MULTIPLE = 64,
    FEW_ROWS = 4,
    CHUNK_STEPS = 128,  // a step is one element of K, or a pair
};

typedef struct {
    const void *x, *bias;
    const uint8_t *codes, *scales;
    const float *matrices;
    void *out;
    float *operands;  // A(x) as [chunk, M, CHUNK_STEPS]
    int64_t m, n, k, transform_block, matrix_stride;
    int64_t dtype, bias_dtype, rounding, threads;
    // Only for experts: the result's width, and how many pairs read one row of x.
    int64_t features, pairs_per_row;
    Nonlinearity nonlinearity;
} Gemm;

// The slower ways that a call took to stay exact, as bits.
enum Detour {
    REPEATED = 1,  // pairs were inexact, so all was done again in fp32
    TILED = 2,     // a few rows went through a tile
};

// One vector's columns of a weight, from some block on.
typedef struct {
    const uint8_t *codes, *scales;
    int min_scale;
} Columns;

// The least scale byte under which a weight is normal, and its products with activations of this
// exponent field are multiples of 2^-126, or of 2^-142 in fp32. Then no sum is rounded as a
// subnormal, and pairs lose nothing.
INLINE int least_safe_scale(int exponent) { return exponent < 134 ? 136 - exponent : 2; }

INLINE int steps_per_word(bool pairs) { return pairs ? 4 : 8; }
INLINE int blocks_per_chunk(bool pairs) { return CHUNK_STEPS / 4 / steps_per_word(pairs); }

// Single elements are summed in the order in which the pair instruction takes them.
INLINE int element_of(int step, bool pairs) { return pairs ? step : step / 2 + (step % 2 ? 0 : 4); }

#define FOR(i, count) UNROLL for (int i = 0; i < (count); i++)

INLINE Words scale_bytes(Columns w, int64_t block) { return widen(w.scales + block * PANEL); }

INLINE const uint8_t *codes_of(Columns w, int64_t block) {
    return w.codes + block * PANEL * BLOCK / 2;
}

INLINE Floats load_pair_scales(Columns w, int64_t block, bool *inexact) {
#ifdef HAS_PAIRS
    *inexact |= beyond_pairs(scale_bytes(w, block), codes_of(w, block), w.min_scale);
    return pair_scales(scale_bytes(w, block));
#else
    __builtin_unreachable();
#endif
}

INLINE Words word_of(Columns w, int64_t word) {
    return *(const StoredWords *)(w.codes + word * 4 * PANEL);
}

// A block's unit is its scale over 2^UNIT_BITS. Under these scale bytes it is normal and at most 1.
enum { MIN_UNIT_SCALE = 1 + UNIT_BITS, MAX_UNIT_SCALE = 127 + UNIT_BITS };
// Below this a scale is worth a look at its codes: sums could overflow in a needlessly small unit.
enum { MIN_USUAL_SCALE = 96 };

// A block's units, for `width` vectors. False if a scale is under `min_scale` or over
// MAX_UNIT_SCALE, unless its block is all zeros, as after pruning or padding: its unit is 1.
INLINE bool load_units(Floats *units, const Columns *w, int width, int64_t block, int min_scale) {
    const uint32_t limit = MAX_UNIT_SCALE - min_scale;
    Words drops[VECTORS], largest = {0};
    FOR(v, width) {
        drops[v] = MAX_UNIT_SCALE - scale_bytes(w[v], block);  // too large a scale wraps around
        largest = larger(largest, drops[v]);
    }
    if (__builtin_expect(any_above(largest, least(limit, MAX_UNIT_SCALE - MIN_USUAL_SCALE)), 0)) {
        largest = (Words){0};
        FOR(v, width) {
            drops[v] &= needs_scale(scale_bytes(w[v], block), codes_of(w[v], block));
            largest = larger(largest, drops[v]);
        }
        if (any_above(largest, limit)) return false;
    }
    FOR(v, width) units[v] = (Floats)((127 - drops[v]) << 23);
    return true;
}

INLINE Floats inverse(Floats power_of_two) { return (Floats)(0x7F000000 - (Words)power_of_two); }

// Pairs come scaled. Single elements come in their block's units.
INLINE Floats decode(Words codes, const Expanded *expanded, int element, Floats scales, bool pairs) {
#ifdef HAS_PAIRS
    if (pairs) return scaled_pairs(codes >> 4 * element, scales);
#endif
    return e2m1(codes, expanded, element);
}

INLINE Floats accumulate(Floats sum, Floats w, float x, bool pairs) {
#ifdef HAS_PAIRS
    if (pairs) return multiply_add_pairs(sum, w, x);
#endif
    return multiply_add(sum, w, x);
}

INLINE bool are_finite(Floats (*sums)[VECTORS], int rows) {
    bool all = true;
    for (int i = 0; i < rows * TILE_N; i++) all &= fabsf(((const float *)sums)[i]) < INFINITY;
    return all;
}

// All of K, for `width` vectors from the `first` on. `m` rows share each chunk of x. Returns
// whether the sums may be inexact.
//
// Without pairs it scales the sums once a block, in place of each weight. That changes no bit if no
// sum is rounded as a subnormal, which `min_scale` rules out, and none overflows. As units are at
// most 1, an overflow shows.
INLINE bool multiply_some(Floats (*sums)[VECTORS], const float *x, int64_t m, const Columns *w,
                          int blocks, int rows, int first, int width, bool pairs) {
    const int steps = steps_per_word(pairs);
    Floats sum[FEW_ROWS][VECTORS] = {0}, scales[VECTORS];
    bool inexact = false;
    w += first;
    const int min_scale = w->min_scale > MIN_UNIT_SCALE ? w->min_scale : MIN_UNIT_SCALE;
    for (int64_t block = 0; block < blocks; block++) {
        if (pairs) FOR(v, width) scales[v] = load_pair_scales(w[v], block, &inexact);
        else if (!load_units(scales, w, width, block, min_scale)) return true;
        else FOR(v, width) FOR(r, rows) sum[r][v] *= inverse(scales[v]);
        // In a loop of its own, and so through memory: 16 registers are too few for both steps.
        Expanded expanded[4][VECTORS];
        _Pragma("GCC unroll 1") for (int i = 0; i < 4; i++)
            FOR(v, width) expand(&expanded[i][v], word_of(w[v], 4 * block + i));
        _Pragma("GCC unroll 1") for (int i = 0; i < 4; i++) {
            const int64_t word = 4 * block + i;
            FOR(v, width) if (v * LANES % PANEL == 0)
                __builtin_prefetch(w[v].codes + (word + 16) * 4 * PANEL);
            FOR(step, steps) FOR(v, width) {
                const int element = element_of(step, pairs);
                const Words codes = word_of(w[v], word);
                Floats weights = decode(codes, &expanded[i][v], element, scales[v], pairs);
                FOR(r, rows)
                sum[r][v] = accumulate(sum[r][v], weights, x[r * CHUNK_STEPS + element], pairs);
            }
            x += steps;
        }
        // Volatile, or the units stay in registers all through the block, and the sums spill.
        if (!pairs) FOR(v, width) FOR(r, rows) sum[r][v] *= *(volatile Floats *)&scales[v];
        x += (block + 1) % blocks_per_chunk(pairs) ? 0 : (m - 1) * CHUNK_STEPS;
    }
    FOR(r, rows) FOR(v, width) sums[r][first + v] = sum[r][v];
    return inexact;
}

INLINE bool multiply_packed(Floats (*sums)[VECTORS], const float *x, int64_t m, const Columns *w,
                            int blocks, int rows, bool pairs) {
    const int width = rows == 1 ? VECTORS : NARROW;
    bool inexact = false;
    for (int first = 0; first < VECTORS; first += width)
        inexact |= multiply_some(sums, x, m, w, blocks, rows, first, width, pairs);
    return inexact;
}

// The number of rows must be a constant for their sums to stay in registers.
INLINE bool multiply_few(Floats (*sums)[VECTORS], const float *x, int64_t m, const Columns *w,
                         int blocks, int rows, bool pairs) {
    switch (rows) {
    case 1: return multiply_packed(sums, x, m, w, blocks, 1, pairs);
    case 2: return multiply_packed(sums, x, m, w, blocks, 2, pairs);
    case 3: return multiply_packed(sums, x, m, w, blocks, 3, pairs);
    default: return multiply_packed(sums, x, m, w, blocks, FEW_ROWS, pairs);
    }
}

INLINE bool decode_tile(Floats (*tile)[VECTORS], const Columns *w, int blocks, bool pairs) {
    const int steps = steps_per_word(pairs);
    bool inexact = false;
    for (int v = 0; v < VECTORS; v++)
        for (int block = 0; block < blocks; block++) {
            Floats scales;
            const bool is_extreme = !pairs && !load_units(&scales, w + v, 1, block, MIN_UNIT_SCALE);
            if (pairs) scales = load_pair_scales(w[v], block, &inexact);
            // Its unit may underflow, so such a block gets its scale in a second step.
            if (is_extreme) scales = (Floats){0} + 1.f / (1 << UNIT_BITS);
            for (int word = 4 * block; word < 4 * block + 4; word++) {
                __builtin_prefetch(w[v].codes + (word + 4 * blocks) * 4 * PANEL, 0, 2);
                Expanded expanded;
                const Words codes = word_of(w[v], word);
                expand(&expanded, codes);
                FOR(i, steps) {
                    Floats weights = decode(codes, &expanded, i, scales, pairs);
                    if (!pairs) weights *= scales;
                    tile[word * steps + i][v] = weights;
                }
            }
            if (is_extreme)
                for (int i = 0; i < BLOCK; i++)
                    tile[block * BLOCK + i][v] *= scale_values(scale_bytes(w[v], block));
        }
    return inexact;
}

INLINE void multiply_tile(Floats (*sums)[VECTORS], const float *operands, Floats (*tile)[VECTORS],
                          int blocks, int rows, bool pairs) {
    const int steps = steps_per_word(pairs);
    for (int first = 0; first < VECTORS; first += NARROW) {
        const float *x = operands, *next = x + TILE_ROWS * CHUNK_STEPS;
        const Floats *weights = tile[0] + first;
        Floats sum[TILE_ROWS][NARROW];
        FOR(r, rows) FOR(v, NARROW) sum[r][v] = sums[r][first + v];
        for (int word = 0; word < 4 * blocks; word++) {
            // The next rows' operands follow these in memory.
            FOR(line, 3) __builtin_prefetch(next + 16 * line);
            next += TILE_ROWS * steps;
            _Pragma("GCC unroll 1") for (int step = 0; step < steps; step++) {
                const int element = element_of(step, pairs);
                FOR(r, rows) FOR(v, NARROW)
                sum[r][v] = accumulate(sum[r][v], weights[element * VECTORS + v],
                                       x[r * CHUNK_STEPS + element], pairs);
            }
            x += steps, weights += steps * VECTORS;
        }
        FOR(r, rows) FOR(v, NARROW) sums[r][first + v] = sum[r][v];
    }
}

INLINE bool multiply_chunk(Floats (*sums)[VECTORS], const float *x, const Columns *w, int blocks,
                           int rows, bool pairs) {
    _Alignas(64) Floats tile[CHUNK_STEPS][VECTORS];
    bool inexact = decode_tile(tile, w, blocks, pairs);
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, sums += TILE_ROWS, x += TILE_ROWS * CHUNK_STEPS)
        multiply_tile(sums, x, tile, blocks, TILE_ROWS, pairs);
    switch (rows) {
    case 1: multiply_tile(sums, x, tile, blocks, 1, pairs); break;
    case 2: multiply_tile(sums, x, tile, blocks, 2, pairs); break;
    case 3: multiply_tile(sums, x, tile, blocks, 3, pairs); break;
    case 4: multiply_tile(sums, x, tile, blocks, 4, pairs); break;
    case 5: multiply_tile(sums, x, tile, blocks, 5, pairs); break;
    }
    return inexact;
}

// The main loop: the sums of a task's rows and TILE_N columns. Returns its detours.
INLINE int multiply_task(Floats (*sums)[VECTORS], const Gemm *g, Task task, int64_t column,
                         int min_scale, bool pairs) {
    const int64_t blocks = ceil_div(g->k, BLOCK);
    const float *x = g->operands + task.row * CHUNK_STEPS;
    column += task.expert * ceil_div(g->n, N_MULTIPLE) * N_MULTIPLE;
    Columns w[VECTORS];
    FOR(v, VECTORS) {
        int64_t first = column + v * LANES, start = first / PANEL * blocks * PANEL;
        w[v].codes = g->codes + start * BLOCK / 2 + first % PANEL * 4;
        w[v].scales = g->scales + start + first % PANEL;
        w[v].min_scale = min_scale;
    }
    int detours = 0;
    if (task.rows <= PACKED_ROWS) {
        bool inexact = false;
        for (int r = 0; r < task.rows && !inexact; r += FEW_ROWS)
            inexact = multiply_few(sums + r, x + r * CHUNK_STEPS, g->m, w, blocks,
                                   least(task.rows - r, FEW_ROWS), pairs);
        if (pairs) return inexact ? REPEATED : 0;
        if (!inexact && are_finite(sums, task.rows)) return 0;
        detours = TILED;
    }
    memset(sums, 0, task.rows * sizeof sums[0]);
    for (int64_t block = 0; block < blocks; block += blocks_per_chunk(pairs)) {
        int count = least(blocks - block, blocks_per_chunk(pairs));
        if (multiply_chunk(sums, x, w, count, task.rows, pairs)) detours |= REPEATED;
        x += g->m * CHUNK_STEPS;
        FOR(v, VECTORS) w[v].codes += count * PANEL * BLOCK / 2, w[v].scales += count * PANEL;
    }
    return detours;
}

static void store_task(Floats (*sums)[VECTORS], const Gemm *g, const Grouping *grouping, Task task,
                       int64_t column) {
    const int halves = is_gated(g->nonlinearity) ? 2 : 1;
    const int64_t width = grouping ? g->features : g->n, first = column / halves;
    const int count = least(width - first, TILE_N / halves);
    float bias[2][TILE_N] = {0}, y[TILE_N];
    for (int half = 0; g->bias && half < halves; half++)
        load_values(bias[half], g->bias, (task.expert * halves + half) * width + first, count,
                    g->bias_dtype);
    for (int r = 0; r < task.rows; r++) {
        finish(y, (float *)sums[r], bias[0], bias[1], count, g->nonlinearity);
        int64_t row = grouping ? grouping->pairs[task.row + r] : task.row + r;
        store_values(y, g->out, row * width + first, count, g->dtype);
    }
}

// Returns the operands' `least_exponent`.
static int prepare_segment(const Gemm *g, int64_t from, int64_t row, int64_t start, bool pairs) {
    float values[SEGMENT] = {0};
    const int count = least(g->k - start, SEGMENT);
    load_values(values, g->x, from * g->k + start, count, g->dtype);
    if (g->matrices)
        transform_values(values, count, g->matrices + start / g->transform_block * g->matrix_stride,
                         g->transform_block, g->matrix_stride, g->dtype);
    if (g->rounding != UNROUNDED)
        for (int i = 0; i < count; i += BLOCK) round_block(values + i, g->rounding);
    const int64_t step = pairs ? start / 2 : start;
    float *to = g->operands + (step / CHUNK_STEPS * g->m + row) * CHUNK_STEPS + step % CHUNK_STEPS;
    if (pairs) pack_pairs(to, values);
    else memcpy(to, values, sizeof values);
    return least_exponent(values);
}

// One parallel region covers all rows, and so all experts. `grouping` is NULL for a dense layer.
static int run(const Gemm *g, const Grouping *grouping, bool pairs) {
    const int64_t rows = grouping ? grouping->rows : g->m;
    const int64_t tasks = grouping ? grouping->task_count : ceil_div(rows, task_height(rows));
    int detours = 0, exponent = 255;
#pragma omp parallel num_threads(g->threads) reduction(| : detours)
    {
#pragma omp for collapse(2) reduction(min : exponent)
        for (int64_t row = 0; row < rows; row++)
            for (int64_t start = 0; start < g->k; start += SEGMENT) {
                int64_t from = grouping ? grouping->pairs[row] / g->pairs_per_row : row;
                exponent = least(exponent, prepare_segment(g, from, row, start, pairs));
            }
        if (pairs && exponent == 0) detours |= REPEATED;
        const int min_scale = least_safe_scale(exponent);
#pragma omp for collapse(2) schedule(guided) nowait
        for (int64_t t = 0; t < tasks; t++)
            for (int64_t column = 0; column < g->n; column += TILE_N) {
                _Alignas(64) Floats sums[TASK_ROWS][VECTORS];
                const Task task = grouping ? grouping->tasks[t] : nth_task(0, 0, rows, t);
                detours |= pairs ? multiply_task(sums, g, task, column, min_scale, true)
                                 : multiply_task(sums, g, task, column, min_scale, false);
                store_task(sums, g, grouping, task, column);
            }
    }
    return detours;
}

// Returns its detours, as the two entry points do.
static int run_exactly(const Gemm *g, const Grouping *grouping) {
    bool pairs = false;
#ifdef HAS_PAIRS
    pairs = (g->dtype == BF16 || g->rounding != UNROUNDED) && __builtin_cpu_supports("avx512bf16");
#endif
    const int detours = run(g, grouping, pairs);
    return detours & REPEATED ? detours | run(g, grouping, false) : detours;
}

int mxfp4_gemm(const Gemm *g) { return run_exactly(g, NULL); }

// The GEMMs' M is the number of pairs, and `down` reads what `up` writes.
int mxfp4_experts(const Gemm *up, const Gemm *down, const Route *route) {
    const Grouping grouping = sort_pairs(route);
    int detours = run_exactly(up, &grouping);
    detours |= run_exactly(down, &grouping);
    mix(route, down->out, down->features, down->dtype, down->threads);
    return detours;
}
