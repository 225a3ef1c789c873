// The few vector steps that differ between AVX2 and AVX-512. A lane is one output column, and a
// lane of `Words` holds eight E2M1 codes of that column, the first in its lowest nibble.
#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

enum { PANEL = 16 };

// A task is VECTORS wide, so that one row has enough sums in flight. Registers hold several rows'
// sums for NARROW of those at a time. Up to PACKED_ROWS rows are multiplied straight from the
// packed codes: decoding those once more is cheaper than filling a tile.
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4, NARROW = 4, PACKED_ROWS = 4 };  // 6 rows fill 24 of 32 registers
#else
enum { LANES = 8, VECTORS = 4, NARROW = 2, PACKED_ROWS = 8 };  // 12 of 16
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
// Only for loading: the compiler passes values of such a type through the stack.
typedef Words StoredWords __attribute__((aligned(1), may_alias));

// A word's eight codes, half decoded. Only AVX2 uses it: see `expand`.
typedef struct {
    Words parts[2];  // the even elements, and the odd
} Expanded;

// `e2m1` gives values times 2^UNIT_BITS. AVX2 gets them so for free, and AVX-512 follows suit, so
// that both are fast on the same scales.
enum { UNIT_BITS = 25, NAN_SCALE = 255 };

// E8M0 is an fp32 exponent field, except that byte 0 is the subnormal 2^-127, and 255 is NaN.
INLINE Floats scale_values(Words bytes) {
    return (Floats)(bytes << 23 | ((Words)((bytes == 0) | (bytes == NAN_SCALE)) & 0x400000));
}

// All ones in the lanes whose block is not all zeros. Any scale would do for the others.
INLINE Words needs_scale(Words bytes, const uint8_t *codes) {
    Words any = {0};
    for (int i = 0; i < 4; i++) any |= *(const StoredWords *)(codes + i * 4 * PANEL);
    return (Words)(((any & 0x77777777) != 0) | (bytes == NAN_SCALE));
}

#ifdef __AVX512F__

INLINE Words widen(const uint8_t *bytes) {
    return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}

INLINE Words larger(Words a, Words b) { return (Words)_mm512_max_epu32((__m512i)a, (__m512i)b); }

INLINE bool any_above(Words words, uint32_t limit) {
    return _mm512_cmpgt_epu32_mask((__m512i)words, _mm512_set1_epi32(limit));
}

INLINE void expand(Expanded *to, Words codes) {}

// The value of one nibble of each lane, after `expand`.
INLINE Floats e2m1(Words codes, const Expanded *from, int element) {
    const Floats values = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)(codes >> 4 * element), values * (1 << UNIT_BITS));
}

INLINE Floats multiply_add(Floats sum, Floats w, float x) {
    return _mm512_fmadd_ps(w, _mm512_set1_ps(x), sum);
}

// With pairs a lane holds two bf16 numbers, and one instruction adds both products to an fp32
// sum, the upper one first. It takes subnormals for zero, in its operands and in its sums.
#define HAS_PAIRS 1
enum { MAX_PAIR_SCALE = 252 };

// How far each lane's exponent lies below that of MAX_PAIR_SCALE, in both halves.
INLINE Floats pair_scales(Words bytes) {
    Words drop = ((MAX_PAIR_SCALE - bytes) << 7) & 0xFFFF;
    return (Floats)(drop | drop << 16);
}

// The scaled values of nibbles 0 and 4. The table holds E2M1 under the largest scale, and the
// saturating subtraction lowers the exponents while it leaves zero alone.
INLINE Floats scaled_pairs(Words codes, Floats scales) {
    const __m256i values = _mm256_setr_epi16(
        0, 0x7D80, 0x7E00, 0x7E40, 0x7E80, 0x7EC0, 0x7F00, 0x7F40,
        0, -0x0280, -0x0200, -0x01C0, -0x0180, -0x0140, -0x0100, -0x00C0);
    __m512i top = _mm512_permutexvar_epi16((__m512i)codes, _mm512_broadcast_i64x4(values));
    return (Floats)_mm512_subs_epu16(top, (__m512i)scales);
}

INLINE Floats multiply_add_pairs(Floats sum, Floats w, float x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)_mm512_set1_ps(x));
}

// Whether a block that is not all zeros has a scale under `min_scale`, or too large for the table.
INLINE bool beyond_pairs(Words bytes, const uint8_t *codes, uint32_t min_scale) {
    const Words drop = MAX_PAIR_SCALE - bytes;
    const uint32_t limit = MAX_PAIR_SCALE - min_scale;
    if (__builtin_expect(!any_above(drop, limit), 1)) return false;
    return any_above(drop & needs_scale(bytes, codes), limit);
}

#else

INLINE Words widen(const uint8_t *bytes) {
    return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

INLINE Words larger(Words a, Words b) { return (Words)_mm256_max_epu32((__m256i)a, (__m256i)b); }

INLINE bool any_above(Words words, uint32_t limit) {
    return _mm256_movemask_ps((__m256)(words <= limit)) != 0xFF;
}

#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

// One byte shuffle looks up 32 codes, as twice their values.
INLINE void expand(Expanded *to, Words codes) {
    const __m256i doubled = BOTH_HALVES(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    for (int odd = 0; odd < 2; odd++) {
        const Words nibbles = codes >> 4 * odd & 0x0F0F0F0F;
        to->parts[odd] = (Words)_mm256_shuffle_epi8(doubled, (__m256i)nibbles);
    }
}

// At the top of its lane, a byte's sign is the lane's. Converting uses other ports than multiplying.
INLINE Floats e2m1(Words codes, const Expanded *from, int element) {
    const int byte = element / 2;
    const __m256i to_top = BOTH_HALVES(-1, -1, -1, byte, -1, -1, -1, 4 + byte,
                                       -1, -1, -1, 8 + byte, -1, -1, -1, 12 + byte);
    Words top = from->parts[element % 2];
    if (byte == 0) top <<= 24;
    else if (byte == 3) top &= 0xFF000000;
    else top = (Words)_mm256_shuffle_epi8((__m256i)top, to_top);
    return _mm256_cvtepi32_ps((__m256i)top);
}

INLINE Floats multiply_add(Floats sum, Floats w, float x) {
    return _mm256_fmadd_ps(w, _mm256_set1_ps(x), sum);
}

#endif
