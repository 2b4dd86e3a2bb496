/* Floats to codes, in groups along rows. encoding.py has the NumPy twins.
 *
 * Each step is here twice: for one value, and for eight in AVX2. The first also takes a group's end.
 */
#include "kernels.h"

static const float INTEGER_ROUNDER = 12582912.0f; /* 1.5 * 2^23, whose last place is 1 */

/* What one group is scaled by. */
typedef struct { float factor, zero, step; } scale;

INLINE float float_at(const char *floats, size_t i) { float f; memcpy(&f, floats + 4 * i, 4); return f; }

INLINE uint32_t bits_at(const char *values, int kind, size_t i) {
    if (kind == F32) return bits_of(float_at(values, i));
    uint16_t half;
    memcpy(&half, values + 2 * i, 2);
    return kind == BF16 ? (uint32_t)half << 16 : f16_f32(half, NULL);
}

INLINE scale scale_of(const scaling *by, size_t g) {
    return (scale){float_at(by->factors, g), by->zeros ? float_at(by->zeros, g) : 0, float_at(by->steps, g)};
}

/* As signed integers, the bits of positive floats are in order; as unsigned ones, those of negative
 * floats are, and come last. A NaN is beyond all others of its sign, and so is never lost. */
typedef struct { uint32_t low; int32_t high; } range;

INLINE range widened(range r, const char *values, int kind, size_t i, size_t end) {
    for (; i < end; i++) {
        uint32_t bits = bits_at(values, kind, i);
        r.high = (int32_t)bits > r.high ? (int32_t)bits : r.high;
        r.low = bits > r.low ? bits : r.low;
    }
    return r;
}

/* Adding a float whose last place is the narrow float's rounds to that, and counts its steps. */
INLINE uint32_t narrow_float(float value, code_kind kind, float *rounded) {
    uint32_t sign = bits_of(value) & 0x80000000u, least = (uint32_t)(127 + kind.least_exponent);
    uint32_t size = MIN(bits_of(value) ^ sign, bits_of(kind.highest));
    uint32_t exponent = size >> 23 > least ? size >> 23 : least;
    uint32_t rounder = (exponent + 23 - kind.fraction_bits) << 23;
    float sum = float_of(size) + float_of(rounder);
    *rounded = float_of(bits_of(sum - float_of(rounder)) | sign);
    return (((exponent - least) << kind.fraction_bits) + bits_of(sum) - rounder) | sign >> (32 - kind.bits);
}

INLINE uint32_t integer(float value, code_kind kind, float *rounded) {
    value = value > -kind.highest - 1 ? value : -kind.highest - 1;
    float sum = (value < kind.highest ? value : kind.highest) + INTEGER_ROUNDER;
    *rounded = sum - INTEGER_ROUNDER;
    return bits_of(sum) - bits_of(INTEGER_ROUNDER) + kind.offset;
}

static void encode_each(const grouped_rows *in, size_t i, size_t end, scale s, int multiplies,
                        code_kind kind, uint8_t *codes, squares *sums) {
    for (; i < end; i++) {
        float value = float_of(bits_at(in->values, in->kind, i)), rounded;
        float scaled = multiplies ? value * s.factor : value / s.factor;
        codes[i] = (uint8_t)(kind.fraction_bits ? narrow_float(scaled, kind, &rounded)
                                                : integer(scaled + s.zero, kind, &rounded));
        double gap = (rounded - s.zero) * s.step - value;
        sums->error += gap * gap;
        sums->size += (double)value * value;
    }
}

#ifdef HAVE_AVX2
#define EVERY(bits) _mm256_set1_epi32((int)(bits))
#define FLOATS(v) _mm256_castsi256_ps(v)
#define BITS(v) _mm256_castps_si256(v)

AVX2 INLINE __m256 eight_at(const char *values, int kind, size_t i) {
    if (kind == F32) return _mm256_loadu_ps((const float *)(values + 4 * i));
    __m128i halves = _mm_loadu_si128((const __m128i *)(values + 2 * i));
    if (kind == F16) return _mm256_cvtph_ps(halves);
    return FLOATS(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 INLINE range range_avx2(const char *values, int kind, size_t i, size_t end) {
    __m256i lows = EVERY(0x80000000u), highs = EVERY(0);
    for (; i + 8 <= end; i += 8) {
        __m256i bits = BITS(eight_at(values, kind, i));
        lows = _mm256_max_epu32(lows, bits);
        highs = _mm256_max_epi32(highs, bits);
    }
    __m128i low = _mm_max_epu32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1));
    __m128i high = _mm_max_epi32(_mm256_castsi256_si128(highs), _mm256_extracti128_si256(highs, 1));
    /* No high is negative, so both now go by one order. */
    __m128i both = _mm_max_epu32(_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high));
    both = _mm_max_epu32(both, _mm_srli_si128(both, 8));
    range r = {(uint32_t)_mm_cvtsi128_si32(both), _mm_extract_epi32(both, 1)};
    return widened(r, values, kind, i, end);
}

