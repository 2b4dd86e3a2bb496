"""Forks and signal handlers: everything works or raises at once."""

import io
import os
import subprocess
import threading

import numpy as np
import pytest

import tensorhaul

from support import run_python

IN_A_HANDLER = """
    import itertools, signal
    root, name, size = sys.argv[1], sys.argv[2], eval(sys.argv[3])
    version = lambda value: {name: np.full(100, value, "f4") for name in "abc"}
    value_at = lambda source: set(np.concatenate(list(tensorhaul.load(source).values())))
    os.fsync = lambda descriptor: None
    due = [-1]

    def before_each_step(event, arguments):
        if event.startswith(("os.", "open", "fcntl.")):
            due[0] -= 1
            if due[0] == -1:
                signal.raise_signal(signal.SIGTERM)

    signal.alarm(100)
    handler = lambda *_: tensorhaul.save(version(3), other, max_shard_size=size)
    signal.signal(signal.SIGTERM, handler)
    sys.addaudithook(before_each_step)
    for step in itertools.count():
        target, other = f"{root}/{step}/model.safetensors", f"{root}/{step}/{name}.safetensors"
        tensorhaul.save(version(1), target, max_shard_size=400)
        due[0] = step
        tensorhaul.save(version(2), target, max_shard_size=400)
        unsent, due[0] = due[0] >= 0, -1
        if unsent:
            break
        if other == target:
            assert value_at(target) in ({2}, {3}), step
        else:
            assert (value_at(target), value_at(other)) == ({2}, {3}), step
        assert not [name for name in os.listdir(f"{root}/{step}") if name[0] == "."], step
    print(step > 30)
"""


@pytest.mark.parametrize(("name", "size"), [("model", 400), ("model", None), ("preempted", 400)])
def test_a_save_from_a_signal_handler_at_any_step_of_another(tmp_path, name, size):
    assert run_python(IN_A_HANDLER, tmp_path, name, size) == "True"


def test_a_writer_does_not_wait_for_its_own_thread(path):
    def reenter(done, total):
        writer.add("b", np.ones(1))

    with (
        pytest.raises(ValueError, match="interrupted"),
        tensorhaul.Writer(path, progress=reenter) as writer,
    ):
        writer.add("a", np.ones(1))


def test_a_forked_child_works_or_raises_and_leaves_the_parent_alone(tmp_path):
    code = """
        import contextlib, gzip, io, signal
        from tensorhaul.safetensors import SafetensorError, safe_open

        os.chdir(sys.argv[1])
        tensors = {name: np.ones(1 << 18) for name in "abc"}
        tensorhaul.save(tensors, "m.safetensors")
        with gzip.open("m.gz", "wb") as file:
            file.write(tensorhaul.dumps(tensors))
        unzipped = tensorhaul.open(gzip.open("m.gz"))
        in_memory = tensorhaul.open(io.BytesIO(tensorhaul.dumps(tensors)))
        loader = safe_open("m.safetensors", "pt").prefetch()
        with tensorhaul.Writer("out/", max_shard_size=1) as writer:
            for name, array in tensors.items():
                writer.add(name, array)
            if not (child := os.fork()):
                signal.alarm(20)
                add = lambda name: writer.add(name + "2", tensors[name])
                for call in (in_memory.get, unzipped.get, loader.take, add):
                    try:
                        print(call("a").all())
                    except (tensorhaul.Error, SafetensorError) as error:
                        print("fork" in str(error))
                loader.close()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        print(unzipped["b"].all(), len(dict(loader)), len(tensorhaul.load("out")))
    """
    assert run_python(code, tmp_path).split() == ["True"] * 5 + ["3", "3"]


@pytest.mark.parametrize("call", [tensorhaul.load, tensorhaul.stream])
def test_a_pipe_among_files_is_read_in_order(tmp_path, call):
    tensors = {"a": np.arange(6 << 20, dtype="i4"), "rest": np.zeros(6 << 20, "i4")}
    tensorhaul.save(tensors, tmp_path / "a")
    tensorhaul.save({"b": np.ones(4 << 20)}, tmp_path / "b")
    for _ in range(4):
        with subprocess.Popen(["cat", tmp_path / "a"], stdout=subprocess.PIPE) as cat:
            loaded = dict(call([cat.stdout, tmp_path / "b"], select=["a", "b"], io="read"))
        assert np.array_equal(loaded["a"], tensors["a"])


def test_a_stream_from_a_stalled_pipe_can_be_left():
    read, write = os.pipe()
    with open(read, "rb") as pipe, open(write, "wb", buffering=0) as feed:
        feed.write(tensorhaul.dumps({name: np.ones(100) for name in "ab"})[:-100])
        stream = tensorhaul.stream(pipe, max_memory=1600)
        assert next(stream)[0] == "a"
        stream.close()


def test_a_file_object_is_read_by_the_callers_thread(path):
    class Owned(io.BytesIO):
        def readinto(self, out):
            assert threading.current_thread() is threading.main_thread()
            return super().readinto(out)

    data = tensorhaul.dumps({name: np.ones(4 << 20) for name in "ab"})
    tensorhaul.save({"c": np.ones(4 << 20)}, path)
    assert len(tensorhaul.load([path, Owned(data)], io="read")) == 3
    assert len(dict(tensorhaul.stream([path, Owned(data)], max_memory="70MiB"))) == 3
    assert tensorhaul.verify([path, Owned(data)], finite=True)
