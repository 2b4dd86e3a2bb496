/* GGUF's quantised blocks. Each type unpacks into small integers, with a scale and an offset for
 * each group of them; a value is then scale * integer - offset. blocks.py is the NumPy twin.
 */
#include "kernels.h"

typedef struct { int8_t q[256]; float scale[16], offset[16]; } unpacked;
#define UNPACK(type) INLINE void unpack_##type(const uint8_t *in, unpacked *restrict b, int fast)
#define EACH(i, n) for (int i = 0; i < n; i++)

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t TWICE_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

INLINE float half(const uint8_t *in) { return float_of(f16_f32(in[0] | in[1] << 8, NULL)); }

/* The low nibbles of `n` bytes, and then the high ones. */
INLINE void nibbles(const uint8_t *in, int8_t *restrict q, int n, int bias) {
#ifdef HAVE_AVX2 /* GCC unrolls a loop of 16 before it thinks of vectors */
    __m128i mask = _mm_set1_epi8(15), less = _mm_set1_epi8(bias);
    for (int i = 0; i < n; i += 16) {
        __m128i low = _mm_loadu_si128((const __m128i *)(in + i)), high = _mm_srli_epi16(low, 4);
        _mm_storeu_si128((__m128i *)(q + i), _mm_sub_epi8(_mm_and_si128(low, mask), less));
        _mm_storeu_si128((__m128i *)(q + n + i), _mm_sub_epi8(_mm_and_si128(high, mask), less));
    }
#else
    EACH(i, n) q[i] = (in[i] & 15) - bias;
    EACH(i, n) q[n + i] = (in[i] >> 4) - bias;
#endif
}

#ifdef HAVE_AVX2
AVX2 static inline void shuffle(const int8_t *table, int8_t *q) {
    __m128i values = _mm_loadu_si128((const __m128i *)table), *both = (__m128i *)q;
    EACH(i, 2) _mm_storeu_si128(both + i, _mm_shuffle_epi8(values, _mm_loadu_si128(both + i)));
}
#endif

INLINE void look_up(const uint8_t *in, int8_t *restrict q, const int8_t *table, int fast) {
    nibbles(in, q, 16, 0);
#ifdef HAVE_AVX2
    if (fast) return shuffle(table, q);
#endif
    EACH(i, 32) q[i] = table[q[i]];
}

INLINE void add_fifth_bits(const uint8_t *bits, int8_t *restrict q) {
    /* The product copies a byte eight times, and the mask keeps another bit of each copy. */
    uint64_t spread[4];
    EACH(i, 4) spread[i] = bits[i] * 0x0101010101010101u & 0x8040201008040201u;
    EACH(i, 32) q[i] += ((const uint8_t *)spread)[i] ? 16 : 0;
}

/* Q4_K's and Q5_K's eight six-bit scales and minimums. */
INLINE void six_bit_scales(const uint8_t *in, unpacked *restrict b) {
    float d = half(in), dmin = half(in + 2);
    const uint8_t *s = in + 4;
    EACH(j, 4) {
        b->scale[j] = d * (s[j] & 63), b->offset[j] = dmin * (s[j + 4] & 63);
        b->scale[j + 4] = d * ((s[j + 8] & 15) | s[j] >> 6 << 4);
        b->offset[j + 4] = dmin * (s[j + 8] >> 4 | s[j + 4] >> 6 << 4);
    }
}

/* Of 256 two-bit fields, those of the 32 values from 32 * part on. */
INLINE int two_bits(const uint8_t *in, int part, int i) {
    return in[part / 4 * 32 + i] >> part % 4 * 2 & 3;
}

