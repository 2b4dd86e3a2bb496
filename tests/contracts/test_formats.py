"""One contract for every format."""

import contextlib
import io
import typing

import numpy as np
import pytest

import tensorhaul
from tensorhaul import DType, FormatError, UnsupportedError
from tensorhaul._formats import registry
from tensorhaul._formats.base import Context
from tensorhaul._storage.buffer import BufferStore

import support
from support import assert_same, floats, piped, sample

# Named by position, since one format stores no names.
ARRAYS = {"0": floats(3, 5), "1": sample("I64", ()), "2": sample("U8", (7,)), "3": floats(0, 2)}


def written_by_torch(arrays):
    import torch

    torch.save(
        {name: torch.from_numpy(array) for name, array in arrays.items()}, file := io.BytesIO()
    )
    return file.getvalue()


# For the formats that have no writer of ours.
OTHER_WRITERS = {"torch": written_by_torch}
WRITTEN = [format for format in registry.ALL if format.writer()]
MADE = WRITTEN + [f for f in registry.ALL if f not in WRITTEN and f.name in support.FRAMEWORKS]


def each(formats):
    return pytest.mark.parametrize("format", formats, ids=lambda format: format.name)


def file_of(format, arrays, **options):
    if format.writer() is None:
        return OTHER_WRITERS[format.name](arrays)
    tensorhaul.save(arrays, file := io.BytesIO(), format=format.name, **options)
    return file.getvalue()


def test_the_type_of_format_lists_them_all():
    assert set(typing.get_args(registry.FormatName)) == {format.name for format in registry.ALL}


@each(MADE)
def test_every_suffix_and_source(format, tmp_path):
    data = file_of(format, ARRAYS)
    for suffix in format.suffixes:
        (path := tmp_path / suffix / f"model{suffix}").parent.mkdir()
        path.write_bytes(data)
        for source in (path, path.parent):
            assert_same(tensorhaul.load(source), ARRAYS)
        assert support.is_mapped(tensorhaul.load(path, "raw")["0"], path) == format.is_mappable
    with piped(data) as pipe:
        for source in (data, io.BytesIO(data), pipe):
            assert_same(tensorhaul.load(source, format=format.name), ARRAYS)


@each(MADE)
def test_the_table_describes_the_bytes(format):
    data = file_of(format, ARRAYS)
    table = format.parse(BufferStore(data, "file"), Context())
    assert (list(table.tensors), table.size) == (list(ARRAYS), len(data))
    for name, tensor in table.tensors.items():
        (chunk,) = tensor.chunks
        assert (tensor.name, chunk.file, chunk.shape) == (name, "file", ARRAYS[name].shape)
        assert data[chunk.offset :][: tensor.nbytes] == ARRAYS[name].tobytes()


@each(MADE)
def test_a_file_that_is_cut_off_or_foreign_is_named(format):
    data = file_of(format, {"0": floats(40)})
    for bad in (*(data[:end] for end in range(0, len(data), 7)), b"<html>" * 20):
        with pytest.raises(FormatError, match=r"^the file: "):
            format.parse(BufferStore(bad, "the file"), Context())


@each(WRITTEN)
@pytest.mark.parametrize("dtype", DType)
def test_what_the_writer_takes_the_reader_gives_back(format, dtype):
    arrays = {"0": sample(dtype, (2, 4))}
    with contextlib.suppress(UnsupportedError):
        data = file_of(format, arrays)
        assert file_of(format, iter(arrays.items())) == data
        arrays = tensorhaul.load(data, format=format.name)
    assert_same(arrays, {"0": sample(dtype, (2, 4))})


@each(WRITTEN)
def test_metadata_is_kept_or_its_loss_is_said(format):
    holds = format.writer().holds_metadata
    with contextlib.nullcontext() if holds else pytest.warns(RuntimeWarning, match="no metadata"):
        data = file_of(format, {"0": np.ones(1)}, metadata={"k": "v"})
    assert tensorhaul.open(data, format=format.name).metadata == ({"k": "v"} if holds else {})
