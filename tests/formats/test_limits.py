"""Input at and past each limit, under a cap of 1.5 GiB on address space.

`pytest -s -m slow` prints what each case took.
"""

import io
import json
import struct
import zipfile

import pytest

from tensorhaul._formats.paddle.paddle_program import varint

from support import file_bytes, run_python

EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
RECORD = struct.pack("<IQIi", 0, 0, 0, 4) + b"\x08\x05\x10\x00"
FULL = 99_000_000


def numbered(template, count):
    return b",".join(template % i for i in range(count))


def header(text):
    return file_bytes(b"{" + text + b"}")


def annotated(key, text):
    return file_bytes({"__metadata__": {f"tensorhaul.{key}": text}})


def archive(pickle, members=0):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("a/data.pkl", pickle)
    data = out.getvalue()
    start, end = data.rindex(b"PK\1\2"), data.rindex(b"PK\5\6")
    directory = data[start:end] * (1 + members)
    ending = data[end : end + 12] + struct.pack("<IIH", len(directory), start, 0)
    return data[:start] + directory + ending


def expanded():
    import torch

    torch.save({"a": torch.ones(1).expand(1 << 40)}, out := io.BytesIO())
    return out.getvalue()


def doubling(leaf):
    """A pickle of 60 levels, each a list that holds the level below twice."""
    return b"\x80\4" + leaf + b"q\0" + b"0](h\0h\0eq\0" * 60 + b"."


def program(ops):
    return b'{"program":{"regions":[{"blocks":[{"ops":[%s]}]}]}}' % ops


def field(number, data):
    size = varint(len(data))
    return bytes([number << 3 | 2]) + size + data


def gguf(tensors, keys, rest):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + rest


def gguf_strings(count):
    return struct.pack("<Q1sIIQ", 1, b"k", 9, 8, count) + bytes(8 * count)


# By the file's name: how to make it, and the count of its tensors or a phrase of its refusal.
CASES = {
    "tensors.safetensors": (lambda: header(numbered(b'"%x":' + EMPTY, 1_750_000)), 1_750_000),
    "metadata-last.safetensors": (
        lambda: header(numbered(b'"%x":' + EMPTY, 1_750_000) + b',"__metadata__":{}'),
        1_750_000,
    ),
    "metadata.safetensors": (lambda: header(b'"__metadata__":{"k":"%s"}' % (b"x" * FULL)), 0),
    "too-long.safetensors": (lambda: header(b" " * 100_000_000), "limit of 100000000"),
    "rank.safetensors": (
        lambda: header(b'"a":' + EMPTY.replace(b"[0]", b"[0" + b",1" * (FULL // 2) + b"]")),
        "limit of 64",
    ),
    "keys.safetensors": (lambda: header(b'"":0,' * (FULL // 5) + b'"":0'), "limit of"),
    "fields.safetensors": (
        lambda: header(b'"a":{' + b'"":0,' * (FULL // 5) + EMPTY[1:]),
        "limit of",
    ),
    "nested.safetensors": (lambda: header(b'"a":' + b"[" * FULL), "not valid"),
    "checksum.safetensors": (
        lambda: annotated(
            "checksums", '{"version":1,"tensors":{"a":["U8",[' + "999," * (FULL // 4) + '0],""]}}'
        ),
        "damaged",
    ),
    "too-long.index.json": (lambda: b" " * 100_000_001, "limit of 100000000"),
    "lists.index.json": (lambda: b"[" + b"[]," * (FULL // 3) + b"0]", "limit of"),
    "names.index.json": (
        lambda: b'{"weight_map":{' + numbered(b'"%x":"ab"', 7_000_000) + b"}}",
        "limit of",
    ),
    "nested.index.json": (lambda: b'{"a":' + b"[" * 1_000_000, "JSON"),
    "too-long.json": (lambda: b" " * 100_000_001, "limit of 100000000"),
    "ops.json": (lambda: program(b'{"#":""},' * (FULL // 9) + b'{"#":""}'), "0 parameters"),
    "lists.json": (lambda: program(b'{"#":"p","OA":[' + b"[]," * (FULL // 3) + b"0]}"), "limit of"),
    "fields.pdmodel": (lambda: b"\x10\0" * (FULL // 2), "limit of"),
    "rank.pdmodel": (
        lambda: field(
            1,
            field(
                3,
                b"\x18\1"
                + field(1, b"a")
                + field(2, b"\x08\7" + field(3, field(1, b"\x10\1" * (FULL // 2)))),
            ),
        ),
        "limit of",
    ),
    "records.pdiparams": (lambda: RECORD * 2_000_001, "limit of 2000000"),
    "opcodes.pdparams": (lambda: b"\x80\4" + b"}" * 9_000_000 + b".", "limit of 8000000"),
    "memo.pdparams": (lambda: b"\x80\4" + b"]\x94" * 4_500_000 + b".", "limit of 8000000"),
    "nested.pdparams": (lambda: b"\x80\4N" + b"\x85" * 1_000_000 + b".", "limit of 64"),
    "doubling.pdparams": (lambda: doubling(b"N"), "expands past"),
    "repeats.pt": (expanded, "expands 4 bytes"),
    "inflated.pt": (lambda: archive(bytes(200_000_001)), "limit of 200000000"),
    "members.pt": (lambda: archive(b"\x80\2}.", 4_000_000), "limit of"),
    "tensors.gguf": (lambda: gguf(1_000_001, 0, b""), "limit of 1000000"),
    "values.gguf": (lambda: gguf(0, 1, gguf_strings(20_000_001)), "limit of 20000000"),
    "too-long.gguf": (lambda: gguf(0, 1, gguf_strings(13_000_000)), "limit of 100000000"),
}

CAPPED = """
    import json, resource, time
    resource.setrlimit(resource.RLIMIT_AS, (3 << 29, 3 << 29))

    def attempt():
        start = time.perf_counter()
        try:
            found = len(tensorhaul.open(sys.argv[1]))
            if not found:
                found = "".join(tensorhaul.verify(sys.argv[1]).problems) or 0
        except tensorhaul.FormatError as error:
            found = str(error)
        print(json.dumps(found), f"{time.perf_counter() - start:.1f} s", sep="\\n", end=", ")

    print(growth(attempt), "MiB")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_input_at_a_limit_opens_and_past_it_is_refused(name, tmp_path):
    make, expected = CASES[name]
    source = file = tmp_path / name
    file.write_bytes(make())
    if name.partition(".")[2] in ("json", "pdmodel"):  # a program, found through its parameters
        source = file.with_suffix(".pdiparams")
        source.write_bytes(RECORD)
    try:
        found, cost = run_python(CAPPED, source).splitlines()
    finally:
        file.unlink()
    print(f"\n{name}: {cost}")
    found = json.loads(found)
    if isinstance(expected, int):
        assert found == expected
    else:
        assert expected in found and name in found
