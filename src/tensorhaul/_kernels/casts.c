/* Casts between F64, F32, F16 and BF16, rounding to nearest even.
 *
 * Every cast passes through F32. A NaN keeps its sign and the top of its payload, and becomes
 * quiet, as it does in hardware. cast.py holds a NumPy version that gives the same bits.
 */
#include "kernels.h"

/* A loop converts n values and says whether a finite one became infinite. */
typedef int (*loop)(const char *in, char *out, size_t n);

INLINE uint32_t bf16_f32(uint16_t x, int *over) { return (uint32_t)x << 16; }

INLINE uint16_t f32_bf16(uint32_t x, int *over) {
    int32_t size = (int32_t)(x & 0x7FFFFFFF);
    *over |= (size >= 0x7F7F8000) & (size < 0x7F800000);
    return (uint16_t)(pick(size > 0x7F800000, x | 0x400000, x + 0x7FFF + (x >> 16 & 1)) >> 16);
}

INLINE uint16_t f32_f16(uint32_t x, int *over) {
    uint32_t size = x & 0x7FFFFFFF;
    /* Beside 0.5, the last bit of an F32 is worth one F16 subnormal: the addition rounds. */
    uint32_t small = bits_of(float_of(size) + 0.5f) - 0x3F000000;
    uint32_t out = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    out = pick(size < 0x38800000, small, out);
    out = pick(size >= 0x477FF000, 0x7C00, out);
    out = pick(size > 0x7F800000, 0x7E00 | (size >> 13 & 0x3FF), out);
    *over |= (size >= 0x477FF000) & (size < 0x7F800000);
    return (uint16_t)((x >> 16 & 0x8000) | out);
}

INLINE double f32_f64(float x, int *over) { return x; }

INLINE uint32_t f64_f32(double x, int *over) {
    uint32_t out = bits_of((float)x);
    *over |= ((out & 0x7FFFFFFF) == 0x7F800000) & (x - x == 0);
    return out;
}

/* Rounds to odd, so that a second rounding to 16 bits gives what a single one would. */
INLINE uint32_t f64_odd(double x, int *over) {
    float near = (float)x;
    double back = near;
    uint32_t away = ((x > 0) & (back > x)) | ((x < 0) & (back < x));
    return (bits_of(near) - away) | (uint32_t)((back < x) | (back > x));
}

#define LOOP(attribute, name, convert, from, to)                    \
    attribute static int name(const char *in, char *out, size_t n) { \
        int over = 0;                                               \
        for (size_t i = 0; i < n; i++) {                            \
            from x;                                                 \
            memcpy(&x, in + i * sizeof x, sizeof x);                \
            to y = convert(x, &over);                               \
            memcpy(out + i * sizeof y, &y, sizeof y);               \
        }                                                           \
        return over;                                                \
    }

