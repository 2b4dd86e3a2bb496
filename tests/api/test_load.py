"""Sources, selections, slices and the handle."""

import concurrent.futures
import errno
import gzip
import io as pyio
import mmap
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorhaul
from tensorhaul import FormatError, RawTensor
from tensorhaul._storage.local import mounts

import support
from support import assert_same, floats, handmade, piped, run_python, sample

ARRAYS = {
    "z.weight": floats(1500, 1500),
    "z.bias": sample("U8", (3,)),
    "a.weight": floats(40, 40),
    "empty": floats(0),
    "a[0]": sample("I16", (5,)),
}
DATA = handmade(ARRAYS, start=3)


@pytest.fixture
def saved(path):
    path.write_bytes(DATA)
    return path


class OnlyRead:
    def __init__(self, data):
        self.read = pyio.BytesIO(data).read


def test_every_kind_of_source(saved, io, system):
    shifted = pyio.BytesIO(b"junk" + DATA)
    shifted.seek(4)
    with (
        open(saved, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
        piped(DATA) as pipe,
    ):
        buffers = [DATA, bytearray(DATA), memoryview(DATA), np.frombuffer(DATA, "u1"), mapping]
        for source in (saved, str(saved), *buffers, file, shifted, pipe, OnlyRead(DATA)):
            assert_same(tensorhaul.load(source, io=io), ARRAYS)
        assert not file.closed and not pipe.closed


def test_a_compressed_file_object_is_not_taken_for_its_descriptor(path):
    path.write_bytes(gzip.compress(DATA, 0))
    with gzip.open(path) as file:
        assert_same(tensorhaul.load(file), ARRAYS)


def test_pipes():
    with piped(DATA) as pipe, tensorhaul.open(pipe) as checkpoint:
        assert_same(
            {name: checkpoint[name] for name in reversed(ARRAYS)}, dict(reversed(ARRAYS.items()))
        )
    with piped(DATA) as pipe:
        got = tensorhaul.load(f"/dev/fd/{pipe.fileno()}", select="a.weight", dtype="f16")
    assert_same(got, {"a.weight": ARRAYS["a.weight"].astype("f2")})


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (DATA[:-1], "cut off"),
        (DATA[:30], "cut off"),
        (DATA + b"x", "trailing"),
        (b"<html>" * 9, "HTML"),
    ],
    ids=["data", "header", "long", "wrong"],
)
def test_bad_pipes(data, phrase):
    for call in (tensorhaul.open, tensorhaul.load, lambda p: tensorhaul.load(p, select="z.bias")):
        with piped(data) as pipe, pytest.raises(FormatError, match=phrase):
            call(pipe)


def test_raw_views_a_buffer_and_the_others_copy_it():
    buffer = bytearray(DATA)
    raw, copied = tensorhaul.load(buffer, "raw"), tensorhaul.load(buffer)
    single = tensorhaul.open(buffer, "raw")["a[0]"]
    buffer[-1] ^= 1
    assert raw["a[0]"].data[-1] == single.data[-1] == buffer[-1] and single.data.readonly
    assert_same(copied, ARRAYS)


def test_raw_tensors_check_themselves():
    tensor = RawTensor("bfloat16", [2], sample("BF16", (2,)))
    assert pickle.loads(pickle.dumps(tensor)) == tensor
    for dtype, shape, data in [("F32", [2], b"1234"), ("F4", [3], b"12"), ("U8", [-1, -1], b"1")]:
        with pytest.raises(ValueError, match="shape"):
            RawTensor(dtype, shape, data)
    with pytest.raises(ValueError, match="contiguous"):
        RawTensor("F32", [2], floats(4)[::2])


@pytest.mark.parametrize(
    ("select", "names"),
    [
        ("*.weight", ["z.weight", "a.weight"]),
        (["a[0]", "z.*", "z.bias"], ["z.weight", "z.bias", "a[0]"]),
        (lambda name: "bias" in name, ["z.bias"]),
    ],
)
def test_select(saved, select, names):
    assert_same(tensorhaul.load(saved, select=select), {name: ARRAYS[name] for name in names})


