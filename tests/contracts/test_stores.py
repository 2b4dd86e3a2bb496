"""One contract for every store."""

import io
import os

import numpy as np
import pytest

import tensorhaul
from tensorhaul import FormatError
from tensorhaul._common.runtime import host_memory
from tensorhaul._storage import opening
from tensorhaul._storage.decoded import DecodedStore, LastDecoded
from tensorhaul._storage.folder import locate

import support
from support import piped
from support.servers import Server

DATA = np.random.default_rng(0).bytes(300_001)


class Dribble(io.RawIOBase):
    """Seekable, but gives few bytes at a time."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.readinto = lambda out: file.readinto(out[:1000])


@pytest.fixture(scope="module")
def server():
    with Server({"data": DATA}) as running:
        yield running


KINDS = ["path", "direct", "buffer", "file", "BytesIO", "dribble", "decoded", "spooled pipe"]


@pytest.fixture(params=KINDS + ["url"] * (support.ALL.split(",") == support.FRAMEWORKS))
def store(request, path, system, server):
    path.write_bytes(DATA)
    with open(path, "rb") as file, piped(DATA) as pipe:
        store = {
            "path": lambda: opening.open_path(str(path)),
            "direct": lambda: opening.open_path(str(path)),
            "buffer": lambda: opening.open_object(DATA),
            "file": lambda: opening.open_object(file),
            "BytesIO": lambda: opening.open_object(io.BytesIO(DATA)),
            "dribble": lambda: opening.open_object(Dribble(DATA)),
            "decoded": lambda: DecodedStore(
                opening.open_object(b""), len(DATA), lambda: DATA, LastDecoded()
            ),
            "spooled pipe": lambda: opening.open_object(pipe).spooled(),
            "url": lambda: locate(f"{server.url}/data")[1].open("data"),
        }[request.param]()
        assert store.seekable and store.spooled() is store.sized(len(DATA)) is store
        yield (store.direct() if request.param == "direct" else store), store.close
        store.close()


RANGES = [(0, 0), (0, 1), (5, 4091), (4096, 65536), (4095, 70_000), (1, 300_000), (0, 300_001)]


@pytest.mark.parametrize(("offset", "length"), RANGES)
def test_reads_exactly(store, offset, length):
    store, _ = store
    expected = DATA[offset : offset + length]
    assert (store.size, store.read(offset, length)) == (len(DATA), expected)
    for lead in (offset % 4096, 7):
        room = host_memory.allocate(lead + length + 9, 4096)
        room[:] = 0xAA
        store.read_into(offset, room[lead : lead + length])
        assert room.tobytes() == b"\xaa" * lead + expected + b"\xaa" * 9
    for shortcut in (store.map, store.peek):
        if length and (view := shortcut(offset, offset + length)) is not None:
            assert view.tobytes() == expected


def test_past_the_end(store):
    store, _ = store
    assert store.read(len(DATA) - 2, 10) == DATA[-2:]
    with pytest.raises(FormatError, match="cut off"):
        store.read_into(len(DATA) - 2, np.empty(3, np.uint8))


def test_closed(store):
    store, close = store
    close()
    with pytest.raises(ValueError, match="closed"):
        store.read_into(0, np.empty(3, np.uint8))


def test_short_reads_are_continued(path, monkeypatch):
    path.write_bytes(DATA)
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda fd, n, at: pread(fd, min(n, 999), at))
    monkeypatch.setattr(os, "preadv", lambda fd, out, at: preadv(fd, [out[0][:4096]], at))
    cached = opening.open_path(str(path))
    for store in (cached, cached.direct()):
        store.read_into(0, out := np.empty(len(DATA), np.uint8))
        assert out.tobytes() == store.read(0, len(DATA)) == DATA


@pytest.mark.parametrize("mode", ["map", "read"])
def test_a_header_sets_off_no_read_ahead_and_data_does(path, mode, monkeypatch):
    tensorhaul.save({"a": np.ones(1 << 20)}, path)
    advice = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: advice.append(arguments[-1]))
    with tensorhaul.open(path, io=mode) as checkpoint:
        assert advice == [os.POSIX_FADV_RANDOM]
        assert checkpoint["a"].all()
    assert advice[-1] == os.POSIX_FADV_SEQUENTIAL


@pytest.mark.parametrize("extra", [b"", b"!"])
def test_a_pipe_declares_that_it_goes_forwards_only(extra):
    with piped(DATA + extra) as pipe:
        header = opening.open_object(pipe)
        assert (header.size, header.read(0, 8)) == (None, DATA[:8])
        store = header.sized(len(DATA))
        assert (store.seekable, store.tuning().threads, store.size) == (False, 1, len(DATA))
        store.read_into(5000, out := np.empty(70_000, np.uint8))
        assert out.tobytes() == DATA[5000:75_000]
        with pytest.raises(OSError, match="twice"):
            store.read_into(5000, out)
        assert store.ends_in_time() == (not extra)
        store.close()
        with pytest.raises(ValueError, match="closed"):
            store.read_into(len(DATA) + 1, out)
