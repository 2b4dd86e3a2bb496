/* Python's way to the kernels. Every size is checked here. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <fenv.h>

#include "kernels.h"

static int has_avx2;

/* Frameworks may have set this thread to flush subnormals. */
#define RUN(statement)         \
    do {                       \
        Py_BEGIN_ALLOW_THREADS \
        fenv_t saved;          \
        fegetenv(&saved);      \
        fesetenv(FE_DFL_ENV);  \
        statement;             \
        fesetenv(&saved);      \
        Py_END_ALLOW_THREADS   \
    } while (0)

static int is_kind(int kind) { return kind >= 0 && kind < KINDS; }

/* Whether it is `count` parts of `size` bytes, with no product that could overflow. */
static int holds(const Py_buffer *buffer, size_t count, size_t size) {
    return (size_t)buffer->len % size == 0 && (size_t)buffer->len / size == count;
}

/* `over` is negative if the kernel was not run. */
static PyObject *finish(int over, Py_buffer *in, Py_buffer *out) {
    PyBuffer_Release(in);
    PyBuffer_Release(out);
    if (over >= 0) return PyBool_FromLong(over);
    PyErr_SetString(PyExc_ValueError, "the buffers' sizes do not fit their dtypes");
    return NULL;
}

static PyObject *cast(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int from, to, portable = 0, over = -1;
    if (!PyArg_ParseTuple(args, "y*iw*i|p", &in, &from, &out, &to, &portable)) return NULL;
    if (is_kind(from) && is_kind(to) && from != to) {
        size_t n = (size_t)in.len / WIDTH[from];
        if (holds(&in, n, WIDTH[from]) && holds(&out, n, WIDTH[to]))
            RUN(over = cast_values(has_avx2 && !portable, in.buf, from, out.buf, to, n));
    }
    return finish(over, &in, &out);
}

static PyObject *blocks(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int type, to, portable = 0, over = -1;
    if (!PyArg_ParseTuple(args, "y*iw*i|p", &in, &type, &out, &to, &portable)) return NULL;
    block_size size = size_of_block(type);
    if (size.bytes && is_kind(to)) {
        size_t n = (size_t)in.len / size.bytes;
        if (holds(&in, n, size.bytes) && holds(&out, n, size.values * WIDTH[to]))
            RUN(over = decode_blocks(has_avx2 && !portable, type, in.buf, n, out.buf, to));
    }
    return finish(over, &in, &out);
}

static PyObject *scaled(PyObject *module, PyObject *args) {
    Py_buffer codes, table, scales, zeros, out;
    Py_ssize_t rows, group, lead;
    int packing, to, portable = 0, over = -1;
    if (!PyArg_ParseTuple(args, "y*iy*y*y*nnnw*i|p", &codes, &packing, &table, &scales, &zeros,
                          &rows, &group, &lead, &out, &to, &portable))
        return NULL;
    if (is_kind(to) && packing >= 0 && packing < PACKINGS && rows > 0 && lead >= 0 &&
        lead < group && out.len >= rows) {
        size_t columns = (size_t)(out.len / rows) / WIDTH[to], row_bytes = codes.len / rows;
        size_t groups = columns ? (lead + columns - 1) / group + 1 : 0;
        scaled_rows in = {codes.buf, table.buf, scales.buf, zeros.len ? zeros.buf : NULL, packing,
                          rows,      columns,   row_bytes,  group,
                          lead,      groups};
        if (columns && holds(&out, rows, columns * WIDTH[to]) && holds(&scales, rows, 4 * groups) &&
            (zeros.len == 0 || zeros.len == scales.len) &&
            holds(&table, is_whole_bytes(packing) ? 256 : 16, 4) &&
            row_bytes >= (is_whole_bytes(packing) ? columns : (columns + 1) / 2))
            RUN(over = decode_scaled(has_avx2 && !portable, &in, out.buf, to));
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&scales);
    PyBuffer_Release(&zeros);
    return finish(over, &codes, &out);
}

/* How many groups the values have in all, or 0 if they are not such rows. */
static size_t group_up(const Py_buffer *values, int kind, Py_ssize_t rows, Py_ssize_t group,
                       grouped_rows *in) {
    if (!is_kind(kind) || kind == F64 || rows <= 0 || group <= 0) return 0;
    size_t columns = (size_t)values->len / WIDTH[kind] / (size_t)rows;
    if (!columns || !holds(values, rows, columns * WIDTH[kind])) return 0;
    size_t size = MIN((size_t)group, columns);
    *in = (grouped_rows){values->buf, kind, rows, columns, size, (columns - 1) / size + 1};
    return rows * in->groups;
}

static PyObject *ranges(PyObject *module, PyObject *args) {
    Py_buffer values, lows, highs;
    Py_ssize_t rows, group;
    int from, portable = 0;
    grouped_rows in;
    if (!PyArg_ParseTuple(args, "y*innw*w*|p", &values, &from, &rows, &group, &lows, &highs, &portable))
        return NULL;
    size_t groups = group_up(&values, from, rows, group, &in);
    int fits = groups && holds(&lows, groups, 4) && holds(&highs, groups, 4);
    if (fits) RUN(find_ranges(has_avx2 && !portable, &in, lows.buf, highs.buf));
    PyBuffer_Release(&highs);
    return finish(fits - 1, &values, &lows);
}

