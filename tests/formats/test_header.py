"""What the safetensors parser accepts and refuses, beside the original package."""

import gzip
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul import DType, FormatError, RawTensor
from tensorhaul._formats import json_outline

from support import entry, file_bytes, header_of

A = b'"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}'
U8 = entry("U8", [2], 0, 2)

ACCEPTED = {
    "no padding": b"{" + A + b"}",
    "whitespace": b' \t\r\n{ "a" :\n{"dtype" : "U8", "shape":[ 2 ],"data_offsets":[0 ,2]} }\n\t ',
    "field order": {"a": {"data_offsets": [0, 2], "shape": [2], "dtype": "U8"}},
    "unknown fields": {"a": {**U8, "extra": {"shape": [1.5, None], "dtype": 3}}},
    "null metadata": {"__metadata__": None, "a": U8},
    "empty metadata": b'{"__metadata__":{},' + A + b"}",
    "metadata last": {"a": U8, "__metadata__": {"dtype": "x", "shape": "y"}},
    "metadata with braces": b'{"__metadata__":{"k":"}\\",{"},' + A + b"}",
    "empties": {"z": entry("F32", [0], 2, 2), "a": U8, "y": entry("I8", [3, 0], 0, 0)},
    "escaped name": b'{"\\u0061":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}',
}

REFUSED = {
    "not UTF-8": (b'{"\xff":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}', "UTF-8"),
    "not UTF-8 in an unknown field": (b"{" + A[:-1] + b',"x":"\xff"}}', "UTF-8"),
    "not JSON": (b"{" + A, "JSON"),
    "a list": (b"[]", "JSON"),
    "no header": (b"", "JSON"),
    "trailing comma": (b'{"__metadata__":{},}', "JSON"),
    "lone surrogate": (b"{" + A.replace(b'"a"', b'"\\ud800"') + b"}", "not valid"),
    "BOM": (b"\xef\xbb\xbf{" + A + b"}", "JSON"),
    "NUL padding": (b"{" + A + b"}\0\0", "JSON"),
    "metadata of numbers": ({"__metadata__": {"k": 1}, "a": U8}, "__metadata__"),
    "metadata like a tensor": ({"__metadata__": U8}, "__metadata__"),
    "metadata twice": (b'{"__metadata__":{},"__metadata__":{},' + A + b"}", "duplicate"),
    "hole": ({"a": entry("U8", [1], 1, 2)}, "hole"),
    "overlap": ({"a": U8, "b": entry("U8", [1], 1, 2)}, "overlaps"),
    "same range": ({"a": U8, "b": U8}, "overlaps"),
    "empty inside another": ({"a": U8, "b": entry("U8", [0], 1, 1)}, "overlaps"),
    "short data": ({"a": entry("U8", [3], 0, 3)}, "cut off"),
    "trailing bytes": ({"a": entry("U8", [1], 0, 1)}, "trailing"),
    "size against shape": ({"a": entry("F32", [2], 0, 2)}, "takes 8 bytes"),
    "no size for a shape": ({"a": U8, "b": entry("U8", [1], 2, 2)}, "takes 1 bytes"),
    "backwards": ({"a": entry("U8", [2], 2, 0)}, "before it starts"),
    "float size": ({"a": entry("U8", [2.0], 0, 2)}, "shape"),
    "negative sizes": ({"a": entry("U8", [-1, -2], 0, 2)}, "shape"),
    "boolean size": ({"a": entry("U8", [True, 2], 0, 2)}, "shape"),
    "boolean offset": ({"a": entry("U8", [2], False, 2)}, "data_offsets"),
    "three offsets": ({"a": {**U8, "data_offsets": [0, 2, 2]}}, "data_offsets"),
    "overflow": ({"a": entry("U8", [2**40, 2**40], 0, 2)}, "overflows"),
    "overflow times zero": ({"a": U8, "b": entry("U8", [2**40, 2**40, 0], 2, 2)}, "overflows"),
    "half a byte": ({"a": entry("F4", [3], 0, 2)}, "whole bytes"),
    "unknown dtype": ({"a": entry("F7", [2], 0, 2)}, "F7"),
    "missing field": ({"a": {"dtype": "U8", "shape": [2]}}, "data_offsets"),
    "duplicate field": (b"{" + A[:-1] + b',"dtype":"I8"}}', "duplicate"),
    "deep nesting": (b'{"a":' + b"[" * 100_000 + b"}", "not valid"),
}
# The original takes these.
REFUSED_BY_US = {
    "duplicate name": (b"{" + A + b"," + A + b"}", "duplicate name"),
    "escaped duplicate": (b"{" + A + b"," + A.replace(b'"a"', b'"\\u0061"') + b"}", "duplicate"),
    "rank 65": ({"a": entry("U8", [1] * 64 + [2], 0, 2)}, "limit of 64"),
    "entry as a list": ({"a": ["U8", [2], [0, 2]]}, "Expected `object`, got `array`"),
    "dtype as an object": ({"a": entry({"U8": None}, [2], 0, 2)}, "Expected `str`"),
    "empty, but too large": ({"a": U8, "b": entry("U8", [0, 2**63], 2, 2)}, "overflows"),
}


