/* How two runs of floats differ, in one pass. */
#include <math.h>

#include "kernels.h"

INLINE size_t add_row(const char *x, const char *y, size_t n, int by_bits, gap_lanes *lanes) {
    uint32_t differing = 0;
    for (size_t i = 0; i < n; i++) {
        float left, right;
        memcpy(&left, x + 4 * i, 4);
        memcpy(&right, y + 4 * i, 4);
        double gap = fabs((double)left - (double)right);
        lanes->squared_error[i] += gap * gap;
        lanes->squared_size[i] += (double)right * (double)right;
        lanes->largest[i] = gap > lanes->largest[i] ? gap : lanes->largest[i];
        /* Zeros of both signs differ only in their bits. */
        uint32_t signs = (bits_of(left) | bits_of(right)) << 1 | by_bits;
        differing += (bits_of(left) != bits_of(right)) & (signs != 0);
    }
    return differing;
}

INLINE size_t add_rows(int fast, const char *x, int x_kind, const char *y, int y_kind, size_t n,
                       gap_lanes *out) {
    gap_lanes lanes = {{0}};
    float wide_x[LANES], wide_y[LANES];
    size_t differing = 0;
    for (size_t done = 0; done < n; done += LANES) {
        size_t count = MIN(LANES, n - done);
        const char *left = x + done * WIDTH[x_kind], *right = y + done * WIDTH[y_kind];
        if (x_kind != F32) {
            cast_values(fast, left, x_kind, (char *)wide_x, F32, count);
            left = (const char *)wide_x;
        }
        if (y_kind != F32) {
            cast_values(fast, right, y_kind, (char *)wide_y, F32, count);
            right = (const char *)wide_y;
        }
        differing += add_row(left, right, count, x_kind == y_kind, &lanes);
    }
    memcpy(out, &lanes, sizeof lanes);
    return differing;
}

#ifdef HAVE_AVX2
static AVX2 size_t add_rows_avx2(const char *x, int x_kind, const char *y, int y_kind, size_t n,
                                 gap_lanes *out) {
    return add_rows(1, x, x_kind, y, y_kind, n, out);
}
#endif

size_t measure_gaps(int fast, const char *x, int x_kind, const char *y, int y_kind, size_t n,
                    gap_lanes *out) {
#ifdef HAVE_AVX2
    if (fast) return add_rows_avx2(x, x_kind, y, y_kind, n, out);
#endif
    return add_rows(0, x, x_kind, y, y_kind, n, out);
}
