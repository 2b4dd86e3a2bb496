"""Saving one tensor at a time; ties, checksums and metadata."""

import gc
import io
import os
import weakref

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import tensorhaul

from support import assert_same, flip, floats, header_of, sample

SMALL = {"odd": sample("U8", (3,)), "a": floats(16), "half": sample("F16", (5,)), "b": floats(3)}
LARGE = SMALL | {"big": floats(5 << 20), "last": floats(64)}
MANY = LARGE | {f"tensor.number.{i}": floats(16) for i in range(1500)}


@pytest.mark.parametrize(
    "tensors", [{}, SMALL, LARGE, MANY], ids=["none", "small", "large", "many"]
)
def test_every_route_gives_the_same_bytes(tensors, path, system):
    expected = tensorhaul.dumps(tensors, metadata={"k": "v"})
    tensorhaul.save(iter(tensors.items()), path, metadata={"k": "v"})
    assert path.read_bytes() == expected
    with tensorhaul.Writer(stream := io.BytesIO(), metadata={"k": "v"}) as writer:
        for name, tensor in tensors.items():
            writer.add(name, tensor)
    assert stream.getvalue() == expected
    with tensorhaul.open(path) as checkpoint:
        assert tensorhaul.dumps(checkpoint) == expected
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 64, "dedupe": True}])
def test_an_iterator_is_consumed_one_at_a_time(tmp_path, options):
    alive = []

    def pairs():
        for number in range(5):
            gc.collect()
            assert not any(reference() is not None for reference in alive)
            alive.append(weakref.ref(array := np.full(16, number)))
            yield str(number), array
            del array

    tensorhaul.save(pairs(), tmp_path, **options)
    assert [array[0] for array in tensorhaul.load(tmp_path).values()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("size", [None, 64])
def test_an_error_in_the_block_changes_nothing(tmp_path, size, system):
    tensorhaul.save(SMALL, tmp_path, max_shard_size=size)
    before = sorted(os.listdir(tmp_path))
    with (
        pytest.raises(ValueError, match="duplicate"),
        tensorhaul.Writer(tmp_path, max_shard_size=size) as writer,
    ):
        for name in "xyzx":
            writer.add(name, floats(16))
    assert sorted(os.listdir(tmp_path)) == before
    assert_same(tensorhaul.load(tmp_path), SMALL)
    with pytest.raises(ValueError, match="with"):
        writer.add("late", floats(1))


def test_a_write_that_failed_midway_is_never_committed(path):
    def fail(done, total):
        raise OSError("disk")

    with (
        pytest.raises(ValueError, match="earlier"),
        tensorhaul.Writer(path, progress=fail) as writer,
        pytest.raises(OSError),
    ):
        writer.add("a", floats(16))
    assert not path.exists()


@pytest.mark.parametrize("size", [None, 100])
@pytest.mark.parametrize("lazily", [False, True])
def test_ties(framework, tmp_path, size, lazily):
    w, twin, other = tensorhaul.load(
        tensorhaul.dumps(dict.fromkeys("abc", floats(20))), framework
    ).values()
    tensors = {"w": w, "early": w, "twin": twin, "other": other, "late": w}
    tensorhaul.save(
        iter(tensors.items()) if lazily else tensors,
        tmp_path / "a",
        dedupe=True,
        max_shard_size=size,
    )
    with tensorhaul.open(tmp_path / "a") as checkpoint:
        assert checkpoint.metadata == {}
        assert not np.shares_memory(checkpoint["w"], checkpoint["late"])
        tensorhaul.save(checkpoint, tmp_path / "kept", dedupe=True, dtype="f64")
        tensorhaul.save(checkpoint, tmp_path / "untied")
    for name, tied in (("a", True), ("kept", True), ("untied", False)):
        loaded = tensorhaul.load(tmp_path / name)
        assert list(loaded) == list(tensors)
        assert [key for key in loaded if loaded[key] is loaded["w"]] == [
            "w",
            *["early", "late"] * tied,
        ]
    assert list(safetensors.numpy.load_file(tmp_path / "kept")) == ["w", "twin", "other"]
    assert_same(tensorhaul.load(tmp_path / "a", select="late"), {"late": w})
    assert_same(dict(tensorhaul.stream(tmp_path / "a")), tensors)
    mixed = tensorhaul.load(tmp_path / "a", dtype={"late": "f16"})
    assert (mixed["w"].dtype, mixed["late"].dtype) == ("f4", "f2")


def test_only_the_same_memory_and_values_are_tied(path):
    square, buffer = floats(4, 4), np.zeros(16)
    with tensorhaul.Writer(path, dedupe=True) as writer:
        writer.add("square", square)
        writer.add("transposed", square.T)
        writer.add("view", square[:])
        for number in range(3):
            buffer[:] = number
            writer.add(f"refilled{number}", buffer)
            writer.add(f"fresh{number}", np.ones(16))  # likely at one address, in turn
    loaded = tensorhaul.load(path)
    assert len(set(map(id, loaded.values()))) == len(loaded) - 1
    assert loaded["view"] is loaded["square"] and loaded["refilled2"][0] == 2


@pytest.mark.parametrize("size", [None, 70])
def test_checksums_find_one_flipped_bit(tmp_path, size):
    tensorhaul.save(SMALL, tmp_path, checksums=True, max_shard_size=size, dtype="bf16")
    report = tensorhaul.verify(tmp_path)
    assert report and (report.tensors, report.checksummed) == (4, 4)
    info = tensorhaul.open(tmp_path).info["half"]
    data = (file := tmp_path / info.file).read_bytes()
    assert xxhash.xxh3_64_hexdigest(data[info.offset :][: info.nbytes]) in str(header_of(data))
    flip(file, info.offset + 9)
    report = tensorhaul.verify(tmp_path)
    assert not report.ok and report.damaged == ["half"] and "checksum" in report.problems[0]


def test_verify_reports_structure_names_and_values(tmp_path, path):
    tensorhaul.save(
        {"nan": np.array([1, np.nan, np.inf], "bfloat16"), "fine": floats(2)}, path, checksums=True
    )
    assert tensorhaul.verify(path)
    assert "'nan' has 2 values" in tensorhaul.verify(path, finite=True).problems[0]
    flip(path, path.read_bytes().index(b'"fine":{') + 1)
    assert tensorhaul.verify(path).damaged == ["gine", "fine"]
    os.truncate(path, path.stat().st_size - 1)
    assert "cut off" in tensorhaul.verify(path).problems[0]
    tensorhaul.save(SMALL, tmp_path / "s", max_shard_size=1)
    next((tmp_path / "s").glob("*2-of*")).unlink()
    assert "missing" in tensorhaul.verify(tmp_path / "s").problems[0]


def test_our_records_never_go_stale(path, tmp_path):
    from tensorhaul.safetensors.numpy import save_file

    tensorhaul.save(
        {"a": (a := floats(4)), "b": a, "c": floats(2)}, path, checksums=True, dedupe=True
    )
    theirs = safetensors.safe_open(path, "np").metadata()
    assert sorted(theirs) == ["tensorhaul.checksums", "tensorhaul.ties"]
    copy = tmp_path / "copy.safetensors"
    for save in (tensorhaul.save, save_file):
        save({"a": a + 1}, copy, metadata=theirs)
        assert tensorhaul.verify(copy) and list(tensorhaul.load(copy)) == ["a"]
    with tensorhaul.open(path) as source:
        tensorhaul.save(
            {"renamed": source.slice("b")}, copy, dtype="f16", checksums=True, dedupe=True
        )
    assert tensorhaul.verify(copy).checksummed == 1
    assert_same(tensorhaul.load(copy), {"renamed": a.astype("f2")})


def test_records_of_a_later_version_or_damaged(path):
    for text, error in (
        ('{"version":2}', tensorhaul.UnsupportedError),
        ("{", tensorhaul.FormatError),
    ):
        safetensors.numpy.save_file({"a": floats(1)}, path, {"tensorhaul.ties": text})
        with pytest.raises(error, match=r"tensorhaul\.ties"):
            tensorhaul.load(path)


@pytest.mark.parametrize("size", [None, 70])
def test_update_metadata(tmp_path, size):
    tensors = SMALL | {"tie": SMALL["a"]}
    options = {"checksums": True, "dedupe": True, "max_shard_size": size}
    tensorhaul.save(tensors, tmp_path, metadata={"keep": "1", "drop": "2"}, **options)
    mapped = tensorhaul.load(tmp_path)
    tensorhaul.update_metadata(tmp_path, {"drop": None, "new": "x" * 999, "absent": None})
    for changes, error in (({"a": 1}, TypeError), ({"tensorhaul.ties": None}, ValueError)):
        with pytest.raises(error):
            tensorhaul.update_metadata(tmp_path, changes)
    with tensorhaul.open(tmp_path) as checkpoint:
        assert checkpoint.metadata == {"keep": "1", "new": "x" * 999}
        assert_same(dict(checkpoint), tensors)
    assert_same(mapped, tensors)
    assert tensorhaul.verify(tmp_path).checksummed == 4 and tensorhaul.verify(tmp_path)


def test_progress_counts_up_to_the_total(path, io):
    total = sum(array.nbytes for array in LARGE.values())
    target = {name: np.empty_like(array) for name, array in LARGE.items()}
    for work in (
        lambda progress: tensorhaul.save(LARGE, path, progress=progress),
        lambda progress: tensorhaul.load(path, io=io, progress=progress),
        lambda progress: list(tensorhaul.stream(path, io=io, progress=progress)),
        lambda progress: tensorhaul.load_into(target, path, io=io, progress=progress),
    ):
        calls = []
        work(lambda *call: calls.append(call))  # noqa: B023
        assert calls == sorted(calls) and calls[-1] == (total, total)


def test_a_tie_that_lost_its_tensor_is_reported(path):
    tensorhaul.save(dict.fromkeys(["embed", "head"], floats(2)), path, dedupe=True)
    flip(path, path.read_bytes().index(b"embed"))
    assert tensorhaul.verify(path).damaged == ["head"]
    with pytest.warns(RuntimeWarning, match="'head' are tied"):
        tensorhaul.load(path)
