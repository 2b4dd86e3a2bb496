"""Mounts on which a read is a round trip, played by a local file whose reads wait."""

import concurrent.futures
import os
import random
import re
import threading
import time

import numpy as np
import pytest

import tensorhaul
from tensorhaul._common.runtime import host_memory
from tensorhaul._read import read_ahead
from tensorhaul._storage import depth
from tensorhaul._storage.local import local_store, mounts
from tensorhaul.safetensors import safe_open

import support
from support import assert_same, floats

NAMES = [f"layers.{layer}.{part}" for layer in range(24) for part in ("q", "k", "norm")]
ARRAYS = {name: floats(8 if "norm" in name else 256, 256, seed=i) for i, name in enumerate(NAMES)}
TOTAL = sum(array.nbytes for array in ARRAYS.values())


class Mount:
    def __init__(self, monkeypatch):
        self.nbytes = self.on_callers = self.deepest = self.under_way = 0
        self.is_cached, self.delay = False, lambda: 0.01
        lock, read_into = threading.Lock(), local_store.Descriptor.read_into

        def slow(descriptor, offset, buffers):
            with lock:
                self.under_way += 1
                self.deepest = max(self.deepest, self.under_way)
                self.nbytes += sum(map(len, buffers))
                self.on_callers += threading.current_thread().name != "tensorhaul"
            time.sleep(self.delay())
            with lock:
                self.under_way -= 1
            return read_into(descriptor, offset, buffers)

        monkeypatch.setattr(local_store.Descriptor, "read_into", slow)
        monkeypatch.setattr(mounts, "_file_system", lambda descriptor: 0x6969)
        monkeypatch.setattr(host_memory, "is_resident", lambda pages: self.is_cached)
        monkeypatch.setattr(depth, "_by_device", {})


def settle():
    ours = [thread for thread in threading.enumerate() if thread.name == "tensorhaul"]
    support.join_threads(thread for thread in ours if not thread.daemon)