#define SHARED_LOOPS(attribute, set)                                 \
    LOOP(attribute, set##_bf16_f32, bf16_f32, uint16_t, uint32_t)    \
    LOOP(attribute, set##_f32_bf16, f32_bf16, uint32_t, uint16_t)    \
    LOOP(attribute, set##_f32_f64, f32_f64, float, double)           \
    LOOP(attribute, set##_f64_f32, f64_f32, double, uint32_t)        \
    LOOP(attribute, set##_f64_odd, f64_odd, double, uint32_t)

typedef struct { loop to_f32[KINDS], from_f32[KINDS], f64_odd; } kernels;

#define KERNELS(set, f32_bf16)                                       \
    {{set##_f64_f32, NULL, set##_f16_f32, set##_bf16_f32},           \
     {set##_f32_f64, NULL, set##_f32_f16, f32_bf16},                 \
     set##_f64_odd}

#define PLAIN
SHARED_LOOPS(PLAIN, portable)
LOOP(PLAIN, portable_f16_f32, f16_f32, uint16_t, uint32_t)
LOOP(PLAIN, portable_f32_f16, f32_f16, uint32_t, uint16_t)
static const kernels PORTABLE = KERNELS(portable, portable_f32_bf16);

#ifdef HAVE_AVX2
SHARED_LOOPS(AVX2, avx2)

/* The processor's own prefetching stops at the end of each page. */
enum { AHEAD = 2048 };

/* Sixteens without a NaN need only the rounding, and most sixteens have none. */
AVX2 static int avx2_f32_bf16_packed(const char *in, char *out, size_t n) {
    const __m256i size = _mm256_set1_epi32(0x7FFFFFFF), one = _mm256_set1_epi32(1);
    int over = 0;
    size_t i = 0;
    for (; i + 16 <= n; i += 16) {
        __m256i x[2];
        _mm_prefetch(in + 4 * i + AHEAD, _MM_HINT_T0);
        for (int k = 0; k < 2; k++) x[k] = _mm256_loadu_si256((const __m256i *)(in + 4 * i) + k);
        __m256i largest = _mm256_max_epi32(_mm256_and_si256(x[0], size), _mm256_and_si256(x[1], size));
        if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(0x7F7F8000 - 1)))) {
            over |= avx2_f32_bf16(in + 4 * i, out + 2 * i, 16);
            continue;
        }
        for (int k = 0; k < 2; k++) {
            __m256i odd = _mm256_and_si256(_mm256_srli_epi32(x[k], 16), one);
            __m256i half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
            x[k] = _mm256_srli_epi32(_mm256_add_epi32(x[k], half), 16);
        }
        __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32(x[0], x[1]), 0xD8);
        _mm256_storeu_si256((__m256i *)(out + 2 * i), both);
    }
    return over | avx2_f32_bf16(in + 4 * i, out + 2 * i, n - i);
}

AVX2 static int avx2_f16_f32(const char *in, char *out, size_t n) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        __m128i x = _mm_loadu_si128((const __m128i *)(in + 2 * i));
        _mm256_storeu_ps((float *)(out + 4 * i), _mm256_cvtph_ps(x));
    }
    return portable_f16_f32(in + 2 * i, out + 4 * i, n - i);
}

AVX2 static int avx2_f32_f16(const char *in, char *out, size_t n) {
    __m256i over = _mm256_setzero_si256();
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        _mm_prefetch(in + 4 * i + AHEAD, _MM_HINT_T0);
        __m256i x = _mm256_loadu_si256((const __m256i *)(in + 4 * i));
        __m256i size = _mm256_and_si256(x, _mm256_set1_epi32(0x7FFFFFFF));
        __m256i large = _mm256_cmpgt_epi32(size, _mm256_set1_epi32(0x477FF000 - 1));
        __m256i finite = _mm256_cmpgt_epi32(_mm256_set1_epi32(0x7F800000), size);
        over = _mm256_or_si256(over, _mm256_and_si256(large, finite));
        __m128i y = _mm256_cvtps_ph(_mm256_castsi256_ps(x), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((__m128i *)(out + 2 * i), y);
    }
    return portable_f32_f16(in + 4 * i, out + 2 * i, n - i) | !_mm256_testz_si256(over, over);
}

static const kernels WITH_AVX2 = KERNELS(avx2, avx2_f32_bf16_packed);
#endif

int cast_values(int fast, const char *in, int from, char *out, int to, size_t n) {
    const kernels *set = &PORTABLE;
#ifdef HAVE_AVX2
    if (fast) set = &WITH_AVX2;
#endif
    if (from == F32) return set->from_f32[to](in, out, n);
    if (to == F32) return set->to_f32[from](in, out, n);
    loop first = from == F64 ? set->f64_odd : set->to_f32[from];
    char middle[4 * BLOCK];
    int over = 0;
    for (size_t i = 0; i < n; i += BLOCK) {
        size_t count = n - i < BLOCK ? n - i : BLOCK;
        first(in + i * WIDTH[from], middle, count);
        over |= set->from_f32[to](middle, out + i * WIDTH[to], count);
    }
    return over;
}
