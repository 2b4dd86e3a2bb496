/* Floats to codes, in groups along rows. encoding.py has the NumPy twins. */
#include "kernels.h"

INLINE uint32_t word_at(const char *words, size_t i) { uint32_t u; memcpy(&u, words + 4 * i, 4); return u; }
INLINE float float_at(const char *floats, size_t i) { return float_of(word_at(floats, i)); }

/* As signed integers, the bits of positive floats are in order; as unsigned ones, those of negative
 * floats are, and come last. A NaN is beyond all others of its sign, and so is never lost. */
INLINE void ranges(const grouped_rows *in, char *lows, char *highs) {
    for (size_t row = 0, g = 0; row < in->rows; row++)
        for (size_t start = 0; start < in->columns; start += in->group, g++) {
            const char *values = in->values + 4 * (row * in->columns + start);
            size_t n = MIN(in->group, in->columns - start);
            int32_t high = 0;
            uint32_t low = 0x80000000u;
            for (size_t i = 0; i < n; i++) {
                uint32_t bits = word_at(values, i);
                high = (int32_t)bits > high ? (int32_t)bits : high;
                low = bits > low ? bits : low;
            }
            memcpy(lows + 4 * g, &low, 4);
            memcpy(highs + 4 * g, &high, 4);
        }
}

/* Adding a float whose last place is the narrow float's rounds to that, and counts its steps. */
INLINE uint32_t narrow_float(float value, code_kind kind) {
    uint32_t size = MIN(bits_of(value) & 0x7FFFFFFF, bits_of(kind.highest));
    uint32_t least = (uint32_t)(127 + kind.least_exponent);
    uint32_t exponent = size >> 23 > least ? size >> 23 : least;
    uint32_t rounder = (exponent + 23 - kind.fraction_bits) << 23;
    uint32_t steps = bits_of(float_of(size) + float_of(rounder)) - rounder;
    uint32_t code = ((exponent - least) << kind.fraction_bits) + steps;
    return code | bits_of(value) >> 31 << (kind.bits - 1);
}

INLINE uint32_t integer(float value, code_kind kind) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23, whose last place is 1 */
    value = value > -kind.highest - 1 ? value : -kind.highest - 1;
    value = value < kind.highest ? value : kind.highest;
    return bits_of(value + rounder) - bits_of(rounder) + kind.offset;
}

INLINE void encode_as(int is_float, int multiplies, const grouped_rows *in, const char *factors,
                      const char *zeros, code_kind kind, uint8_t *__restrict codes) {
    for (size_t row = 0, g = 0; row < in->rows; row++)
        for (size_t start = 0; start < in->columns; start += in->group, g++) {
            const char *__restrict values = in->values + 4 * (row * in->columns + start);
            uint8_t *out = codes + row * in->columns + start;
            size_t n = MIN(in->group, in->columns - start);
            float factor = float_at(factors, g), zero = zeros ? float_at(zeros, g) : 0;
            for (size_t i = 0; i < n; i++) {
                float value = multiplies ? float_at(values, i) * factor : float_at(values, i) / factor;
                out[i] = (uint8_t)(is_float ? narrow_float(value, kind) : integer(value + zero, kind));
            }
        }
}

INLINE void encode(const grouped_rows *in, const char *factors, int multiplies, const char *zeros,
                   code_kind kind, uint8_t *codes) {
    if (!kind.fraction_bits) encode_as(0, multiplies, in, factors, zeros, kind, codes);
    else if (multiplies) encode_as(1, 1, in, factors, zeros, kind, codes);
    else encode_as(1, 0, in, factors, zeros, kind, codes);
}

#ifdef HAVE_AVX2
static AVX2 void ranges_avx2(const grouped_rows *in, char *lows, char *highs) { ranges(in, lows, highs); }
static AVX2 void encode_avx2(const grouped_rows *in, const char *factors, int multiplies,
                             const char *zeros, code_kind kind, uint8_t *codes) {
    encode(in, factors, multiplies, zeros, kind, codes);
}
#else
#define ranges_avx2 ranges
#define encode_avx2 encode
#endif

void find_ranges(int fast, const grouped_rows *in, char *lows, char *highs) {
    if (fast) ranges_avx2(in, lows, highs);
    else ranges(in, lows, highs);
}

void encode_values(int fast, const grouped_rows *in, const char *factors, int multiplies,
                   const char *zeros, code_kind kind, uint8_t *codes) {
    if (fast) encode_avx2(in, factors, multiplies, zeros, kind, codes);
    else encode(in, factors, multiplies, zeros, kind, codes);
}
