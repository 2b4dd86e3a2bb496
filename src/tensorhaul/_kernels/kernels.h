/* The value kernels. They know nothing of Python, and trust the sizes that _native.c has checked.
 *
 * Each has a NumPy twin that gives the same bits. With `fast`, they use AVX2.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define INLINE static __inline
#define UNROLL
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { F64, F32, F16, BF16, KINDS };
static const size_t WIDTH[KINDS] = {8, 4, 2, 2};
enum { BLOCK = 1024 }; /* values that pass through F32 at a time */

INLINE uint32_t bits_of(float f) { uint32_t u; memcpy(&u, &f, 4); return u; }
INLINE float float_of(uint32_t u) { float f; memcpy(&f, &u, 4); return f; }
/* A choice without a branch, which compilers vectorise. */
INLINE uint32_t pick(int test, uint32_t a, uint32_t b) {
    uint32_t mask = -(uint32_t)test;
    return (a & mask) | (b & ~mask);
}

INLINE uint32_t f16_f32(uint16_t x, int *over) {
    uint32_t size = x & 0x7FFF;
    uint32_t small = bits_of((float)(int32_t)size * (1.0f / 16777216.0f));
    uint32_t out = pick(size < 0x400, small, (size << 13) + (112u << 23));
    out = pick(size >= 0x7C00, out + (112u << 23), out);
    return (uint32_t)(x & 0x8000) << 16 | out | pick(size > 0x7C00, 0x400000, 0);
}

/* These three say whether a finite value became infinite. */
int cast_values(int fast, const char *in, int from, char *out, int to, size_t n);

typedef struct { size_t values, bytes; } block_size;
block_size size_of_block(int type); /* zeros for a type that has no kernel */
int decode_blocks(int fast, int type, const uint8_t *in, size_t blocks, char *out, int to);

enum { BYTES, LOW_FIRST, HIGH_FIRST, E4M3, PACKINGS };
INLINE int is_whole_bytes(int packing) { return packing == BYTES || packing == E4M3; }
/* A value is (table[code] - zero) * scale. A row's first group lacks `lead` of its values. */
typedef struct {
    const uint8_t *codes;
    const char *table, *scales, *zeros; /* floats; zeros may be NULL */
    int packing;
    size_t rows, columns, row_bytes, group, lead, groups;
} scaled_rows;
int decode_scaled(int fast, const scaled_rows *in, char *out, int to);

/* Floats of any kind but F64, with `groups` in each row. The last of a row may be shorter. */
typedef struct { const char *values; int kind; size_t rows, columns, group, groups; } grouped_rows;
/* Float32 for each group; zeros may be NULL. A code less its zero, times its step, is the value. */
typedef struct { const char *factors, *zeros, *steps; int multiplies; } scaling;
/* An integer has no fraction bits. */
typedef struct { int bits; float highest; int fraction_bits, least_exponent, offset; } code_kind;
typedef struct { double error, size; } squares;
void find_ranges(int fast, const grouped_rows *in, char *lows, char *highs);
squares encode_values(int fast, const grouped_rows *in, const scaling *by, code_kind kind, uint8_t *codes);

enum { LANES = 256 }; /* value i adds to lane i % LANES */
typedef struct { double squared_error[LANES], squared_size[LANES], largest[LANES]; } gap_lanes;
/* For any kinds but F64. Returns how many values differ. */
size_t measure_gaps(int fast, const char *x, int x_kind, const char *y, int y_kind, size_t n,
                    gap_lanes *out);

enum { TALL = 256, WIDE = 1024 }; /* a transposed tile's rows, and the bytes in each */
typedef char line[WIDE + 64];
void transpose_values(size_t width, const char *in, size_t in_step, char *out, size_t out_step,
                      size_t rows, size_t columns, line *tile);
