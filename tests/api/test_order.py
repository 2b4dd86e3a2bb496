"""Calls that overlap in time or in memory give what they would give one after the other."""

import errno
import io
import json
import os
import threading

import numpy as np
import paddle
import pytest
import torch

import tensorhaul
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul.safetensors.numpy import load_file

from support import content


@pytest.fixture
def slowly():
    """A `progress` that holds a background save until the caller has had time to overtake it."""
    go, caller = threading.Event(), threading.current_thread()
    timer = threading.Timer(0.15, go.set)

    def hold(*_):
        if threading.current_thread() is not caller and not go.is_set():
            timer.start()
            go.wait()

    return hold


def converted_in_place(path):
    tensorhaul.convert(path, path, dtype="float32")
    return tensorhaul.load(path)


def with_new_metadata(path):
    tensorhaul.update_metadata(path, {"k": "v"})
    return tensorhaul.load(path)


def filled(path):
    tensorhaul.load_into(target := {"w": np.zeros(2)}, path)
    return target


READS = {
    "load": tensorhaul.load,
    "open": tensorhaul.open,
    "list": lambda path: tensorhaul.load([path]),
    "stream": lambda path: dict(tensorhaul.stream(path)),
    "load_into": filled,
    "load_state": tensorhaul.load_state,
    "convert": converted_in_place,
    "update_metadata": with_new_metadata,
    "diff": lambda path: {"w": [2] * 2 * tensorhaul.diff(path, {"w": np.full(2, 2.0)}).equal},
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("run/", "run"),
        ("run/", "run/model.safetensors"),
        ("a.safetensors", "link.safetensors"),
        ("run/", "latest.safetensors"),
    ],
)
def test_a_read_waits_for_a_background_save(tmp_path, monkeypatch, slowly, read, target, source):
    monkeypatch.chdir(tmp_path)
    os.symlink("a.safetensors", "link.safetensors")
    os.symlink("run/model.safetensors", "latest.safetensors")
    tensorhaul.save({"w": np.full(2, 1.0)}, target)
    saving = tensorhaul.save({"w": np.full(2, 2.0)}, target, background=True, progress=slowly)
    assert list(READS[read](source)["w"]) == [2, 2]
    saving.result()
    assert list(tensorhaul.load(target)["w"]) == [2, 2]


def test_the_drop_in_waits_too(path, slowly):
    tensorhaul.save({"w": np.ones(1)}, path, background=True, progress=slowly)
    assert load_file(path)["w"] == 1


def test_a_read_of_a_bucket_waits(bucket, slowly):
    url = f"s3://{bucket.name}/run"
    tensorhaul.save({"w": np.ones(1)}, url + "/", background=True, progress=slowly)
    assert tensorhaul.load(url)["w"] == 1


def test_neither_another_file_nor_the_saves_own_callback_waits(tmp_path, path):
    tensorhaul.save({"w": np.zeros(1)}, path)
    tensorhaul.save({"w": np.zeros(1)}, other := tmp_path / "data.safetensors")
    go, seen = threading.Event(), []

    def progress(*_):
        assert go.wait(60)
        seen.append(tensorhaul.load(path)["w"][0])

    saving = tensorhaul.save({"w": np.ones(1)}, path, background=True, progress=progress)
    tensorhaul.load(other)
    go.set()
    assert saving.result() is None and seen[0] == 0


@pytest.fixture
def model(tmp_path):
    tensorhaul.save({"w": np.arange(4, dtype="f4").reshape(2, 2)}, f"{tmp_path}/model/")
    (tmp_path / "model/config.json").write_text('{"model_type": "x"}')
    (tmp_path / "model/vocab.txt").write_text("a")
    return tmp_path / "model"


@pytest.mark.parametrize("more_files", [0, 150])
def test_a_background_conversion_fixes_its_paths(model, monkeypatch, slowly, more_files):
    for number in range(more_files):
        (model / f"z{number}.txt").write_text("z")
    os.mkdir(elsewhere := model.parent / "elsewhere")
    monkeypatch.chdir(model.parent)
    options = {"dtype": "float16", "background": True, "progress": slowly}
    converting = tensorhaul.convert("model/", "out/", **options)
    os.chdir(elsewhere)
    (model / "vocab.txt").write_text("changed")
    converting.result()
    assert not os.listdir() and sorted(os.listdir("../out")) == sorted(os.listdir(model))
    assert (model.parent / "out/vocab.txt").read_text() == "a"


@pytest.mark.parametrize("kind", [bytearray, io.BytesIO])
def test_a_background_conversion_fixes_a_source_in_memory(path, slowly, kind):
    source = kind(tensorhaul.dumps({"a": np.ones(9), "b": np.ones(9)}))
    converting = tensorhaul.convert(source, path, background=True, progress=slowly)
    (source.getbuffer() if kind is io.BytesIO else source)[-72:] = bytes(72)
    converting.result()
    assert tensorhaul.load(path)["b"].all()