static int is_code_kind(code_kind kind) {
    return kind.bits >= 1 && kind.bits <= 8 && kind.fraction_bits >= 0 &&
           kind.fraction_bits < kind.bits && kind.least_exponent >= -126 && kind.least_exponent <= 0;
}

static PyObject *encode(PyObject *module, PyObject *args) {
    Py_buffer values, factors, zeros, steps, codes;
    Py_ssize_t rows, group;
    int from, multiplies, portable = 0;
    code_kind kind;
    grouped_rows in;
    squares sums = {0, 0};
    if (!PyArg_ParseTuple(args, "y*inny*y*y*p(ifiii)w*|p", &values, &from, &rows, &group, &factors,
                          &zeros, &steps, &multiplies, &kind.bits, &kind.highest,
                          &kind.fraction_bits, &kind.least_exponent, &kind.offset, &codes, &portable))
        return NULL;
    size_t groups = group_up(&values, from, rows, group, &in);
    int fits = groups && is_code_kind(kind) && holds(&factors, groups, 4) && steps.len == factors.len &&
               (zeros.len == 0 || zeros.len == factors.len) && holds(&codes, in.rows, in.columns);
    scaling by = {factors.buf, zeros.len ? zeros.buf : NULL, steps.buf, multiplies};
    if (fits) RUN(sums = encode_values(has_avx2 && !portable, &in, &by, kind, codes.buf));
    PyBuffer_Release(&factors);
    PyBuffer_Release(&zeros);
    PyBuffer_Release(&steps);
    if (!fits) return finish(-1, &values, &codes);
    PyBuffer_Release(&values);
    PyBuffer_Release(&codes);
    return Py_BuildValue("dd", sums.error, sums.size);
}

static PyObject *gaps(PyObject *module, PyObject *args) {
    Py_buffer x, y, out;
    int x_kind, y_kind, portable = 0;
    if (!PyArg_ParseTuple(args, "y*iy*iw*|p", &x, &x_kind, &y, &y_kind, &out, &portable))
        return NULL;
    int fits = is_kind(x_kind) && is_kind(y_kind) && x_kind != F64 && y_kind != F64;
    size_t n = fits ? (size_t)x.len / WIDTH[x_kind] : 0, differing = 0;
    fits = fits && holds(&x, n, WIDTH[x_kind]) && holds(&y, n, WIDTH[y_kind]) &&
           holds(&out, 1, sizeof(gap_lanes));
    if (fits) {
        gap_lanes lanes;
        RUN(differing = measure_gaps(has_avx2 && !portable, x.buf, x_kind, y.buf, y_kind, n, &lanes));
        memcpy(out.buf, &lanes, sizeof lanes);
    }
    PyBuffer_Release(&out);
    if (!fits) return finish(-1, &x, &y);
    PyBuffer_Release(&x);
    PyBuffer_Release(&y);
    return PyLong_FromSize_t(differing);
}

static int has_plain_rows(const Py_buffer *matrix) {
    return matrix->ndim == 2 && matrix->strides[0] >= 0 && matrix->strides[1] == matrix->itemsize;
}

static PyObject *transpose(PyObject *module, PyObject *args) {
    PyObject *source, *target;
    Py_buffer in, out;
    if (!PyArg_ParseTuple(args, "OO", &source, &target)) return NULL;
    if (PyObject_GetBuffer(source, &in, PyBUF_STRIDES) < 0) return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_STRIDES | PyBUF_WRITABLE) < 0) {
        PyBuffer_Release(&in);
        return NULL;
    }
    Py_ssize_t width = in.itemsize;
    int fits = has_plain_rows(&in) && has_plain_rows(&out) && width == out.itemsize &&
               in.shape[0] == out.shape[1] && in.shape[1] == out.shape[0] &&
               (width == 1 || width == 2 || width == 4 || width == 8);
    line *tile = fits ? PyMem_Malloc(MIN(TALL, in.shape[0]) * sizeof *tile) : NULL;
    int could = tile != NULL;
    if (could)
        RUN(transpose_values(width, in.buf, in.strides[0], out.buf, out.strides[0], in.shape[0],
                             in.shape[1], tile));
    PyMem_Free(tile);
    return finish(could, &in, &out);
}

static PyMethodDef METHODS[] = {
    {"cast", cast, METH_VARARGS, "cast(source, kind, out, kind, portable=False) -> overflowed"},
    {"blocks", blocks, METH_VARARGS, "blocks(source, type, out, kind, portable=False) -> overflowed"},
    {"scaled", scaled, METH_VARARGS,
     "scaled(codes, packing, table, scales, zeros, rows, group, lead, out, kind, portable=False)"},
    {"ranges", ranges, METH_VARARGS, "ranges(values, kind, rows, group, lows, highs, portable=False)"},
    {"encode", encode, METH_VARARGS,
     "encode(values, kind, rows, group, factors, zeros, steps, multiplies, code_kind, codes, portable=False)"},
    {"gaps", gaps, METH_VARARGS, "gaps(x, kind, y, kind, lanes, portable=False) -> how many differ"},
    {"transpose", transpose, METH_VARARGS, "transpose(matrix, out) -> whether it could"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit__native(void) {
#ifdef HAVE_AVX2
    unsigned a, b, c, d;
    has_avx2 = __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#endif
    PyObject *module = PyModule_Create(&MODULE);
    const char *name = has_avx2 ? "avx2" : "portable";
    if (module && PyModule_AddStringConstant(module, "name", name) < 0) Py_CLEAR(module);
    return module;
}
