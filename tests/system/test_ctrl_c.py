"""Wherever Ctrl-C lands, the caller gets it."""

import ast
import gc
import inspect
import itertools
import pathlib
import signal
import sys
import threading
import time

import pytest

import tensorhaul
from tensorhaul._common.runtime import cancellation, threads
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._storage import pending
from tensorhaul._storage.local import disk
from tensorhaul._storage.local.local_store import LocalStore
from tensorhaul.safetensors import safe_open

from support import floats

PACKAGE = pathlib.Path(tensorhaul.__file__).parent
TENSORS = {"a": floats(600, 1000), "b": floats(600, 1000, seed=1), "c": floats(3)}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


def saving(source, target):
    tensorhaul.save(TENSORS, target, max_shard_size="3MB", dtype="f16", durable=False)


def loading(source, target):
    for io in ("map", "read"):
        tensorhaul.load(source, io=io)


def computing(source, target):
    with tensorhaul.open(source) as checkpoint:
        (checkpoint.lazy()["a"].T * 2).read()


def streaming(source, target):
    list(tensorhaul.stream(source, max_memory="5MB"))


def through_the_drop_in(source, target):
    with safe_open(source, "pt") as file:
        file.get_tensor("a")
        file.prefetch()  # which is dropped at once


def interrupted_at_a_new_function(work, seen):
    """Raise where the first function begins that is not in `seen`, as a signal's handler would.

    Gives that function, or None, and whether the caller got the interrupt.
    """
    hit = []

    def profile(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(str(PACKAGE)) or "weakref" in code.co_filename
        is_function = not code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_ours and is_function and code not in seen:
            seen.add(code)
            hit.append(code.co_qualname)
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        return hit[0], True
    finally:
        sys.setprofile(None)
    return next(iter(hit), None), False


@pytest.mark.heavy
@pytest.mark.parametrize("work", [saving, loading, computing, streaming, through_the_drop_in])
def test_an_interrupt_at_the_start_of_any_function(path, tmp_path, work):
    tensorhaul.save(TENSORS, path)
    targets = (f"{tmp_path}/{number}/" for number in itertools.count())
    work(path, next(targets))  # for its imports
    seen = set()
    gc.collect()
    gc.disable()  # or other tests' garbage would be freed in the midst
    try:
        while True:
            function, arrived = interrupted_at_a_new_function(
                lambda: work(path, next(targets)), seen
            )
            if function is None:
                break
            assert arrived, f"an interrupt in {function} was lost"
    finally:
        gc.enable()
    assert len(seen) > 20


def test_no_finalizer_is_written_in_python():
    banned = {"__del__", "finalize", "WeakSet", "WeakKeyDictionary", "WeakValueDictionary"}
    found = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = (getattr(node, field, None) for field in ("name", "attr", "id"))
            if banned.intersection(name for name in names if isinstance(name, str)):
                found.add(file.name)
    assert found == {"interrupts.py"}


@pytest.fixture
def press():
    """Gives what sends Ctrl-C to the main thread, from any thread."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_an_interrupt_while_a_stream_ends(path, monkeypatch, press, how):
    read_into, finish = LocalStore.read_into, threads._Thread.finish
    reading, is_awaited = threading.Event(), threading.Event()

    def read_until_interrupted(store, offset, out):
        if offset > TENSORS["a"].nbytes:
            reading.set()
            assert is_awaited.wait(60)
            time.sleep(0.05)
            press()
            time.sleep(0.05)
        read_into(store, offset, out)

    tensorhaul.save(dict.fromkeys("ab", TENSORS["a"]), path, dedupe=False)
    monkeypatch.setattr(LocalStore, "read_into", read_until_interrupted)
    stream = tensorhaul.stream(path, max_memory="5MB", io="read")
    next(stream)
    assert reading.wait(60)
    monkeypatch.setattr(threads._Thread, "finish", lambda *a: is_awaited.set() or finish(*a))
    with pytest.raises(KeyboardInterrupt):
        if how == "closed":
            stream.close()
        del stream
        for _ in range(3):  # Python looks for a pending exception in loops
            pass


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_goes_before_a_helpers_error(interrupt):
    caller_is_at_work = threading.Event()

    def work(_):
        if threads.is_helper():
            assert caller_is_at_work.wait(60)
            raise OSError("earlier")
        caller_is_at_work.set()
        try:
            cancellation.sleep(60)
        except cancellation.Cancelled:
            raise interrupt from None

    with pytest.raises(interrupt):
        threads.for_each([0, 1], lambda: work, 2)


def test_an_interrupt_is_not_taken_for_a_lack_of_threads(monkeypatch):
    def start(_):
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()  # as `Condition.wait` does when it is cut short

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start)
        cancellation.detached(int)


def test_an_interrupt_goes_before_the_loss_of_the_group():
    class Lost:
        index, size, vote_device = 0, 2, None

        def placed(self, data, device):
            return data

        def all_gather(self, mine):
            raise RuntimeError("Connection closed by peer")

    with pytest.raises(KeyboardInterrupt), Coordinator(Lost()).together():
        raise KeyboardInterrupt


def test_an_interrupt_of_a_background_save_that_has_no_thread(path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def interrupt(done, total):
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(pending, "announce", lambda saving: None)  # or later saves would warn
    with pytest.raises(KeyboardInterrupt):
        tensorhaul.save(TENSORS, path, background=True, progress=interrupt)


def test_ctrl_c_as_a_folder_is_unlocked_leaves_it_unlocked(tmp_path, monkeypatch):
    unlock = disk._unlock

    def interrupted(descriptor):
        monkeypatch.setattr(disk, "_unlock", unlock)
        raise KeyboardInterrupt

    monkeypatch.setattr(disk, "_unlock", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught, disk.locked_folder(str(tmp_path)):
        pass
    assert caught.tb is not None and disk.hold_folder(str(tmp_path)) is not None
