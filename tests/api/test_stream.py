import gc
import threading

import pytest
from test_load import DATA

import tensorhaul
from tensorhaul._read.executor import LocalExecutor

import support
from support import assert_same, floats, piped

ARRAYS = {
    f"t{i}": floats(size << 8, seed=i) for i, size in enumerate([300] * 9 + [4000, 1, 0, 300])
}


@pytest.fixture
def saved(tmp_path):
    tensorhaul.save(ARRAYS, tmp_path, max_shard_size="1MB")
    return tmp_path


def test_what_it_yields_stays_right(saved, framework, io):
    assert_same(dict(tensorhaul.stream(saved, framework, io=io, max_memory="1MiB")), ARRAYS)


def test_it_reads_ahead_within_the_budget(saved, monkeypatch):
    prepared, prepare = [], LocalExecutor.prepare

    def counted(self, wants):
        prepared.extend(want.produced for want in wants)
        return prepare(self, wants)

    monkeypatch.setattr(LocalExecutor, "prepare", counted)
    ahead = [
        prepared[i + 1 :] for i, _ in enumerate(tensorhaul.stream(saved, max_memory="1300KiB"))
    ]
    assert max(map(sum, ahead)) <= 1300 << 10 and max(map(len, ahead)) == 3


@pytest.mark.parametrize("taken", [0, 1])
def test_abandoning_it_frees_everything(saved, taken):
    files_before, threads_before = support.open_files(), set(threading.enumerate())
    stream = tensorhaul.stream(saved, max_memory="1MiB")
    kept = dict(next(stream) for _ in range(taken))
    gc.disable()
    try:
        del stream
        assert support.open_files() <= files_before
        assert set(threading.enumerate()) <= threads_before
    finally:
        gc.enable()
    assert_same(kept, dict(list(ARRAYS.items())[:taken]))


def test_an_unfinished_stream_lets_the_process_exit(saved):
    code = "stream = tensorhaul.stream(sys.argv[1], max_memory='1MiB')\nprint(next(stream)[0])"
    assert support.run_python(code, saved) == "t0"


def test_errors_come_at_the_call(saved):
    with pytest.raises(KeyError):
        tensorhaul.stream(saved, select="no")
    with pytest.raises(ValueError, match="max_memory"):
        tensorhaul.stream(saved, max_memory="lots")


def test_pipes_in_any_order():
    for data in (DATA, tensorhaul.dumps(tensorhaul.load(DATA))):
        with piped(data) as pipe:
            assert_same(dict(tensorhaul.stream(pipe, max_memory=100)), tensorhaul.load(data))
