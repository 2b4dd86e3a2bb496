"""Reading and writing past the page cache: the same bytes, and nothing left in the cache."""

import errno
import gc
import os
import random

import numpy as np
import pytest

import tensorhaul
from tensorhaul._common.runtime import host_memory, process, recycling
from tensorhaul._storage import opening
from tensorhaul._storage.local import direct_writer, mounts
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.sinks import Workload

from support import assert_same, direct, floats
from support.shell import run

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="Linux alone has it")
GB = 1 << 30
TENSORS = {"a": floats(1100, 2048), "odd": floats(3), "b": floats(700, 1001, seed=1)}


def cached_share(path):
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        pages = host_memory.map_file(file.fileno(), status, 0, status.st_size)
    return np.mean([host_memory.is_resident(pages[at:]) for at in range(0, len(pages), 1 << 16)])


@pytest.fixture
def on_a_disk(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        if not mounts.gains_by_direct_io(descriptor):
            pytest.skip("the temporary folder's file system keeps to the page cache")
    finally:
        os.close(descriptor)


@pytest.fixture
def cold(path, on_a_disk):
    tensorhaul.save(TENSORS | {"c": floats(2100, 4096, seed=2)}, path, checksums=True)
    direct.evict(path)
    return path


@pytest.fixture
def direct_writes(monkeypatch):
    """The addresses of the buffers that were written past the cache."""
    pwritev, addresses = os.pwritev, []

    def noted(descriptor, buffers, position):
        addresses.extend(host_memory.address_of(np.frombuffer(data, "u1")) for data in buffers)
        return pwritev(descriptor, buffers, position)

    monkeypatch.setattr(os, "pwritev", noted)
    return addresses


JOBS = {
    "convert": lambda a, b, **io: tensorhaul.convert(a, b, dtype="float16", **io),
    "transpose": lambda a, b, **io: tensorhaul.convert(a, b, transpose="*", **io),
    "stream": lambda a, b, **io: tensorhaul.save(tensorhaul.stream(a, **io), b),
    "save": lambda a, b, **io: tensorhaul.save(tensorhaul.open(a, **io), b, checksums=True),
}
CHECKS = {
    "verify": lambda a: tensorhaul.verify(a, finite=True).ok,
    "diff": lambda a: tensorhaul.diff(a, a).equal,
    "stats": lambda a: run("inspect", "--stats", a),
    "merge": lambda a: tensorhaul.merge([a, a], a.with_name("merged.safetensors")) or True,
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_passes_the_cache_unless_told_to_read(cold, tmp_path, job):
    job(cold, past := tmp_path / "past.safetensors")
    assert cached_share(cold) < 0.2
    job(cold, through := tmp_path / "through.safetensors", io="read")
    assert cached_share(cold) > 0.9
    assert past.read_bytes() == through.read_bytes()


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_check_passes_the_cache(cold, check):
    assert check(cold)
    assert cached_share(cold) < 0.2


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_what_is_cached_is_read_from_there(cold, tmp_path, job, monkeypatch):
    cold.read_bytes()
    monkeypatch.setattr("tensorhaul._storage.local.local_store.reopen_directly", None)
    job(cold, tmp_path / "out.safetensors")
    assert len(tensorhaul.open(tmp_path / "out.safetensors")) == 4


def test_what_may_be_asked_for_again_is_cached(cold):
    tensorhaul.open(cold).lazy()["c"].read()
    assert cached_share(cold) > 0.6
    direct.evict(cold)
    list(tensorhaul.stream(cold, group=tensorhaul.Rank(0, 2), split={"c": 1}))
    assert cached_share(cold) > 0.9


def test_a_read_that_a_fork_overtook_is_made_again(cold, monkeypatch):
    preadv = os.preadv

    def overtaken(descriptor, buffers, offset):
        monkeypatch.setattr(os, "preadv", preadv)
        process._forks.append(None)
        return sum(map(len, buffers))  # and the bytes went to pages that were moved away

    monkeypatch.setattr(os, "preadv", overtaken)
    opening.open_path(str(cold)).direct().read_into(65536, out := np.zeros(1 << 20, "u1"))
    assert out.tobytes() == cold.read_bytes()[65536 : 65536 + len(out)]


@pytest.mark.parametrize(
    ("nbytes", "is_durable", "in_background", "is_direct"),
    [
        (GB // 8, True, True, False),
        (GB, True, False, True),
        (GB, False, True, True),
        (GB, False, False, False),
        (3 * GB, False, False, True),
    ],
)
def test_which_saves_are_direct(monkeypatch, nbytes, is_durable, in_background, is_direct):
    monkeypatch.setattr(host_memory, "total", lambda: 16 * GB)
    assert direct_writer.suits(Workload(nbytes, in_background), is_durable) == is_direct


def in_a_writer(target, **options):
    with tensorhaul.Writer(target, **options) as writer:
        for name, tensor in TENSORS.items():
            writer.add(name, tensor)


SAVES = {
    "planned": lambda target, **options: tensorhaul.save(TENSORS, target, **options),
    "cast": lambda target, **options: tensorhaul.save(TENSORS, target, dtype="f16", **options),
    "checksums": lambda target, **options: tensorhaul.save(
        TENSORS, target, checksums=True, **options
    ),
    "background": lambda target, **options: tensorhaul.save(
        TENSORS, target, background=True, **options
    ).result(),
    "one by one": in_a_writer,
}


@pytest.mark.parametrize("shard_size", [None, "9MB"])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_both_routes_write_the_same_bytes(tmp_path, monkeypatch, direct_writes, save, shard_size):
    save(f"{tmp_path}/cached/", max_shard_size=shard_size)
    assert not direct_writes
    direct.force(monkeypatch.setattr, block=64 << 10)
    save(f"{tmp_path}/direct/", max_shard_size=shard_size)
    assert direct_writes
    cached, past = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert cached == past


def test_a_save_of_unknown_size_turns_direct_as_it_grows(path, on_a_disk, monkeypatch):
    monkeypatch.setattr(direct_writer, "_LARGE", 10 << 20)
    tensors = {str(n): floats(1 << 20, seed=n) for n in range(12)}
    tensorhaul.save(iter(tensors.items()), path, durable=True)
    assert cached_share(path) < 0.3
    assert_same(tensorhaul.load(path), tensors)


def test_a_background_save_writes_its_snapshot_with_no_copy(path, monkeypatch, direct_writes):
    direct.force(monkeypatch.setattr, block=64 << 10)
    gather, copied = direct_writer.DirectWriter._gather, []

    def noted(writer, data):
        copied.append(len(data))
        gather(writer, data)

    monkeypatch.setattr(direct_writer.DirectWriter, "_gather", noted)
    tensors = {
        "small": floats(80),
        "odd": floats(3),
        "a": floats(3001, 1024),
        "b": floats(9, 1 << 18),
    }
    tensorhaul.save(tensors, path, background=True).result()
    assert direct_writes and sum(copied) < path.stat().st_size / 5
    assert_same(tensorhaul.load(path), tensors)


@pytest.mark.parametrize("block", [512, 4096, 16384])
@pytest.mark.parametrize("seed", range(8))
def test_any_writes_seeks_and_read_backs(path, monkeypatch, seed, block):
    direct.force(monkeypatch.setattr, block)
    rng, expected = random.Random(seed), bytearray(40 * block)
    file = AtomicFile(str(path), "shown")
    file.expect(Workload(GB))
    file.write(memoryview(expected))
    position = len(expected)
    for _ in range(30):
        if rng.random() < 0.2:
            file.seek(position := rng.randrange(8, len(expected)))
        size = rng.choice([0, 1, block - 1, block, 4 * block, rng.randrange(20 * block)])
        data = recycling.lined_up(rng.choice([position, 0]), size)
        data[:] = np.frombuffer(rng.randbytes(size), "u1")
        rng.choice([file.write, file.lend])(data.data)
        expected[position : position + size] = data.data
        position += size
        if rng.random() < 0.1:
            assert file.store().read(8, len(expected)) == expected[8:]
    file.commit()
    file.close()
    assert path.read_bytes() == expected


@pytest.mark.parametrize("answer", ["refused", "short", "no descriptor"])
def test_what_is_not_taken_directly_goes_through_the_cache(path, monkeypatch, answer):
    def pwritev(descriptor, buffers, position):
        if answer == "refused":
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.pwrite(descriptor, buffers[0][:4096], position)

    direct.force(monkeypatch.setattr, block=64 << 10)
    monkeypatch.setattr(os, "pwritev", pwritev)
    if answer == "no descriptor":
        monkeypatch.setattr(direct_writer, "reopen_directly", lambda *_: None)
    tensorhaul.save(TENSORS, path, background=True).result()
    assert path.read_bytes() == tensorhaul.dumps(TENSORS)


@pytest.mark.parametrize("allowed", [0, 5, -1])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_failed_direct_write_keeps_the_old_file(path, monkeypatch, direct_writes, save, allowed):
    direct.force(monkeypatch.setattr, block=64 << 10)
    save(path)
    old, pwritev = path.read_bytes(), os.pwritev
    last = len(old) - (128 << 10)

    def failing(descriptor, buffers, position):
        end = position + sum(map(len, buffers))
        if end > (last if allowed < 0 else allowed << 18):
            raise OSError(errno.EIO, "Input/output error")
        return pwritev(descriptor, buffers, position)

    monkeypatch.setattr(os, "pwritev", failing)
    with pytest.raises(OSError) as caught:
        save(path, metadata={"new": "yes"})
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(path))
    assert path.read_bytes() == old and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_files_are_let_go_without_the_cycle_collector(tmp_path, monkeypatch, save):
    direct.force(monkeypatch.setattr, block=64 << 10)
    gc.collect()
    with host_memory.paused_collector(worthwhile=True):
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(3):
            save(tmp_path, max_shard_size="9MB")
        assert len(os.listdir("/proc/self/fd")) <= before