@pytest.mark.parametrize("select", ["q*", ["z.bias", "a.wieght"], [], lambda name: False])
def test_a_selection_of_nothing_is_an_error(saved, select):
    with pytest.raises(KeyError, match=saved.name):
        tensorhaul.load(saved, select=select)


def test_only_what_is_wanted_is_read(saved):
    np.unique([0])  # its first call imports a module, whose bytes would count
    before = support.bytes_read()
    tensorhaul.load(saved, select="a.*", io="read")
    with tensorhaul.open(saved, io="read") as checkpoint:
        for index in (np.s_[700:702], np.s_[::500], np.s_[[1499, 0, 7]], np.s_[5::700, 3]):
            assert np.array_equal(checkpoint.slice("z.weight")[index], ARRAYS["z.weight"][index])
    assert support.bytes_read() - before < 150_000


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_large_slices(saved, io, system, dtype):
    array = ARRAYS["z.weight"].astype(dtype or "f4")
    with tensorhaul.open(saved, io=io, dtype=dtype) as checkpoint:
        for index in (np.s_[1:], np.s_[:, 750:], np.s_[::-3, 5::2], np.s_[:, 9], np.s_[::40]):
            got = checkpoint.slice("z.weight")[index]
            assert np.array_equal(got, array[index]) and got.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["I32", "F4", "F6_E2M3"])
@given(data=st.data())
def test_any_index_gives_what_numpy_gives(dtype, data):
    array = sample(dtype, (12, 3, 5))
    item = st.one_of(
        st.integers(-6, 6),
        st.slices(5),
        st.sampled_from([None, ..., True, False, [], np.int64(1), np.array(2), 1.5, "a"]),
        st.lists(st.integers(-12, 12), max_size=3),
        st.lists(st.integers(-3, 2), min_size=2, max_size=2),
        hnp.arrays(np.int8, (2, 1), elements=st.integers(-3, 2)),
        hnp.arrays(bool, st.sampled_from([(12,), (3,), (3, 5), (12, 3)])),
    )
    index = data.draw(item | st.lists(item, max_size=4).map(tuple))
    part = tensorhaul.open(tensorhaul.dumps({"a": array})).slice("a")
    try:
        expected = np.asarray(array[index])
    except (IndexError, DeprecationWarning):
        with pytest.raises(IndexError):
            part[index]
    else:
        assert support.summary(part[index]) == support.summary(expected)


def test_packed_floats_put_the_first_value_in_the_low_bits():
    tensors = {"4": RawTensor("F4", [2], b"\x72"), "6": RawTensor("F6_E3M2", [4], b"\x81\x30\x10")}
    loaded = tensorhaul.load(tensorhaul.dumps(tensors))
    assert loaded["4"].astype("f4").tolist() == [1, 6]
    assert loaded["6"].view("u1").tolist() == [1, 2, 3, 4]


def test_the_handle(saved):
    with tensorhaul.open(saved) as checkpoint:
        info = checkpoint.info["a.weight"]
        assert (info.name, info.dtype, info.dtype.bits) == ("a.weight", "F32", 32)
        assert (info.shape, info.file) == ((40, 40), str(saved))
        assert DATA[info.offset :][: info.nbytes] == ARRAYS["a.weight"].tobytes()
        assert (len(checkpoint), checkpoint.metadata, checkpoint.get("no")) == (5, {}, None)
        assert "empty" in checkpoint and "no" not in checkpoint
        for lookup in (checkpoint.__getitem__, checkpoint.slice, checkpoint.info.__getitem__):
            with pytest.raises(KeyError, match=r"Did you mean 'a\.weight'"):
                lookup("a.wieght")
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for got in pool.map(lambda _: dict(checkpoint), range(16)):
                assert_same(got, ARRAYS)
        part = checkpoint.slice("a.weight")
    for read in (lambda: checkpoint["empty"], lambda: part[0]):
        with pytest.raises(ValueError, match="closed"):
            read()