AVX2 INLINE __m256i narrow_floats(__m256 values, code_kind kind, __m256 *rounded) {
    __m256i sign = _mm256_and_si256(BITS(values), EVERY(0x80000000u));
    __m256i size = _mm256_min_epi32(_mm256_xor_si256(BITS(values), sign), EVERY(bits_of(kind.highest)));
    __m256i least = EVERY((127 + kind.least_exponent) << 23), dropped = EVERY(23 - kind.fraction_bits);
    __m256i exponent = _mm256_max_epi32(_mm256_and_si256(size, EVERY(0x7F800000)), least);
    __m256i rounder = _mm256_add_epi32(exponent, EVERY((23 - kind.fraction_bits) << 23));
    __m256 sum = _mm256_add_ps(FLOATS(size), FLOATS(rounder));
    *rounded = _mm256_or_ps(_mm256_sub_ps(sum, FLOATS(rounder)), FLOATS(sign));
    __m256i codes = _mm256_srlv_epi32(_mm256_sub_epi32(exponent, least), dropped);
    codes = _mm256_add_epi32(codes, _mm256_sub_epi32(BITS(sum), rounder));
    return _mm256_or_si256(codes, _mm256_srlv_epi32(sign, EVERY(32 - kind.bits)));
}

AVX2 INLINE __m256i integers(__m256 values, code_kind kind, __m256 *rounded) {
    values = _mm256_max_ps(values, _mm256_set1_ps(-kind.highest - 1));
    __m256i whole = _mm256_cvtps_epi32(_mm256_min_ps(values, _mm256_set1_ps(kind.highest)));
    *rounded = _mm256_cvtepi32_ps(whole);
    return _mm256_and_si256(_mm256_add_epi32(whole, EVERY(kind.offset)), EVERY(255));
}

AVX2 INLINE double sum_of(__m256 lanes) {
    float each[8];
    _mm256_storeu_ps(each, lanes);
    double sum = 0;
    for (int k = 0; k < 8; k++) sum += each[k];
    return sum;
}

AVX2 INLINE void encode_row_avx2(int from, int is_float, const grouped_rows *in, size_t row,
                                 const scaling *by, code_kind kind, uint8_t *codes, squares *sums) {
    const char *values = in->values;
    size_t i = row * in->columns, last = i + in->columns, group = in->group;
    int multiplies = by->multiplies;
    __m256 errors = _mm256_setzero_ps(), sizes = errors;
    for (size_t g = row * in->groups; i < last; g++) {
        scale s = scale_of(by, g);
        __m256 factor = _mm256_set1_ps(s.factor), zero = _mm256_set1_ps(s.zero), step = _mm256_set1_ps(s.step);
        size_t end = MIN(i + group, last);
        for (; i + 16 <= end; i += 16) {
            __m256i halves[2];
            for (int k = 0; k < 2; k++) {
                __m256 value = eight_at(values, from, i + 8 * k), rounded;
                __m256 scaled = multiplies ? _mm256_mul_ps(value, factor) : _mm256_div_ps(value, factor);
                halves[k] = is_float ? narrow_floats(scaled, kind, &rounded)
                                     : integers(_mm256_add_ps(scaled, zero), kind, &rounded);
                if (!is_float) rounded = _mm256_sub_ps(rounded, zero);
                __m256 gap = _mm256_sub_ps(_mm256_mul_ps(rounded, step), value);
                errors = _mm256_add_ps(errors, _mm256_mul_ps(gap, gap));
                sizes = _mm256_add_ps(sizes, _mm256_mul_ps(value, value));
            }
            __m256i words = _mm256_permute4x64_epi64(_mm256_packus_epi32(halves[0], halves[1]), 0xD8);
            __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
            _mm_storeu_si128((__m128i *)(codes + i), bytes);
        }
        if (i < end) encode_each(in, i, end, s, multiplies, kind, codes, sums);
        i = end;
    }
    sums->error += sum_of(errors);
    sums->size += sum_of(sizes);
}

AVX2 static void encode_row_fast(const grouped_rows *in, size_t row, const scaling *by,
                                 code_kind kind, uint8_t *codes, squares *sums) {
#define SPECIALISE(from)                                                                    \
    if (in->kind == from && kind.fraction_bits) encode_row_avx2(from, 1, in, row, by, kind, codes, sums); \
    else if (in->kind == from) encode_row_avx2(from, 0, in, row, by, kind, codes, sums);
    SPECIALISE(F32) SPECIALISE(F16) SPECIALISE(BF16)
}

AVX2 static range range_fast(const char *values, int kind, size_t i, size_t end) {
    if (kind == F32) return range_avx2(values, F32, i, end);
    return kind == F16 ? range_avx2(values, F16, i, end) : range_avx2(values, BF16, i, end);
}
#else
#define encode_row_fast(...) (void)0
#define range_fast(...) none
#endif

void find_ranges(int fast, const grouped_rows *in, char *lows, char *highs) {
    const range none = {0x80000000u, 0};
    for (size_t row = 0, g = 0; row < in->rows; row++)
        for (size_t start = 0; start < in->columns; start += in->group, g++) {
            size_t i = row * in->columns + start, end = i + MIN(in->group, in->columns - start);
            range r = fast ? range_fast(in->values, in->kind, i, end)
                           : widened(none, in->values, in->kind, i, end);
            memcpy(lows + 4 * g, &r.low, 4);
            memcpy(highs + 4 * g, &r.high, 4);
        }
}

squares encode_values(int fast, const grouped_rows *in, const scaling *by, code_kind kind, uint8_t *codes) {
    squares sums = {0, 0};
    for (size_t row = 0; row < in->rows; row++) {
        if (fast) encode_row_fast(in, row, by, kind, codes, &sums);
        for (size_t g = 0; !fast && g < in->groups; g++) {
            size_t start = g * in->group, i = row * in->columns + start;
            size_t end = i + MIN(in->group, in->columns - start);
            encode_each(in, i, end, scale_of(by, row * in->groups + g), by->multiplies, kind, codes, &sums);
        }
    }
    return sums;
}
