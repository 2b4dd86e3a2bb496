"""What a save writes, refuses, and leaves behind."""

import errno
import io
import os
import stat
import tempfile
import threading

import numpy as np
import pytest

import tensorhaul
from tensorhaul import UnsupportedError
from tensorhaul._common.runtime import host_memory
from tensorhaul._storage.local import mounts

from support import assert_same, floats, run_python, sample

OLD, NEW = {"old": floats(5)}, {"b": sample("U8", (3,)), "a": floats(700, 700)}


def test_numpy_views_and_byte_orders_give_logical_values():
    big = floats(1500, 1100)
    views = {
        "transposed": big.T,
        "reversed": big[::-1, ::-1],
        "broadcast": np.broadcast_to(big[0], (1000, 1100)),
        "big-endian": big.astype(">f4"),
        "complex": np.array([1 + 2j], ">c8"),
        "scalar": np.float64(2.5),
        "packed": sample("F6_E2M3", (1027, 4, 1031)).T,
    }
    loaded = tensorhaul.load(tensorhaul.dumps(views))
    assert all(np.array_equal(loaded[name], view) for name, view in views.items())
    assert views["big-endian"].dtype == ">f4"


@pytest.mark.parametrize(
    ("tensors", "options", "error", "phrase"),
    [
        ([("a", floats(1)), ("a", floats(1))], {}, ValueError, "duplicate"),
        ({"__metadata__": floats(1)}, {}, ValueError, "reserved"),
        ({3: floats(1)}, {}, TypeError, "name"),
        ({"\ud800": floats(1)}, {}, ValueError, "Unicode"),
        ({"a": floats(1), "b": [1.0]}, {}, TypeError, "'b' is a list"),
        ({"a": {"nested": floats(1), "step": 1}}, {}, TypeError, "'a' is a dict"),
        ({"a": np.array(["text"])}, {}, UnsupportedError, "dtype"),
        ({"a": np.ones(1, complex)}, {}, UnsupportedError, "complex128"),
        ({"a": np.ma.array([1.0], mask=[True])}, {}, UnsupportedError, "mask"),
        ({"a": sample("F4", (3,))}, {}, UnsupportedError, "whole bytes"),
        (OLD, {"metadata": {"step": 3}}, TypeError, "'step'"),
        (OLD, {"metadata": {3: "x"}}, TypeError, "key"),
        (OLD, {"metadata": {"big": "x" * 100_000_000}}, ValueError, "limit"),
    ],
)
def test_bad_input_is_refused_before_a_byte_is_written(tensors, options, error, phrase, tmp_path):
    for target in (tmp_path / "new" / "m.safetensors", stream := io.BytesIO()):
        with pytest.raises(error, match=phrase):
            tensorhaul.save(tensors, target, **options)
    assert (stream.getvalue(), list(tmp_path.iterdir())) == (b"", [])


def test_no_tensors():
    assert tensorhaul.load(tensorhaul.dumps({}, metadata={})) == {}


def test_every_kind_of_target_gets_the_same_bytes(tmp_path, system):
    expected = tensorhaul.dumps(NEW, metadata={"k": "v"})

    class Keeps(list):
        write = list.append

    class Dribble(io.RawIOBase):
        got = b""

        def write(self, data):
            self.got += data[:50_000]
            return len(data[:50_000])

    nested, fifo, received = tmp_path / "a" / "b" / ("m" * 255), tmp_path / "fifo", []
    os.mkfifo(fifo)
    reader = threading.Thread(target=lambda: received.append(fifo.read_bytes()))
    reader.start()
    for target in (nested, fifo, buffer := io.BytesIO(), keeps := Keeps(), slow := Dribble()):
        tensorhaul.save(NEW, target, metadata={"k": "v"})
    reader.join()
    assert {nested.read_bytes(), *received, buffer.getvalue(), b"".join(keeps), slow.got} == {
        expected
    }
    assert stat.S_ISFIFO(fifo.stat().st_mode)
    assert os.listdir(nested.parent) == [nested.name]


