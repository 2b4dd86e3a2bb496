/* Copies a matrix into its transpose. */
#include "kernels.h"

#if defined(__SSE2__)
#include <emmintrin.h>
typedef __m128i vector;
#define ZIP(bits, half, a, b) _mm_unpack##half##_epi##bits(a, b)
#elif defined(__aarch64__) && defined(__GNUC__)
#include <arm_neon.h>
typedef uint8x16_t vector;
#define ZIP_lo(bits) vzip1q_u##bits
#define ZIP_hi(bits) vzip2q_u##bits
#define ZIP(bits, half, a, b) (vector)ZIP_##half(bits)((lanes##bits)a, (lanes##bits)b)
typedef uint8x16_t lanes8;
typedef uint16x8_t lanes16;
typedef uint32x4_t lanes32;
typedef uint64x2_t lanes64;
#endif

/* Zipping the upper rows of a square with the lower ones, log2(side) times, transposes it. */
INLINE void square(size_t width, const char *in, size_t in_step, char *out, size_t out_step) {
    size_t side = 16 / width;
#ifdef ZIP
    vector rows[16], zipped[16];
    UNROLL for (size_t i = 0; i < side; i++) memcpy(rows + i, in + i * in_step, 16);
    UNROLL for (size_t round = 1; round < side; round *= 2) {
        UNROLL for (size_t i = 0; i < side / 2; i++) {
            vector a = rows[i], b = rows[i + side / 2];
#define ZIPPED(half) \
    (width == 1 ? ZIP(8, half, a, b) : width == 2 ? ZIP(16, half, a, b) \
     : width == 4 ? ZIP(32, half, a, b) : ZIP(64, half, a, b))
            zipped[2 * i] = ZIPPED(lo), zipped[2 * i + 1] = ZIPPED(hi);
        }
        UNROLL for (size_t i = 0; i < side; i++) rows[i] = zipped[i];
    }
    UNROLL for (size_t i = 0; i < side; i++) memcpy(out + i * out_step, rows + i, 16);
#else
    for (size_t i = 0; i < side * side; i++)
        memcpy(out + i / side * out_step + i % side * width,
               in + i % side * in_step + i / side * width, width);
#endif
}

/* Rows that are a power of two apart evict each other, so a tile passes through a buffer. */
INLINE void tiles(size_t width, const char *in, size_t in_step, char *out, size_t out_step,
                  size_t rows, size_t columns, line *tile) {
    size_t side = 16 / width;
    for (size_t left = 0; left < columns; left += WIDE / width)
        for (size_t top = 0; top < rows; top += TALL) {
            size_t tall = MIN(TALL, rows - top), wide = MIN(WIDE / width, columns - left);
            char *to = out + left * out_step + top * width;
            for (size_t i = 0; i < tall; i++)
                memcpy(tile[i], in + (top + i) * in_step + left * width, wide * width);
            size_t even_tall = tall - tall % side, even_wide = wide - wide % side;
            for (size_t j = 0; j < even_wide; j += side)
                for (size_t i = 0; i < even_tall; i += side)
                    square(width, tile[i] + j * width, sizeof *tile,
                           to + j * out_step + i * width, out_step);
            for (size_t j = 0; j < wide; j++)
                for (size_t i = j < even_wide ? even_tall : 0; i < tall; i++)
                    memcpy(to + j * out_step + i * width, tile[i] + j * width, width);
        }
}

void transpose_values(size_t width, const char *in, size_t in_step, char *out, size_t out_step,
                      size_t rows, size_t columns, line *tile) {
#define TILES(width) tiles(width, in, in_step, out, out_step, rows, columns, tile)
    width == 1 ? TILES(1) : width == 2 ? TILES(2) : width == 4 ? TILES(4) : TILES(8);
}