def test_a_handle_keeps_its_version_when_the_file_is_replaced(saved, io):
    with tensorhaul.open(saved, io=io) as checkpoint:
        tensorhaul.save({"other": floats(1600, 1600)}, saved, durable=False)
        assert_same(dict(checkpoint), ARRAYS)


def test_a_file_cut_short_after_opening_is_an_error(path, io):
    tensorhaul.save(ARRAYS, path)
    with tensorhaul.open(path, io=io) as checkpoint:
        os.truncate(path, 1 << 20)
        with pytest.raises(FormatError, match="cut off"):
            checkpoint["z.weight"]


def test_auto_reads_on_a_network_file_system(path, monkeypatch):
    tensorhaul.save(ARRAYS, path)
    monkeypatch.setattr(mounts, "_file_system", lambda descriptor: 0x6969)
    assert not support.is_mapped(tensorhaul.load(path)["z.weight"], path)
    assert support.is_mapped(tensorhaul.load(path, io="map")["z.weight"], path)


def test_failures_of_the_system_keep_their_cause(tmp_path, saved):
    (tmp_path / "loop").symlink_to("loop")
    for source, code in [("no", errno.ENOENT), (saved / "x", errno.ENOTDIR), ("loop", errno.ELOOP)]:
        with pytest.raises(OSError) as caught:
            tensorhaul.load(tmp_path / source)
        assert (caught.value.errno, caught.value.filename) == (code, str(tmp_path / source))
    saved.chmod(0)
    code = """
        tensorhaul.load(tensorhaul.dumps({}))
        os.chdir(sys.argv[1])
        if os.getuid() == 0:
            os.setuid(65534)
        try:
            tensorhaul.load("model.safetensors")
        except PermissionError as error:
            print(error.filename)
    """
    assert run_python(code, tmp_path) == "model.safetensors"


def test_bad_arguments(saved):
    with open(saved) as text:
        for source in (text, 5, None):
            with pytest.raises(TypeError):
                tensorhaul.load(source)
    for options in ({"io": "fast"}, {"format": "onnx"}, {"framework": "tourch"}):
        with pytest.raises(ValueError, match="use one of"):
            tensorhaul.load(saved, **options)
    for options in ({"select": 3}, {"progress": "yes"}, {"framework": np}):
        with pytest.raises(TypeError):
            tensorhaul.load(saved, **options)


def test_ctrl_c_stops_a_load_between_pieces(path):
    with open(path, "wb") as file:
        file.write(support.file_bytes({"a": support.entry("U8", [2**31], 0, 2**31)}))
        file.truncate(file.tell() + 2**31)
    code = """
        import signal, threading
        preadv, calls = os.preadv, []
        def counted(*arguments):
            calls.append(1)
            if len(calls) == 3:
                os.kill(os.getpid(), signal.SIGINT)
            return preadv(*arguments)
        os.preadv = counted
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            tensorhaul.load(sys.argv[1], io="read")
        except KeyboardInterrupt:
            print(len(calls) < 64, threading.active_count())
    """
    assert run_python(code, path) == "True 1"


def test_import_loads_no_framework():
    heavy = "torch paddle jax tensorflow mlx typer rich safetensors ml_dtypes"
    assert run_python(f"print(set(sys.modules) & set({heavy.split()}))") == "set()"


def test_ctrl_c_waits_for_the_work_in_hand():
    code = """
        import signal, threading, time
        from tensorhaul._common.runtime.threads import for_each
        signal.signal(signal.SIGINT, signal.default_int_handler)
        started, finished = threading.Event(), []
        def work(item):
            if threading.current_thread() is threading.main_thread():
                return started.wait()
            started.set()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            finished.append(item)
        try:
            for_each([0, 1], lambda: work, 2)
        except KeyboardInterrupt:
            print(bool(finished))
    """
    assert run_python(code) == "True"