def test_bad_targets():
    for target in (io.StringIO(), 3, None, b"path"):
        with pytest.raises(TypeError):
            tensorhaul.save(OLD, target)


def test_modes(path, system):
    umask = os.umask(0o027)
    try:
        tensorhaul.save(OLD, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o664)
        tensorhaul.save(NEW, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o664
    finally:
        os.umask(umask)


def test_writes_through_a_link_but_not_into_a_hub_blob(tmp_path):
    blob, link = tmp_path / "blobs" / "0123", tmp_path / "snapshots" / "abc" / "model.safetensors"
    tensorhaul.save(OLD, blob)
    link.parent.mkdir(parents=True)
    link.symlink_to("../../blobs/0123")
    tensorhaul.save(NEW, link)
    assert not link.is_symlink()
    assert_same(tensorhaul.load(blob), OLD)

    (plain := tmp_path / "latest").symlink_to(link)
    tensorhaul.save(OLD, plain)
    assert plain.is_symlink()
    assert_same(tensorhaul.load(link), OLD)


def test_overwrite_false_even_against_a_race(path, system):
    def rival(done, total):
        if not path.exists():
            tensorhaul.save(OLD, path, overwrite=False)

    for progress in (rival, False):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            tensorhaul.save(NEW, path, overwrite=False, progress=progress)
    assert_same(tensorhaul.load(path), OLD)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("exists", "durable", "synced"),
    [(False, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_durable(path, monkeypatch, exists, durable, synced):
    if exists:
        tensorhaul.save(OLD, path)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append(stat.S_ISDIR(os.fstat(fd).st_mode)))
    tensorhaul.save(NEW, path, durable=durable)
    assert seen == ([False, True] if synced else [])


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("call", ["write", "fsync", "replace"])
def test_a_failure_keeps_the_old_file(path, system, monkeypatch, call, dtype):
    tensorhaul.save(OLD, path)

    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(os, call, fail)
        tensorhaul.save(NEW, path, dtype=dtype)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert_same(tensorhaul.load(path), OLD)
    assert os.listdir(path.parent) == [path.name]


def test_short_writes_are_continued(path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[:5001]))
    tensorhaul.save(NEW, path)
    assert path.read_bytes() == tensorhaul.dumps(NEW)


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_killed_save_leaves_nothing_that_loads(path, unnamed):
    tensorhaul.save(OLD, path)
    code = f"""
        from tensorhaul._storage.local import atomic_file
        atomic_file._O_TMPFILE *= {unnamed}
        tensors = {{str(i): np.ones(1 << 18) for i in range(4)}}
        die = lambda done, total: done == total and os.kill(os.getpid(), 9)
        tensorhaul.save(tensors, sys.argv[1], progress=die)
    """
    run_python(code, path, returncode=-9)
    assert_same(tensorhaul.load(path), OLD)
    leftovers = set(path.parent.iterdir()) - {path}
    assert len(leftovers) == (0 if unnamed else 1)
    for leftover in leftovers:
        with pytest.raises(tensorhaul.FormatError):
            tensorhaul.load(leftover)
    tensorhaul.save(NEW, path)
    assert os.listdir(path.parent) == [path.name]


def test_a_descriptor_of_a_file_without_a_name(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        tensorhaul.save(OLD, f"/dev/fd/{file.fileno()}")
        assert (file.read(), os.listdir(tmp_path)) == (tensorhaul.dumps(OLD), [])


def test_without_threads(path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    tensorhaul.save(NEW, path, dtype="f64")
    assert_same(dict(tensorhaul.stream(path, dtype="f32")), NEW)


@pytest.mark.parametrize("lazily", [False, True])
def test_a_file_object_may_overwrite_what_is_being_saved(path, framework, lazily):
    tensorhaul.save(NEW, path)
    checkpoint = tensorhaul.open(path, framework)
    loaded = dict(checkpoint)
    with open(path, "r+b") as file:
        tensorhaul.save(checkpoint if lazily else loaded, file, metadata={"k": "moves data" * 50})
    assert_same(loaded, NEW)
    assert_same(tensorhaul.load(path), NEW)


def test_tensors_that_opening_the_target_destroyed_are_refused(path):
    tensorhaul.save(NEW, path)
    mapped = tensorhaul.load(path)
    with open(path, "wb") as file:
        with pytest.raises(ValueError, match="'b' was mapped from this file"):
            tensorhaul.save(mapped, file)
        tensorhaul.save(OLD, file)
    assert_same(tensorhaul.load(path), OLD)


def test_big_endian_bytes_are_not_taken_for_little_endian_ones():
    array = np.array([1, 2], ">f4")
    for dtype, data in ((array.dtype, array.tobytes()), ("F32", array)):
        with pytest.raises(ValueError, match="big-endian"):
            tensorhaul.RawTensor(dtype, [2], data)


def test_a_save_that_a_load_would_pass_over_says_so(tmp_path):
    tensorhaul.save(OLD, tmp_path)
    with pytest.warns(RuntimeWarning, match="takes 'model.safetensors', unless format='pdparams'"):
        tensorhaul.save(NEW, tmp_path, format="pdparams")
    assert_same(tensorhaul.load(tmp_path, format="pdparams"), NEW)


@pytest.mark.parametrize("name", ["m.gguf", "m.onnx", "m.NPZ", "m.h5", "m.pth.tar"])
def test_another_formats_suffix_warns(tmp_path, name):
    with pytest.warns(RuntimeWarning, match="written as safetensors"):
        tensorhaul.save(OLD, tmp_path / name)
    assert (tmp_path / name).read_bytes() == tensorhaul.dumps(OLD)
    tensorhaul.save(OLD, tmp_path / name, format="safetensors")


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"a": tensorhaul.RawTensor("U8", [0, 1 << 70], b"")}, "m.safetensors"),
        ({"a": tensorhaul.RawTensor("U8", [0, 1 << 60], b"")}, "m.pdparams"),
        ({"a": tensorhaul.RawTensor("U8", [0, 1 << 60], b"")}, "m.pdiparams"),
        ({"n" * 20_000: floats(1)}, "m.pdparams"),
    ],
)
def test_what_would_not_load_is_refused(tmp_path, tensors, name):
    with pytest.raises(UnsupportedError, match="too large"):
        tensorhaul.save(tensors, tmp_path / name)
    assert not os.listdir(tmp_path)


def test_a_writer_keeps_its_place_when_the_folder_changes(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for target in ("m.safetensors", "out/"):
        monkeypatch.chdir(tmp_path)
        with tensorhaul.Writer(target, max_shard_size=1) as writer:
            monkeypatch.chdir("elsewhere")
            for name, array in NEW.items():
                writer.add(name, array)
        assert_same(tensorhaul.load(tmp_path / target), NEW)
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize("mapping", ["works", "is refused", "meets a full disk"])
def test_a_large_file_that_two_threads_write(path, monkeypatch, mapping):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    tensors = {str(i): floats(size, seed=i) for i, size in enumerate([5 << 20, 7, 300_001] * 3)}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    monkeypatch.setattr(mounts, "keeps_reserved_blocks", lambda _: True)
    if mapping != "works":
        monkeypatch.setattr(host_memory, "_MADV_POPULATE_WRITE", -1)
    if mapping == "meets a full disk":
        monkeypatch.setattr(os, "pwrite", full)
        with pytest.raises(OSError, match=f"No space.*{path.name}"):
            tensorhaul.save(tensors, path)
        assert not os.listdir(path.parent)
    else:
        tensorhaul.save(tensors, path)
        assert path.read_bytes() == tensorhaul.dumps(tensors)
