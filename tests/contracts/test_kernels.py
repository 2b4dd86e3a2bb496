"""Each dequantising kernel gives the bits of its NumPy twin, whatever its input."""

import itertools

import numpy as np
import pytest

from tensorhaul._common.values.block_types import BLOCK_TYPES
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._kernels import blocks, cast, scaled

from support import emulated, floats, sample

pytestmark = pytest.mark.parametrize("route", emulated.ROUTES)
KINDS = [kind for kind in BLOCK_TYPES.values() if kind.name in blocks.UNPACKERS]


def assert_twins(route, name, arguments, twin, count):
    """Processors differ in the sign and payload of a NaN that they make."""
    kernel = getattr(emulated if route == "emulated" else cast.kernels, name)
    for dtype, number in cast.KINDS.items():
        ours, expected = np.empty((2, count), NUMPY[dtype])
        overflowed = kernel(*arguments, ours.view("u1"), number, route == "portable")
        assert overflowed == twin(expected.view("u1"), dtype)
        with np.errstate(invalid="ignore"):
            ours[np.isnan(ours)] = expected[np.isnan(expected)] = np.nan
        assert np.array_equal(ours.view("u1"), expected.view("u1")), dtype


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_blocks(kind, route):
    data = sample("U8", (1 + 1001 * kind.nbytes,))[1:]

    def twin(out, dtype):
        return blocks.decode_blocks_with_numpy(data, kind, out, dtype)

    assert_twins(route, "blocks", (data, kind.number), twin, 1001 * kind.values)


@pytest.mark.parametrize("packing", scaled.Packing)
@pytest.mark.parametrize(
    ("group", "lead"), [(1, 0), (3, 2), (16, 0), (128, 40), (128, 48), (5000, 0)]
)
def test_scaled(packing, group, lead, route):
    for columns, has_zeros, is_tame in itertools.product((1, 31, 2077, 2080), *[(False, True)] * 2):
        groups = 3 * ((lead + columns - 1) // group + 1)
        codes = sample("U8", (3 * (columns // 2 + 1 if packing.bits == 4 else columns),))
        table, zeros = floats(1 << packing.bits), floats(groups * has_zeros)
        if packing is scaled.Packing.E4M3:
            table = np.arange(256, dtype="u1").view(NUMPY["F8_E4M3"]).astype("f4")
            codes[np.isnan(table[codes]) & is_tame] = 0
        scales = floats(groups) if is_tame else sample("F32", (groups,))
        buffers = [array.view("u1") for array in (table, scales, zeros)]
        source = scaled.ScaledRows(codes, packing, *buffers, 3, group, lead)

        def twin(out, dtype, source=source):
            return scaled.decode_scaled_with_numpy(source, out, dtype)

        assert_twins(route, "scaled", source, twin, 3 * columns)
