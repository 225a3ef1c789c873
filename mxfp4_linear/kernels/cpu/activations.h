// What happens to a segment of a row on its way in and out: dtype, block transform, MX rounding.
#include <math.h>
#include <string.h>

enum { BLOCK = 32, SEGMENT = 128 };  // a segment holds whole blocks of any transform
enum Dtype { BF16, FP16, FP32 };
enum Rounding { UNROUNDED, MXFP4, MXFP8 };

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static void load_values(float *restrict values, const void *from, int64_t start, int count,
                        enum Dtype dtype) {
    const uint16_t *halves = (const uint16_t *)from + start;
    int i = 0;
    if (dtype == FP32) {
        memcpy(values, (const float *)from + start, 4 * count);
    } else if (dtype == BF16) {
        for (; i < count; i++) values[i] = from_bits((uint32_t)halves[i] << 16);
    } else {
        for (; i + 8 <= count; i += 8)
            _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128((void *)(halves + i))));
        for (; i < count; i++) values[i] = _cvtsh_ss(halves[i]);
    }
}

static void store_values(const float *restrict values, void *to, int64_t start, int count,
                         enum Dtype dtype) {
    uint16_t *halves = (uint16_t *)to + start;
    int i = 0;
    if (dtype == FP32) {
        memcpy((float *)to + start, values, 4 * count);
    } else if (dtype == BF16) {
        for (; i < count; i++) {
            uint32_t bits = bits_of(values[i]);
            halves[i] = values[i] != values[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        }
    } else {
        for (; i + 8 <= count; i += 8)
            _mm_storeu_si128((void *)(halves + i), _mm256_cvtps_ph(_mm256_loadu_ps(values + i), 0));
        for (; i < count; i++) halves[i] = _cvtss_sh(values[i], 0);
    }
}

INLINE void multiply_block(float *restrict out, const float *x, const float *matrix, int size) {
    for (int i = 0; i < size; i++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int j = 0; j < size; j++) sum += x[j] * matrix[i * size + j];
        out[i] = sum;
    }
}

// Each block of `size` values becomes x @ T.T, rounded to `dtype`.
static void transform_values(float *values, int count, const float *matrices, int size,
                             int64_t matrix_stride, enum Dtype dtype) {
    float product[SEGMENT], rounded[SEGMENT];
    for (int i = 0; i < count; i += size, matrices += matrix_stride) {
        if (size == BLOCK) multiply_block(product + i, values + i, matrices, BLOCK);  // unrolls
        else multiply_block(product + i, values + i, matrices, size);
    }
    store_values(product, rounded, 0, count, dtype);
    load_values(values, rounded, 0, count, dtype);
}

// The codec's round_to_mxfp4 or round_to_mxfp8 on one block, by the same bit tricks.
static void round_block(float *values, enum Rounding rounding) {
    const bool fp4 = rounding == MXFP4;
    const uint32_t carry = fp4 ? 0x200000 : 0x1FFFFF;
    const uint32_t lowest_binade = bits_of(fp4 ? 1 : 0x1p-6f), largest = bits_of(fp4 ? 6 : 448);
    const uint32_t dropped_bits = fp4 ? 22 : 20;
    uint32_t amax = 0;
    for (int i = 0; i < BLOCK; i++) {
        uint32_t magnitude = bits_of(values[i]) & 0x7FFFFFFF;
        amax = magnitude > amax ? magnitude : amax;
    }
    int scale = (int)((amax + carry) >> 23) - (fp4 ? 2 : 8);
    scale = scale < 1 ? 1 : least(scale, 252);
    const float down = from_bits((254 - scale) << 23);
    const float up = amax >= 0x7F800000 ? NAN : from_bits(scale << 23);
    for (int i = 0; i < BLOCK; i++) {
        uint32_t magnitude = bits_of(fabsf(values[i] * down));
        magnitude = magnitude < largest ? magnitude : largest;
        uint32_t binade = magnitude & 0x7F800000;
        float pivot = from_bits((binade > lowest_binade ? binade : lowest_binade) + (dropped_bits << 23));
        values[i] = copysignf(from_bits(magnitude) + pivot - pivot, values[i]) * up;
    }
}

// The least exponent field among a segment's values that are not zero.
static int least_exponent(const float *values) {
    uint32_t below_least = 0x7F800000 - 1;
    for (int i = 0; i < SEGMENT; i++) {
        uint32_t below = (bits_of(values[i]) & 0x7FFFFFFF) - 1;  // zero wraps around
        below_least = below < below_least ? below : below_least;
    }
    return (below_least + 1) >> 23;
}

// Packs values 0 to 3 of every eight with values 4 to 7, as the codes pair up. They must be bf16
// numbers.
static void pack_pairs(float *restrict pairs, const float *restrict values) {
    for (int i = 0; i < SEGMENT / 8; i++)
        for (int j = 0; j < 4; j++)
            pairs[4 * i + j] = from_bits(bits_of(values[8 * i + j]) >> 16 |
                                         (bits_of(values[8 * i + j + 4]) & 0xFFFF0000));
}
