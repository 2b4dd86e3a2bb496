/* Codes of 4 or 8 bits, looked up in a table and scaled in groups. scaled.py is the NumPy twin. */
#include "kernels.h"

INLINE float float_at(const char *floats, size_t i) { float f; memcpy(&f, floats + 4 * i, 4); return f; }

INLINE void look_up(const scaled_rows *in, const uint8_t *codes, size_t n, float *out) {
    const char *table = in->table;
    size_t i = 0, flip = in->packing == HIGH_FIRST;
    if (is_whole_bytes(in->packing))
        for (; i < n; i++) out[i] = float_at(table, codes[i]);
    for (; i < n; i++) out[i] = float_at(table, codes[i / 2] >> ((i ^ flip) & 1) * 4 & 15);
}

/* `position` counts from the start of the row's first group. */
INLINE void scale(const scaled_rows *in, size_t row, size_t position, size_t n, float *values) {
    size_t g = row * in->groups + position / in->group, end = in->group - position % in->group;
    const char *scales = in->scales, *zeros = in->zeros;
    if (in->group == 1) {
        for (size_t i = 0; zeros && i < n; i++) values[i] -= float_at(zeros, g + i);
        for (size_t i = 0; i < n; i++) values[i] *= float_at(scales, g + i);
        return;
    }
    for (size_t i = 0; i < n; g++, end += in->group) {
        float zero = zeros ? float_at(zeros, g) : 0, factor = float_at(scales, g);
        size_t stop = MIN(end, n);
        for (; i + 16 <= stop; i += 16)
            for (float *v = values + i; v < values + i + 16; v++) *v = (*v - zero) * factor;
        for (; i < stop; i++) values[i] = (values[i] - zero) * factor;
    }
}

#ifdef HAVE_AVX2
#define EVERY(bits) _mm256_set1_epi32(bits)

/* The table's values for 16 codes. E4M3 is float16 with fewer bits, but for a factor and a NaN. */
AVX2 INLINE void sixteen(int packing, const float *table, const uint8_t *codes, __m256 *v, __m128i *nan) {
    if (packing == E4M3) {
        __m128i x = _mm_loadu_si128((const __m128i *)codes);
        *nan = _mm_max_epu8(*nan, _mm_or_si128(x, _mm_set1_epi8(-128)));
        __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(x), 7);
        wide = _mm256_and_si256(wide, _mm256_set1_epi16(~0x4000));
        v[0] = _mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(wide)), _mm256_set1_ps(256));
        v[1] = _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(wide, 1)), _mm256_set1_ps(256));
        return;
    }
    for (int k = 0; k < 2; k++) {
        if (packing == BYTES) {
            __m128i eight = _mm_loadl_epi64((const __m128i *)(codes + 8 * k));
            v[k] = _mm256_i32gather_ps(table, _mm256_cvtepu8_epi32(eight), 4);
            continue;
        }
        int32_t word;
        memcpy(&word, codes + 4 * k, 4);
        __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        if (packing == HIGH_FIRST) shifts = _mm256_xor_si256(shifts, EVERY(4));
        __m256i index = _mm256_srlv_epi32(EVERY(word), shifts);
        __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), index);
        __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), index);
        v[k] = _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32(index, 28)));
    }
}

AVX2 INLINE __m256i rounded_to_bf16(__m256 v) {
    __m256i x = _mm256_castps_si256(v), odd = _mm256_and_si256(_mm256_srli_epi32(x, 16), EVERY(1));
    return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(x, EVERY(0x7FFF)), odd), 16);
}

/* Whole sixteens that each lie in one group, to F32 or BF16. It fails on a NaN or an infinity. */
AVX2 INLINE int in_one_pass(int packing, int to, const scaled_rows *in, const uint8_t *codes,
                            size_t row, size_t position, size_t n, char *out) {
    const float *table = (const float *)in->table;
    const char *scales = in->scales, *zeros = in->zeros;
    size_t group = in->group, g = row * in->groups + position / group, end = group - position % group;
    __m256i largest = _mm256_setzero_si256(), size = EVERY(0x7FFFFFFF);
    __m128i nan = _mm_setzero_si128();
    for (size_t i = 0; i < n; g++, end += group) {
        __m256 zero = _mm256_set1_ps(zeros ? float_at(zeros, g) : 0), v[2];
        __m256 factor = _mm256_set1_ps(float_at(scales, g));
        for (size_t stop = MIN(end, n); i < stop; i += 16) {
            sixteen(packing, table, codes + (is_whole_bytes(packing) ? i : i / 2), v, &nan);
            for (int k = 0; k < 2; k++) {
                v[k] = _mm256_mul_ps(_mm256_sub_ps(v[k], zero), factor);
                largest = _mm256_max_epi32(largest, _mm256_and_si256(_mm256_castps_si256(v[k]), size));
                if (to == F32) _mm256_storeu_ps((float *)(out + 4 * (i + 8 * k)), v[k]);
            }
            if (to == F32) continue;
            __m256i both = _mm256_packus_epi32(rounded_to_bf16(v[0]), rounded_to_bf16(v[1]));
            _mm256_storeu_si256((__m256i *)(out + 2 * i), _mm256_permute4x64_epi64(both, 0xD8));
        }
    }
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, EVERY(0x7F7F8000 - 1))) &&
           !_mm_movemask_epi8(_mm_cmpeq_epi8(nan, _mm_set1_epi8(-1)));
}

AVX2 static int avx2(const scaled_rows *in, const uint8_t *codes, size_t row, size_t position,
                     size_t n, char *out, int to) {
    if ((n | position | (in->groups > 1 ? in->group : 0)) % 16) return 0;
#define SPECIALISE(kind)                                                               \
    if (in->packing == kind)                                                           \
        return to == F32 ? in_one_pass(kind, F32, in, codes, row, position, n, out)    \
                         : in_one_pass(kind, BF16, in, codes, row, position, n, out);
    SPECIALISE(BYTES) SPECIALISE(LOW_FIRST) SPECIALISE(HIGH_FIRST) SPECIALISE(E4M3)
    return 0;
}
#else
#define avx2(...) 0
#endif

int decode_scaled(int fast, const scaled_rows *in, char *out, int to) {
    float middle[BLOCK];
    int over = 0, is_direct = to == F32 || to == BF16;
    for (size_t row = 0; row < in->rows; row++)
        for (size_t i = 0; i < in->columns; i += BLOCK) {
            const uint8_t *codes = in->codes + row * in->row_bytes;
            codes += is_whole_bytes(in->packing) ? i : i / 2;
            size_t n = MIN(BLOCK, in->columns - i), position = in->lead + i;
            char *place = out + (row * in->columns + i) * WIDTH[to];
            if (fast && is_direct && avx2(in, codes, row, position, n, place, to)) continue;
            if (!fast || is_direct || !avx2(in, codes, row, position, n, (char *)middle, F32)) {
                look_up(in, codes, n, middle);
                scale(in, row, position, n, middle);
            }
            if (to == F32) memcpy(place, middle, 4 * n);
            else over |= cast_values(fast, (const char *)middle, F32, place, to, n);
        }
    return over;
}