@pytest.mark.parametrize("header", ACCEPTED.values(), ids=ACCEPTED)
def test_accepts(header):
    data = file_bytes(header, b"\1\2")
    loaded = tensorhaul.load(data)
    assert loaded["a"].tolist() == [1, 2]
    assert set(loaded) == {name for name, _ in safetensors.deserialize(data)}


@pytest.mark.parametrize("case", [*REFUSED, *REFUSED_BY_US])
def test_refuses(case, path):
    header, phrase = (REFUSED | REFUSED_BY_US)[case]
    path.write_bytes(file_bytes(header, b"\1\2"))
    with pytest.raises(FormatError, match=phrase) as caught:
        tensorhaul.open(path)
    assert str(path) in str(caught.value)
    if case in REFUSED:
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(path.read_bytes())
    else:
        assert safetensors.deserialize(path.read_bytes())


@pytest.mark.parametrize("value", [b"1e999", b"[" * 200 + b"]" * 200], ids=["huge", "deep"])
def test_unknown_fields_may_hold_what_the_original_cannot_decode(value):
    data = file_bytes(b"{" + A[:-1] + b',"x":' + value + b"}}", b"\1\2")
    assert tensorhaul.load(data)["a"].tolist() == [1, 2]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)


@given(st.lists(st.text('[]{},:"\\a\u00e9', max_size=6), max_size=4))
def test_the_outline_passes_over_strings(texts):
    marks = json_outline.outline(json.dumps({"k": texts}).encode())
    assert marks == b"{:[" + b"," * (len(texts) - 1) + b"]}"


def test_header_order_is_kept_whatever_the_data_order():
    header = {"b": entry("U8", [1], 1, 2), "": entry("U8", [], 0, 1)}
    loaded = tensorhaul.load(file_bytes(header, b"\7\3"))
    assert [(name, array.tolist()) for name, array in loaded.items()] == [("b", [3]), ("", 7)]


def test_no_tensors_and_rank_64():
    assert tensorhaul.load(file_bytes({})) == {}
    assert (
        tensorhaul.load(file_bytes({"a": entry("U8", [1] * 64, 0, 1)}, b"x"), "raw")["a"].shape
        == (1,) * 64
    )


def _zip():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"x" * 100)
    return out.getvalue()


WRONG_FILES = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML page": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "JSON text": b'{"error":"Invalid username or password."}',
    "XML error": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "plain text": b"Entry not found",
    "shard index": b'{\n  "metadata": {"total_size": 1},\n  "weight_map": {}}',
    "zip archive": _zip(),
    "pickle": pickle.dumps({"a": 1}, 4),
    "a pickle": pickle.dumps({"a": 1}, 2),
    "GGUF": b"GGUF\3\0\0\0" + bytes(50),
    "compressed": gzip.compress(b"x" * 100, mtime=1),
    "empty": b"",
    "blank": bytes(4096),
    "cut off after 3 bytes": b"\x40\0\0",
    "cut off inside its header": file_bytes({"a": U8})[:20],
    "should have 4128 bytes but has 200": tensorhaul.dumps({"a": np.ones(500)})[:200],
    "over the limit of 100000000": (100_000_001).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("phrase", WRONG_FILES)
