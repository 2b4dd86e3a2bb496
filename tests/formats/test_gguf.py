"""GGUF files that gguf-py wrote come back as gguf-py reads them."""

import copy
import json
import pickle
import struct

import gguf
import numpy as np
import pytest

import tensorhaul
from tensorhaul import FormatError, UnsupportedError
from tensorhaul._common.values.block_types import BLOCK_TYPES
from tensorhaul._formats.gguf import fields

import support
from support import assert_same, floats, piped, sample
from support.quantized import KINDS, gguf_values, random_blocks, write_gguf
from support.servers import Server
from support.shell import run


@pytest.fixture
def file(tmp_path):
    tensors = {kind: (kind, random_blocks(kind, (2, 3), 4)) for kind in KINDS}
    return write_gguf(tmp_path / "model.gguf", tensors | {"norm": floats(5)})


def test_the_sizes_of_blocks():
    for number, kind in BLOCK_TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (theirs.name, gguf.GGML_QUANT_SIZES[theirs]) == (kind.name, kind[2:])


def test_every_type_in_every_framework(file, framework, system):
    assert_same(tensorhaul.load(file, framework), gguf_values(file))


def test_every_source(file, io):
    expected, data = gguf_values(file), file.read_bytes()
    (other := file.with_name("weights")).write_bytes(data[:4] + b"\2" + data[5:])  # version 2
    with piped(data) as pipe, Server({"m.gguf": data}) as server:
        for source in (data, pipe, f"{server.url}/m.gguf"):
            assert_same(tensorhaul.load(source), expected)
    for source in (file, file.parent, other):
        assert_same(tensorhaul.load(source, io=io), expected)
        assert_same(dict(tensorhaul.stream(source, io=io)), expected)
    assert tensorhaul.verify(file, finite=True).ok


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_are_rounded_once(file, dtype):
    expected = {name: values.astype(dtype) for name, values in gguf_values(file).items()}
    assert_same(tensorhaul.load(file, dtype=dtype), expected)


def test_plain_types_keep_their_dtype_and_are_mapped(tmp_path):
    arrays = {
        name: sample(name, (3, 2)) for name in ("F16", "F32", "F64", "I8", "I16", "I32", "I64")
    }
    brain = sample("BF16", (2, 5))
    file = write_gguf(tmp_path / "m.gguf", arrays | {"BF16": ("BF16", brain.view(np.uint8))})
    assert_same(loaded := tensorhaul.load(file), arrays | {"BF16": brain})
    assert support.is_mapped(loaded["F32"], file)


def test_what_is_stored(file):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    assert_same(tensorhaul.load(file, dequantize=False), stored)
    with tensorhaul.open(file) as values, tensorhaul.open(file, dequantize=False) as blocks:
        assert_same(tensorhaul.load(values, dequantize=False), stored)
        assert_same(tensorhaul.load(blocks), stored)
        assert_same(tensorhaul.load(blocks, dequantize=True), gguf_values(file))
        assert_same(tensorhaul.load(values, dequantize=True), gguf_values(file))


def test_another_type_fails_only_when_asked_for(tmp_path):
    tensors = {"odd": ("IQ2_XS", np.zeros((3, 74), np.uint8)), "norm": floats(5)}
    file = write_gguf(tmp_path / "m.gguf", tensors)
    with tensorhaul.open(file) as checkpoint:
        assert checkpoint.info["odd"].shape == (3, 256)
        assert "IQ2_XS" in checkpoint.info["odd"].unreadable
    assert_same(tensorhaul.load(file, select="norm"), {"norm": floats(5)})
    with pytest.raises(UnsupportedError, match=r"m\.gguf: tensor 'odd': it is IQ2_XS"):
        tensorhaul.load(file)
    assert "IQ2_XS" in run("inspect", file)
    entry = struct.pack("<QQI", 256, 3, 17)
    data = file.read_bytes().replace(entry, struct.pack("<QQI", 256, 3, 99))
    assert_same(tensorhaul.load(data, select="norm"), {"norm": floats(5)})
    with pytest.raises(UnsupportedError, match="GGUF type 99"):
        tensorhaul.load(data)


def test_split_files(tmp_path):
    tensors = {str(n): ("Q8_0", random_blocks("Q8_0", (2,), 1, n)) for n in range(5)}
    expected = gguf_values(write_gguf(tmp_path / "whole", tensors))
    (folder := tmp_path / "split").mkdir()
    options = {"split_max_tensors": 2, "small_first_shard": True}
    write_gguf(folder / "m.gguf", tensors, lambda writer: writer.add_name("tiny"), **options)
    files = sorted(folder.iterdir())
    with Server({file.name: file.read_bytes() for file in files}) as server:
        for source in (folder, files, files[0], files[2], f"{server.url}/{files[0].name}"):
            with tensorhaul.open(source) as checkpoint:
                assert_same(checkpoint, expected)
                assert checkpoint.metadata["general.name"] == "tiny"
    with pytest.warns(UserWarning, match="one of 4 files"):
        assert list(tensorhaul.load(files[1].read_bytes())) == ["0", "1"]
    files[3].unlink()
    with pytest.raises(FileNotFoundError, match=files[3].name):
        tensorhaul.load(files[0])


