"""Saves that go on while their caller does."""

import os
import threading

import numpy as np
import pytest

import tensorhaul
from tensorhaul._storage.local.atomic_file import AtomicFile

from support import assert_same, floats, run_python, scribble


@pytest.fixture
def gate(monkeypatch):
    """Background writes wait until it is set."""
    event, write = threading.Event(), AtomicFile.write

    def held(self, data):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        write(self, data)

    monkeypatch.setattr(AtomicFile, "write", held)
    yield event
    event.set()


@pytest.mark.heavy
@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("options", [{}, {"checksums": True, "max_shard_size": 9, "dtype": "f16"}])
def test_later_changes_never_reach_the_file(tmp_path, gate, framework, options):
    arrays = {"a": floats(3000, 3000), "b": floats(3)}
    tensors = tensorhaul.load(tensorhaul.dumps(arrays), framework)
    tensors["tied"] = tensors["b"]
    gate.set()
    tensorhaul.save(tensors, f"{tmp_path}/now/", dedupe=True, **options)
    gate.clear()
    saving = tensorhaul.save(tensors, f"{tmp_path}/later/", dedupe=True, background=True, **options)
    for tensor in tensors.values():
        scribble(tensor)
    assert not saving.done() and not saving.cancel()
    gate.set()
    assert saving.result() is None
    for file in (tmp_path / "now").iterdir():
        assert file.read_bytes() == (tmp_path / "later" / file.name).read_bytes()


def test_an_iterator_may_refill_its_buffer(path):
    buffer = np.zeros(3)
    pairs = ((str(i), np.add(buffer, 1, out=buffer)) for i in range(3))
    tensorhaul.save(pairs, path, background=True).result()
    assert [array[0] for array in tensorhaul.load(path).values()] == [1, 2, 3]


@pytest.mark.parametrize("background", [True, False])
def test_a_further_save_waits_and_commits_after(path, gate, background):
    first = tensorhaul.save({"a": floats(1)}, path, background=True)
    threading.Timer(0.2, gate.set).start()
    second = tensorhaul.save(new := {"b": floats(2)}, path, background=background)
    assert gate.is_set() and first.result() is None
    assert second is None or second.result() is None
    assert_same(tensorhaul.load(path), new)


def test_a_failure_shows_in_the_future_or_else_at_the_next_save(tmp_path, caplog, monkeypatch):
    def failing():
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda *_: os.close(-1))
            saving = tensorhaul.save({"a": floats(1)}, tmp_path / "m", background=True)
            saving.add_done_callback(lambda _: ended.set())
            assert ended.wait(60)
        ended.clear()
        return saving

    ended = threading.Event()
    assert isinstance(failing().exception(), OSError)
    failing()
    assert caplog.text.count("background save") == 2
    with pytest.warns(RuntimeWarning, match="background save to .*m failed"):
        tensorhaul.save({}, tmp_path / "other")
    with pytest.raises(ValueError, match="reserved"):
        tensorhaul.save({"__metadata__": floats(1)}, tmp_path / "m", background=True)


def test_an_exit_finishes_saves_and_memory_is_reused(tmp_path):
    code = """
        import atexit
        tensors = {"a": np.ones(50 << 20, "u1")}
        save = lambda name: tensorhaul.save(tensors, f"{sys.argv[1]}/{name}", background=True)
        save("first").result()
        print(growth(lambda: [save("again") for _ in range(3)]))
        if not os.fork():
            save("child").result()
            os._exit(0)
        os.wait()
        atexit.register(save, "at exit")
        save("last")
    """
    assert int(run_python(code, tmp_path)) < 20
    for name in ("again", "child", "at exit", "last"):
        assert tensorhaul.load(tmp_path / name)["a"].all()