@pytest.mark.parametrize("target", ["model", "out"])
@pytest.mark.parametrize("failing", ["config.json", "model.safetensors"])
def test_a_conversion_that_failed_can_be_run_again(model, monkeypatch, target, failing):
    """In place, a second run on the first one's weights would rename them twice."""
    target, reserve = model.parent / target, AtomicFile.reserve

    def full_disk(self, nbytes):
        if (os.path.basename(self.path) == "config.json") == (failing == "config.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(self, nbytes)

    def convert():
        options = {"dtype": "float16", "rename": {"^": "x."}, "overwrite": target == model}
        tensorhaul.convert(model, target, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(AtomicFile, "reserve", full_disk)
        convert()
    assert "dtype" not in (model / "config.json").read_text()
    convert()
    assert list(tensorhaul.load(target)) == ["x.w"]
    assert json.loads((target / "config.json").read_text())["dtype"] == "float16"


@pytest.fixture
def one_at_a_time(monkeypatch):
    """So that small tensors are read in batches of their own, as large ones are."""
    monkeypatch.setattr("tensorhaul._fill.fill._IN_TRANSIT", 1)


def lazy(tensor):
    return tensorhaul.concatenate([tensor])


@pytest.mark.usefixtures("one_at_a_time")
@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("through", [lambda t: t, lazy, lambda t: (lazy(t).T * 1).T])
@pytest.mark.parametrize("fill", [tensorhaul.load_into, lambda t, s: tensorhaul.load_state(s, t)])
def test_a_fill_from_the_targets_own_tensors(framework, through, fill):
    arrays = {str(i): np.full((2, 3), i, "f4") for i in range(5)}
    target = tensorhaul.load(tensorhaul.dumps(arrays), framework)
    fill(target, {str(i): through(target[str((i - 1) % 5)]) for i in range(5)})
    for i in range(5):
        assert content(target[str(i)]) == content(arrays[str((i - 1) % 5)])


@pytest.mark.usefixtures("one_at_a_time")
def test_a_fill_across_frameworks_that_share_memory():
    memory = np.arange(6.0)
    target = {"a": memory[:3], "b": torch.from_numpy(memory[3:])}
    tensorhaul.load_into(target, {"a": memory[:2:-1], "b": memory[:3]})
    assert memory.tolist() == [5, 4, 3, 0, 1, 2]


@pytest.mark.usefixtures("one_at_a_time")
@pytest.mark.parametrize("through", [lambda file: file, lambda file: tensorhaul.open(file).lazy()])
def test_a_fill_from_a_file_in_the_targets_memory(through):
    file = bytearray(tensorhaul.dumps({"a": np.zeros(8), "b": np.ones(8)}))
    a, b = np.frombuffer(file, offset=len(file) - 128).reshape(2, 8)
    tensorhaul.load_into({"b": a, "a": b}, through(file))
    assert a.all() and not b.any()


def test_a_tensor_that_is_made_from_itself_is_not_set_aside(monkeypatch):
    monkeypatch.delattr(tensorhaul.LazyTensor, "read")
    target = {"a": np.ones((2, 2)), "b": np.ones(2)}
    tensorhaul.load_into(target, {name: lazy(tensor).T * 2 for name, tensor in target.items()})
    assert all((tensor == 2).all() for tensor in target.values())


@pytest.mark.parametrize(
    "fill",
    [
        tensorhaul.load_into,
        lambda model, path: tensorhaul.load_into(model.state_dict(), path),
        lambda model, path: tensorhaul.load_state(path, into=model),
        lambda model, path: tensorhaul.load_state(path, into=model.state_dict()),
    ],
)
@pytest.mark.parametrize("libraries", [(torch, paddle), (paddle, torch)])
def test_every_way_of_filling_notices_the_other_layout(path, fill, libraries):
    theirs, own = libraries
    tensorhaul.save(theirs.nn.Linear(4, 4), path)
    with pytest.warns(UserWarning, match=f'convention="{theirs.__name__}"'):
        fill(own.nn.Linear(4, 4), path)


def test_every_way_of_filling_names_quantised_weights(path):
    codes = torch.ones(4, 4).to(torch.float8_e4m3fn)
    tensorhaul.save({"weight": codes, "weight_scale": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="dequantize=True"):
        tensorhaul.load_into(torch.nn.Linear(4, 4), path, strict=False)
    with pytest.raises(ValueError, match="dequantize=True"):
        tensorhaul.load_state(path, into=torch.nn.Linear(4, 4), strict=False)