def test_metadata(tmp_path, monkeypatch):
    tokens = [f"t\u00e9{number}" for number in range(20_000)]
    values = {"n": -7, "x": 0.5, "flag": True, "nested": [[1, 2], [3]], "tokens": tokens}

    def describe(writer):
        writer.add_custom_alignment(128)
        for key, value in values.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    file = write_gguf(tmp_path / "m.gguf", {"w": floats(3)}, describe)
    expected = {"general.architecture": "llama", "general.alignment": "128"}
    expected |= {key: json.dumps(value) for key, value in values.items()}
    decoded, as_json = [], fields._as_json
    monkeypatch.setattr(fields, "_as_json", lambda *a: decoded.append(as_json(*a)) or decoded[-1])
    with tensorhaul.open(file) as checkpoint:
        metadata = checkpoint.metadata
        assert_same(checkpoint, {"w": floats(3)})
    assert metadata["n"] == "-7" and "tokens" in metadata and max(map(len, decoded)) < 100
    copies = dict(metadata), {**metadata}, metadata | {}, metadata.copy(), copy.deepcopy(metadata)
    for same in (metadata, *copies, pickle.loads(pickle.dumps(metadata))):
        assert same == expected == json.loads(json.dumps(same))
    assert len(run("inspect", file)) < 2000
    tensorhaul.convert(file, tmp_path / "m.safetensors")
    assert tensorhaul.open(tmp_path / "m.safetensors").metadata.items() >= expected.items()


def header(*parts, tensors=0, keys=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys) + b"".join(parts)


def key(kind, value, name=b"k"):
    return struct.pack(f"<Q{len(name)}sI", len(name), name, kind) + value


def tensor(name, sizes, kind=0, offset=0):
    return struct.pack(f"<Q1sI{len(sizes)}QIQ", 1, name, len(sizes), *sizes, kind, offset)


BAD = {
    "of version 1": header(version=1),
    "big-endian": header(version=3 << 24),
    "over the limit": header(tensors=1 << 60),
    "over the limit of 20000000": header(key(9, struct.pack("<IQ", 8, 1 << 50)), keys=1),
    "nested": header(key(9, struct.pack("<IQ", 9, 1) * 5000), keys=1),
    "cut off": header(key(8, struct.pack("<Q", (1 << 64) - 1)), keys=1),
    "unknown type 13": header(key(13, b""), keys=1),
    "key 'k' twice": header(key(0, b"a") * 2, keys=2),
    "power of two": header(key(4, bytes(4), b"general.alignment"), keys=1),
    "tensor 'a' twice": header(tensor(b"a", [1]) * 2, bytes(99), tensors=2),
    "overlaps": header(tensor(b"a", [9]), tensor(b"b", [1], 0, 32), bytes(99), tensors=2),
    "not whole Q4_0 blocks": header(tensor(b"a", [33], 2), bytes(99), tensors=1),
    "overflows": header(tensor(b"a", [1 << 40] * 2), tensors=1),
    "9 dimensions": header(tensor(b"a", [1] * 9), tensors=1),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named(cause, tmp_path):
    (file := tmp_path / "bad.gguf").write_bytes(BAD[cause])
    with pytest.raises(FormatError, match=rf"bad\.gguf: .*{cause}"):
        tensorhaul.open(file)


def test_a_file_that_is_cut_off(file):
    data = file.read_bytes()
    for end in (*range(4, 700, 5), len(data) - 13):
        with pytest.raises(FormatError):
            tensorhaul.open(data[:end])


def test_inspect_counts_values_and_bits(tmp_path):
    tensors = {"a": ("Q4_K", random_blocks("Q4_K", (4,), 2)), "norm": floats(256)}
    file = write_gguf(tmp_path / "m.gguf", tensors)
    found = run("inspect", file, "--json")
    assert found["quantization"]["schemes"] == {
        "Q4_K": {"tensors": 1, "parameters": 2048, "bits_per_weight": 4.5}
    }
    assert found["quantization"]["parameters"] == 2304
    assert "4.50 bits per weight" in run("inspect", file)


def test_comfyuis_record_gives_a_tensor_its_shape(tmp_path):
    shapes = {"conv": [8, 4, 4, 4], "half": [2, 3], "wrong": [7]}

    def describe(writer):
        for name, shape in shapes.items():
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

    blocks = "Q4_K", random_blocks("Q4_K", (2,), 1)
    tensors = {"conv": blocks, "half": floats(6), "wrong": floats(6)}
    file = write_gguf(tmp_path / "m.gguf", tensors, describe)
    expected = {name: gguf_values(file)[name].reshape(shapes[name]) for name in ("conv", "half")}
    assert_same(tensorhaul.load(file, select=["conv", "half"]), expected)
    with tensorhaul.open(file) as checkpoint:
        assert_same({"w": checkpoint.slice("conv")[3:6, 1]}, {"w": expected["conv"][3:6, 1]})
        with pytest.raises(UnsupportedError, match=r"'wrong' has a comfy\.gguf\.orig_shape"):
            checkpoint["wrong"]
    assert_same(tensorhaul.load(file, select="conv", dequantize=False), {"conv": blocks[1]})