@pytest.fixture
def files(tmp_path):
    tensorhaul.save(ARRAYS, tmp_path, max_shard_size=TOTAL // 3 + 1)
    return sorted(tmp_path.glob("*.safetensors"))


@pytest.fixture
def mount(monkeypatch):
    yield Mount(monkeypatch)
    settle()


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_queue_is_filled_unless_the_cache_is_warm(path, mount, dtype):
    tensorhaul.save(arrays := {"odd": floats(3), "w": floats(50 << 10, 1 << 10)}, path)
    expected = {name: array.astype(dtype or "f4") for name, array in arrays.items()}
    mount.delay = lambda: 0.5 if mount.nbytes < 100 << 20 else 0
    assert_same(tensorhaul.load(path, dtype=dtype), expected)
    assert 32 < mount.deepest <= depth.DEEPEST
    mount.is_cached, mount.deepest = True, 0
    assert_same(tensorhaul.load(path, dtype=dtype), expected)
    assert mount.deepest <= 16


@pytest.mark.parametrize("best", depth._MODES)
def test_the_tuner_finds_the_best_mode_at_a_small_cost(best):
    tuner, lost = depth.DepthTuner(), 0
    for elapsed in np.arange(0, 12, 0.1):
        mode, seconds = tuner.next_stage()
        tuner.record(mode, (100 if mode == best else 20) << 20, min(seconds, 0.1))
        assert elapsed > 1.8 or mode == depth._MODES[0]
        lost += mode != best
    assert tuner.next_stage() == (best, float("inf")) and (best != depth._MODES[0] or lost < 10)


@pytest.mark.heavy
def test_a_load_goes_on_through_changes_of_mode(path, mount, monkeypatch):
    monkeypatch.setattr(depth, "SECONDS_BETWEEN_TRIALS", 0.01)
    monkeypatch.setattr(depth, "SECONDS_OF_A_TRIAL", 0.01)
    tensorhaul.save(arrays := {"w": floats(60 << 10, 1 << 10)}, path)
    counts = []
    assert_same(tensorhaul.load(path, progress=lambda done, total: counts.append(done)), arrays)
    assert counts[-1] == arrays["w"].nbytes and mount.nbytes < counts[-1] + (1 << 20)


def open_all(files, framework="pt"):
    handles = [safe_open(file, framework) for file in files]
    return {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118


@pytest.mark.parametrize("order", ["natural", "sorted", "by file"])
@pytest.mark.parametrize("threads", [1, 4])
def test_a_caller_that_loads_everything_is_read_ahead_of(files, mount, order, threads):
    handles = open_all(files)
    names = {"natural": sorted(NAMES, key=natural), "sorted": sorted(NAMES)}.get(
        order, list(handles)
    )
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        tensors = dict(
            zip(names, pool.map(lambda n: handles[n].get_slice(n)[...], names), strict=True)
        )
    settle()
    assert_same(tensors, {name: ARRAYS[name] for name in names})
    assert mount.on_callers < len(NAMES) / 3 and mount.nbytes < 1.5 * TOTAL
    tensors[names[-1]].zero_()
    assert_same({"": handles[names[-1]].get_tensor(names[-1])}, {"": ARRAYS[names[-1]]})


def natural(name):
    return re.sub(r"\d+", lambda number: number[0].zfill(3), name)


def test_a_look_at_two_tensors_reads_two(files, mount):
    handles = open_all(files)
    for name in NAMES[:2]:
        handles[name].get_tensor(name)
    settle()
    assert mount.nbytes < 2.1 * ARRAYS[NAMES[0]].nbytes


def test_a_rank_that_takes_slices_pays_for_no_whole_tensors(files, mount):
    for name, handle in open_all(files).items():
        index = np.s_[:] if "norm" in name else np.s_[:64]
        assert_same({"": handle.get_slice(name)[index]}, {"": ARRAYS[name][index]})
    settle()
    assert mount.nbytes < 0.33 * TOTAL


def test_what_is_read_ahead_is_bounded_and_goes_with_the_handles(files, mount, monkeypatch):
    monkeypatch.setattr(read_ahead, "WINDOW", 1 << 20)
    before, taken, handles = support.open_files(), 0, open_all(files, "np")
    for name in sorted(NAMES, key=natural)[:30]:
        taken += handles[name].get_tensor(name).nbytes
        settle()
        assert mount.nbytes <= 1.05 * (taken + (1 << 20))
    del handles
    assert support.open_files() <= before


def test_any_order_gives_the_right_tensors(files, mount):
    handles = open_all(files, "np")
    for name in random.Random(0).sample(NAMES * 2, 2 * len(NAMES)):
        assert np.array_equal(handles[name].get_tensor(name), ARRAYS[name])


def test_a_failure_ahead_reaches_only_the_caller_of_that_tensor(files, mount):
    handle = safe_open(files[0], "np")
    *good, last = handle.offset_keys()
    os.truncate(files[0], os.path.getsize(files[0]) - 1)
    assert all(np.array_equal(handle.get_tensor(name), ARRAYS[name]) for name in good)
    with pytest.raises(tensorhaul.safetensors.SafetensorError, match="cut off"):
        handle.get_tensor(last)


def test_views_of_a_cold_file_are_brought_in_behind_the_caller(files, monkeypatch):
    warmed, done = [], threading.Event()

    def populate(pages):
        warmed.append(len(pages))
        if sum(warmed) >= TOTAL:
            done.set()

    monkeypatch.setattr(host_memory, "is_resident", lambda pages: False)
    monkeypatch.setattr(host_memory, "populate", populate)
    handles = open_all(files)
    tensors = {name: handles[name].get_tensor(name) for name in NAMES[:2]}
    assert not warmed
    tensors |= {name: handles[name].get_tensor(name) for name in NAMES[2:]}
    assert done.wait(30) and sum(warmed) == TOTAL
    assert_same(tensors, ARRAYS)
