"""However a tensor is cut into chunks, every read of it gives what NumPy gives."""

import itertools
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorhaul
from tensorhaul import DType
from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._formats import registry
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import Chunk, Codec, StoredTensor
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession
from tensorhaul._storage.base import ReadTuning
from tensorhaul._storage.buffer import BufferStore

from support import assert_same, floats


class SmallReads(BufferStore):
    def tuning(self):
        return ReadTuning(2, piece=128, batch=64, gap=16)


def chunk_of(draw, values, origin, file, data):
    """Append the values to a file's data: in any order of axes, with gaps, perhaps deflated."""
    order, spacing = draw(st.permutations(range(values.ndim))), draw(st.sampled_from([1, 1, 3]))
    held = np.zeros((*(values.shape[axis] for axis in order), spacing), "f4")
    view = held[..., 0].transpose(np.argsort(order).astype(int))
    view[...] = values
    strides = None if view.flags.c_contiguous else tuple(stride // 4 for stride in view.strides)
    offset, stored, codec = len(data), held.tobytes(), None
    if draw(st.booleans()):
        stored = zlib.compress(stored)
        codec = Codec(offset, held.nbytes, lambda f: zlib.decompress(f.read(offset, len(stored))))
    data += stored
    return Chunk(origin, values.shape, file, 0 if codec else offset, strides, codec)


@st.composite
def chunked(draw):
    array = floats(*draw(hnp.array_shapes(max_dims=3, max_side=9)))
    cuts = [
        sorted({0, size, *draw(st.sets(st.integers(0, size), max_size=2))}) for size in array.shape
    ]
    data, chunks = {"one": bytearray(), "other": bytearray()}, []
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        file, values = draw(st.sampled_from(list(data))), array[tuple(slice(*s) for s in box)]
        chunks.append(chunk_of(draw, values, tuple(low for low, _ in box), file, data[file]))
    tensors = {
        "one": {"w": StoredTensor.of_chunks("w", DType.F32, array.shape, chunks)},
        "other": {},
    }
    files = [
        OpenFile(SmallReads(data[name], name), Table(tensors[name], None, 0), registry.DEFAULT)
        for name in data
    ]
    return array, Catalog("chunks", files)


def indices(shape):
    arrays = [
        hnp.arrays(int, st.sampled_from([3, (2, 1)]), elements=st.integers(-n, n - 1))
        for n in shape
    ]
    mixed = st.tuples(*(array | st.slices(size) for array, size in zip(arrays, shape, strict=True)))
    return hnp.basic_indices(shape, allow_newaxis=True) | mixed


@given(chunked(), st.sampled_from([None, "float16", "float64"]), st.data())
def test_reads_and_saves(stored, dtype, data):
    array, catalog = stored
    expected = array.astype(dtype or "f4")
    checkpoint = tensorhaul.Checkpoint(
        LoadSession(catalog, ReadOptions.parse("numpy", None, dtype))
    )
    assert_same(dict(checkpoint), {"w": expected})
    assert tensorhaul.dumps(checkpoint) == tensorhaul.dumps({"w": expected})
    for _ in range(5):
        index = data.draw(indices(array.shape))
        assert_same({"": checkpoint.slice("w")[index]}, {"": expected[index]})
