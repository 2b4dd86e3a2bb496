/* What the kernels' files share. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <fenv.h>
#include <stdint.h>
#include <string.h>

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define INLINE static __inline
#define UNROLL
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))

PyObject *transpose(PyObject *module, PyObject *args);