UNPACK(Q4_0) { b->scale[0] = half(in), nibbles(in + 2, b->q, 16, 8); }
UNPACK(Q4_1) { b->scale[0] = half(in), b->offset[0] = -half(in + 2), nibbles(in + 4, b->q, 16, 0); }
UNPACK(Q5_0) { b->scale[0] = half(in), nibbles(in + 6, b->q, 16, 16), add_fifth_bits(in + 2, b->q); }
UNPACK(Q5_1) {
    b->scale[0] = half(in), b->offset[0] = -half(in + 2);
    nibbles(in + 8, b->q, 16, 0), add_fifth_bits(in + 4, b->q);
}
UNPACK(Q8_0) { b->scale[0] = half(in), memcpy(b->q, in + 2, 32); }
UNPACK(Q2_K) {
    float d = half(in + 80), dmin = half(in + 82);
    EACH(j, 16) b->scale[j] = d * (in[j] & 15), b->offset[j] = dmin * (in[j] >> 4);
    UNROLL EACH(part, 8) EACH(i, 32) b->q[32 * part + i] = two_bits(in + 16, part, i);
}
UNPACK(Q3_K) {
    float d = half(in + 108);
    UNROLL EACH(j, 16) {
        int low = in[96 + j % 8] >> j / 8 * 4 & 15, high = in[104 + j % 4] >> j / 4 * 2 & 3;
        b->scale[j] = d * ((low | high << 4) - 32);
    }
    UNROLL EACH(part, 8) EACH(i, 32)
        b->q[32 * part + i] = two_bits(in + 32, part, i) - (in[i] & 1 << part ? 0 : 4);
}
UNPACK(Q4_K) {
    six_bit_scales(in, b);
    EACH(part, 4) nibbles(in + 16 + 32 * part, b->q + 64 * part, 32, 0);
}
UNPACK(Q5_K) {
    six_bit_scales(in, b);
    EACH(part, 4) nibbles(in + 48 + 32 * part, b->q + 64 * part, 32, 0);
    UNROLL EACH(part, 8) EACH(i, 32) b->q[32 * part + i] += in[16 + i] & 1 << part ? 16 : 0;
}
UNPACK(Q6_K) {
    float d = half(in + 208);
    EACH(j, 16) b->scale[j] = d * (int8_t)in[192 + j];
    EACH(part, 2) nibbles(in + 64 * part, b->q + 128 * part, 64, 32);
    UNROLL EACH(part, 8) EACH(i, 32) b->q[32 * part + i] += two_bits(in + 128, part, i) << 4;
}
UNPACK(IQ4_NL) { b->scale[0] = half(in), look_up(in + 2, b->q, IQ4_VALUES, fast); }
UNPACK(IQ4_XS) {
    float d = half(in);
    UNROLL EACH(j, 8) {
        int low = in[4 + j / 2] >> j % 2 * 4 & 15, high = in[2 + j / 4] >> j % 4 * 2 & 3;
        b->scale[j] = d * ((low | high << 4) - 32);
        look_up(in + 8 + 16 * j, b->q + 32 * j, IQ4_VALUES, fast);
    }
}
UNPACK(MXFP4) {
    b->scale[0] = float_of(in[0] < 2 ? 0x200000u << in[0] : (in[0] - 1u) << 23); /* 2^(e - 128) */
    look_up(in + 1, b->q, TWICE_E2M1, fast);
}

/* Its name, number, values, bytes, values in a group, and whether it has offsets. */
#define TYPES(X)                                                                              \
    X(Q4_0, 2, 32, 18, 32, 0) X(Q4_1, 3, 32, 20, 32, 1) X(Q5_0, 6, 32, 22, 32, 0)             \
    X(Q5_1, 7, 32, 24, 32, 1) X(Q8_0, 8, 32, 34, 32, 0) X(Q2_K, 10, 256, 84, 16, 1)           \
    X(Q3_K, 11, 256, 110, 16, 0) X(Q4_K, 12, 256, 144, 32, 1) X(Q5_K, 13, 256, 176, 32, 1)    \
    X(Q6_K, 14, 256, 210, 16, 0) X(IQ4_NL, 20, 32, 18, 32, 0) X(IQ4_XS, 23, 256, 136, 32, 0)  \
    X(MXFP4, 39, 32, 17, 32, 0)

block_size size_of_block(int type) {
#define SIZE(name, number, values, bytes, group, offsets) \
    if (type == number) return (block_size){values, bytes};
    TYPES(SIZE)
    return (block_size){0, 0};
}

#ifdef HAVE_AVX2
AVX2 static inline void widen(const int8_t *q, float scale, float offset, char *out) {
    __m256 x = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)q)));
    x = _mm256_sub_ps(_mm256_mul_ps(_mm256_set1_ps(scale), x), _mm256_set1_ps(offset));
    _mm256_storeu_ps((float *)out, x);
}
#endif

INLINE void finish(const unpacked *b, int values, int group, int offsets, char *out, int fast) {
    EACH(g, values / group) {
        float scale = b->scale[g], offset = offsets ? b->offset[g] : 0;
#ifdef HAVE_AVX2
        if (fast) {
            UNROLL for (int i = 0; i < group; i += 8)
                widen(b->q + g * group + i, scale, offset, out + 4 * (g * group + i));
            continue;
        }
#endif
        EACH(i, group) {
            float value = scale * b->q[g * group + i] - offset;
            memcpy(out + 4 * (g * group + i), &value, 4);
        }
    }
}

INLINE void to_f32(int type, const uint8_t *in, size_t blocks, char *out, int fast) {
    unpacked b;
#define DECODE(name, number, values, bytes, group, offsets)             \
    for (size_t n = 0; type == number && n < blocks; n++) {             \
        unpack_##name(in + n * bytes, &b, fast);                        \
        finish(&b, values, group, offsets, out + n * values * 4, fast); \
    }
    TYPES(DECODE)
}

static void portable(int type, const uint8_t *in, size_t n, char *out) { to_f32(type, in, n, out, 0); }
#ifdef HAVE_AVX2
AVX2 static void avx2(int type, const uint8_t *in, size_t n, char *out) { to_f32(type, in, n, out, 1); }
#else
#define avx2 portable
#endif

int decode_blocks(int fast, int type, const uint8_t *in, size_t blocks, char *out, int to) {
    block_size size = size_of_block(type);
    size_t step = to == F32 ? blocks : BLOCK / size.values;
    char middle[4 * BLOCK];
    int over = 0;
    for (size_t i = 0; i < blocks; i += step) {
        size_t count = MIN(step, blocks - i);
        char *place = out + i * size.values * WIDTH[to];
        (fast ? avx2 : portable)(type, in + i * size.bytes, count, to == F32 ? place : middle);
        if (to != F32) over |= cast_values(fast, middle, F32, place, to, count * size.values);
    }
    return over;
}