def test_says_what_a_wrong_file_is(phrase, path):
    path.write_bytes(WRONG_FILES[phrase])
    with pytest.raises(FormatError, match=phrase) as caught:
        tensorhaul.load(path)
    assert str(caught.value).startswith(str(path))


def test_text_from_a_file_stays_text():
    name = "\x1b[31m\n" + "x" * 10_000
    for bad in (entry("F32", [2], 0, 2), entry(name, [2], 0, 2)):
        with pytest.raises(FormatError) as caught:
            tensorhaul.load(file_bytes({name: bad}, b"12"))
        assert str(caught.value).isprintable() and len(str(caught.value)) < 1000


@st.composite
def raw_tensors(draw):
    dtype = draw(st.sampled_from(DType))
    shape = draw(st.lists(st.integers(0, 5), max_size=3)) + [4] * (dtype.bits < 8)
    size = int(np.prod(shape)) * dtype.bits // 8
    return RawTensor(dtype, shape, draw(st.binary(min_size=size, max_size=size)))


NAMES = st.text(max_size=6)
CHECKPOINTS = st.dictionaries(NAMES, raw_tensors(), max_size=6)


@given(CHECKPOINTS, st.dictionaries(NAMES, NAMES, max_size=3))
def test_the_original_reads_what_we_write(tensors, metadata):
    data = tensorhaul.dumps(tensors, metadata=metadata)
    theirs = {
        name: RawTensor(item["dtype"], item["shape"], item["data"])
        for name, item in safetensors.deserialize(data)
    }
    assert theirs == tensors
    header, start = header_of(data)
    assert header.pop("__metadata__", {}) == metadata
    assert list(header) == list(tensors)
    assert start % 64 == 0
    for item in header.values():
        assert item["data_offsets"][0] % max(1, DType(item["dtype"]).bits // 8) == 0
    assert tensorhaul.dumps(tensors, metadata=dict(reversed(metadata.items()))) == data
    assert list(tensorhaul.load(data, "raw").items()) == list(tensors.items())


@given(CHECKPOINTS, st.dictionaries(NAMES, NAMES, min_size=1, max_size=3))
def test_we_read_what_the_original_writes(tensors, metadata):
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.dtype.bits >= 8}
    arrays = tensorhaul.load(tensorhaul.dumps(tensors))
    specs = {
        name: safetensors.TensorSpec(
            dtype=a.dtype.name, shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes
        )
        for name, a in arrays.items()
    }
    with tensorhaul.open(safetensors.serialize(specs, metadata), "raw") as checkpoint:
        assert dict(checkpoint) == tensors
        assert checkpoint.metadata == metadata


@pytest.mark.heavy
def test_damaged_headers_are_judged_as_the_original_judges_them():
    header = {"__metadata__": {"k": "v"}, "a": entry("I16", [2, 1], 2, 6), "b": U8}
    good = json.dumps(header, separators=(",", ":")).encode()
    rng = np.random.default_rng(0)
    accepted = 0
    for _ in range(20_000):
        text = bytearray(good)
        for _ in range(rng.integers(1, 3)):
            at = rng.integers(len(text))
            text[at : at + rng.integers(2)] = rng.choice([*'{}[]",:0126-.e \\ab', ""]).encode()
        data = file_bytes(bytes(text), b"123456")
        try:
            theirs = {name: bytes(item["data"]) for name, item in safetensors.deserialize(data)}
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {name: bytes(t.data) for name, t in tensorhaul.load(data, "raw").items()}
        except FormatError as error:
            ours = theirs if "duplicate name" in str(error) else None
        assert ours == theirs, text
        accepted += ours is not None
    assert accepted > 500
