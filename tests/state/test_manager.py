"""A run's steps, on a disk and in a bucket: what is kept, what is restored, and what is left."""

import errno
import json
import math
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul import CheckpointManager, FormatError
from tensorhaul._state.retention import Policy
from tensorhaul._storage.run_folder import LocalRunFolder

from support import run_python


class OnDisk:
    def __init__(self, folder):
        self.root = f"{folder}/"

    def files(self):
        paths = Path(self.root).rglob("*")
        return sorted(str(path.relative_to(self.root)) for path in paths if path.is_file())

    def get(self, name):
        return Path(self.root, name).read_bytes()

    def put(self, name, data):
        Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(self.root, name).write_bytes(data)


class InBucket:
    def __init__(self, bucket):
        self.root, self.files, self.get, self.put = (
            bucket.root,
            bucket.objects,
            bucket.get,
            bucket.put,
        )


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.heavy)])
def place(request, tmp_path):
    if request.param == "disk":
        return OnDisk(tmp_path / "run")
    return InBucket(request.getfixturevalue("bucket"))


def state_at(step):
    return {"a": np.full(100, step, "f4"), "b": np.full(100, step, "f4"), "seen": 1000 * step + 17}


def saved(place, steps, losses=(), **options):
    with CheckpointManager(place.root, **options) as manager:
        for position, step in enumerate(steps):
            metrics = {"loss": losses[position]} if losses else None
            manager.save(step, state_at(step), metrics=metrics)
    return manager


def restored(manager, **options):
    """The step, which the state has to agree with."""
    step = manager.restore(state := state_at(0), **options)
    np.testing.assert_equal(state, state_at(step or 0))
    return step


def damage(place, step, change=lambda data: data[:-1] + b"\x55"):
    name = min(name for name in place.files() if name.startswith(f"step-{step:08d}/model"))
    place.put(name, change(place.get(name)))


@pytest.mark.parametrize("size", [None, 400])
def test_the_last_the_milestones_and_the_best_are_kept_across_restarts(place, size):
    policy = {"keep_last": 2, "keep_every": 4, "keep_best": 1, "monitor": "loss"}
    assert restored(CheckpointManager(place.root)) is None
    saved(place, [1, 2, 3], [math.nan, 0.1, 0.5], max_shard_size=size, **policy)
    manager = saved(place, [4, 5, 6, 7], [0.4, 0.3, math.inf, 0.1], max_shard_size=size, **policy)
    assert (manager.steps(), manager.best_step(), restored(manager)) == ([2, 4, 6, 7], 2, 7)
    assert {name[:13] for name in place.files()} == {f"step-0000000{n}" for n in (2, 4, 6, 7)}
    assert manager.metrics(6) == {"loss": math.inf} and restored(manager, step=4) == 4
    assert tensorhaul.load_state(manager.path(2))["seen"] == 2017
    assert tensorhaul.verify(manager.path(7)).checksummed == 2


@given(
    st.dictionaries(st.integers(0, 40), st.floats(), min_size=1),
    st.integers(1, 4),
    st.none() | st.integers(1, 9),
    st.integers(0, 3),
    st.sampled_from(["min", "max"]),
)
def test_keeping_step_by_step_equals_keeping_at_the_end(scores, last, every, best, mode):
    policy = Policy(keep_last=last, keep_every=every, keep_best=best, monitor="x", mode=mode)
    kept = set()
    for step in sorted(scores):
        kept = policy.kept({*kept, step}, scores)
        assert step in kept
    assert kept == policy.kept(scores, scores)
    numbers = [score for score in scores.values() if not math.isnan(score)]
    if best and numbers:
        assert {"min": min, "max": max}[mode](numbers) in [scores[step] for step in kept]


DAMAGE = {
    "a value": lambda data: data[:-1] + b"\x55",
    "a plain value": lambda data: data.replace(b"3017", b"3018"),
    "a name": lambda data: data.replace(b'"a":{', b'"c":{'),
    "a dtype": lambda data: data.replace(b'"F32"', b'"I32"'),
    "the key of the checksums": lambda data: data.replace(b"l.checksums", b"l.checksumz"),
    "cut off": lambda data: data[:-9],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("change", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("size", [None, 400])
def test_a_damaged_step_is_passed_over(place, change, size):
    saved(place, [2, 3], max_shard_size=size)
    damage(place, 3, change)
    manager = CheckpointManager(place.root)
    assert not tensorhaul.verify(manager.path(3))
    with pytest.warns(RuntimeWarning, match="step 3 is damaged"):
        assert restored(manager) == 2
    state = state_at(0)
    with pytest.raises(FormatError):
        manager.restore(state, step=3)
    np.testing.assert_equal(state, state_at(0))


def test_only_damaged_steps_are_no_fresh_start(place):
    saved(place, [3])
    damage(place, 3)
    with pytest.warns(RuntimeWarning), pytest.raises(FormatError, match="all of its steps"):
        restored(CheckpointManager(place.root))


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_step_stays_and_pushes_out_no_sound_one(place, damaged):
    saved(place, [1, 2], keep_last=2)
    damage(place, damaged)
    with pytest.warns(RuntimeWarning, match=f"step {damaged} is damaged"):
        assert saved(place, [3], keep_last=2).steps() == [1, 2, 3]
    with pytest.warns(RuntimeWarning, match=f"step {damaged} is damaged"):
        assert saved(place, [4, 5], keep_last=2).steps() == [damaged, 4, 5]


def test_a_run_goes_on_below_and_over_its_damaged_steps(place):
    saved(place, [1, 3])
    damage(place, 3)
    with pytest.warns(RuntimeWarning) as caught, CheckpointManager(place.root) as manager:
        assert restored(manager) == 1
        for step in (1, 2, 3, 3):
            manager.save(step, state_at(step))
    assert "damaged step 3 is replaced" in str(caught[-1].message)
    assert restored(CheckpointManager(place.root)) == 3


@pytest.mark.parametrize("step", [2, 3])
def test_saving_below_a_sound_step_says_how_to_roll_back(place, step):
    saved(place, [1, 3])
    manager = CheckpointManager(place.root)
    with pytest.raises(ValueError, match=rf"already has step 3.*`delete` .* from {step} on"):
        manager.save(step, state_at(step))
    manager.delete(3)
    manager.save(step, state_at(step)).result()
    assert manager.steps() == [1, step]


def test_it_clears_its_own_leftovers_and_nothing_else(place):
    theirs = ["notes.txt", "step-7/model.safetensors", "step-00000001/config.json"]
    theirs += ["step-00000005/notes.txt", "checkpoint-9/model.safetensors"]
    ours = ["step-00000008/model-00001-save-0123456789ab.safetensors"]
    ours += ["step-00000009/.tensorhaul-deleting", "step-00000009/model-00002-of-00002.safetensors"]
    for name in theirs + ours:
        place.put(name, b"{}")
    tensorhaul.save_state(state_at(0), f"{place.root}step-00000000/")
    assert saved(place, [1, 2, 3], keep_last=1).steps() == [0, 3]
    steps = [f"step-0000000{step}/model.safetensors" for step in (0, 3)]
    assert place.files() == sorted(theirs + steps)


def test_a_step_that_lost_its_index_is_still_a_step(tmp_path):
    manager = saved(OnDisk(tmp_path), [1, 2], max_shard_size=400)
    os.remove(manager.path(2) + "model.safetensors.index.json")
    assert restored(manager) == 2
    os.remove(manager.path(2) + "model-00002-of-00002.safetensors")
    with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
        assert restored(manager) == 1


@pytest.mark.parametrize("size", [None, 400])
def test_a_kill_at_any_call_leaves_whole_steps(tmp_path, size):
    code = """
        import itertools, warnings
        warnings.simplefilter("error")
        state = lambda step: {name: np.full(100, step, "f4") for name in "ab"}
        options = {"keep_last": 1, "max_shard_size": eval(sys.argv[2]), "background": False}
        os.fsync = lambda descriptor: None
        for limit in itertools.count():
            manager = tensorhaul.CheckpointManager(f"{sys.argv[1]}/{limit}", **options)
            manager.save(1, state(1))
            if (child := os.fork()) == 0:
                calls = itertools.count()
                is_due = lambda event: event.startswith(("os.", "open")) and next(calls) == limit
                sys.addaudithook(lambda event, _: is_due(event) and os._exit(9))
                manager.save(2, state(2))
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            manager = tensorhaul.CheckpointManager(f"{sys.argv[1]}/{limit}", **options)
            for step in manager.steps():
                assert manager.restore(got := state(0), step=step) == got["b"][0]
            manager.save(manager.restore(state(0)) + 2, state(3))
            assert len(os.listdir(f"{sys.argv[1]}/{limit}")) == 1, limit
            if not status:
                break
        print(limit > 20)
    """
    assert run_python(code, tmp_path, size) == "True"


@pytest.mark.parametrize("durable", [True, False])
def test_an_old_step_goes_only_once_the_new_one_is_synced(tmp_path, monkeypatch, durable):
    synced, at_removal = set(), []
    remove = LocalRunFolder.remove
    monkeypatch.setattr(os, "fsync", lambda number: synced.add(os.fstat(number).st_ino))
    monkeypatch.setattr(
        LocalRunFolder, "remove", lambda *given: at_removal.append(set(synced)) or remove(*given)
    )
    saved(OnDisk(tmp_path), [1])
    synced.clear()
    new = Path(saved(OnDisk(tmp_path), [2], keep_last=1, durable=durable).path(2))
    assert {path.stat().st_ino for path in (tmp_path, new, *new.iterdir())} <= at_removal[0]


@pytest.mark.parametrize("call", ["save", "wait", "should_stop", "steps", "restore", "__exit__"])
def test_the_next_call_raises_a_failed_save_once(tmp_path, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = saved(OnDisk(tmp_path), [1], keep_last=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fail)
        manager.save(2, state_at(2)).exception()
    arguments = {"save": (3, {}), "restore": ({},), "__exit__": (None,)}.get(call, ())
    with pytest.raises(OSError, match="No space"):
        getattr(manager, call)(*arguments)
    assert manager.steps() == [1]


def test_a_reader_follows_a_writer_that_deletes(tmp_path):
    place = OnDisk(tmp_path)
    saved(place, [1])
    options = {"keep_last": 1, "durable": False, "max_shard_size": 400}
    writer = threading.Thread(target=saved, args=(place, range(2, 40)), kwargs=options)
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(restored(CheckpointManager(tmp_path)))
    assert seen == sorted(seen)


def test_storage_that_cannot_be_reached_is_no_fresh_start(bucket, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "not mounted")
    for folder in ("s3://no-such-bucket/run", tmp_path / "link" / "run"):
        with pytest.raises(FileNotFoundError):
            CheckpointManager(folder).restore({})
    bucket.fault = lambda request: 403
    with pytest.raises(PermissionError):
        CheckpointManager(bucket.root).restore({})


def test_the_requests_for_the_newest_step_do_not_grow_with_the_steps(bucket):
    def requests(call):
        bucket.requests.clear()
        return call(), len(bucket.requests)

    manager = saved(InBucket(bucket), [100])
    few = requests(lambda: restored(manager))
    for step in range(40):
        bucket.put(f"step-{step:08d}/model.safetensors", b"")
    assert requests(lambda: restored(manager)) == few
    assert requests(manager.steps) == ([*range(40), 100], 2)


def test_unfinished_uploads_are_dropped(bucket):
    for key in ("step-00000004/model.safetensors", "theirs/model.safetensors"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    saved(InBucket(bucket), [1])
    assert bucket.unfinished() == ["theirs/model.safetensors"]


def test_a_stop_signal_sets_a_flag_until_the_block_ends(tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    with CheckpointManager(tmp_path, stop_signals=[signal.SIGUSR1]) as manager:
        assert not manager.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_stop()
    assert signal.getsignal(signal.SIGUSR1) is before


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"keep_last": 0}, "keep_last is a whole number from 1"),
        ({"keep_every": 2.5}, "keep_every"),
        ({"keep_best": 1}, "monitor"),
        ({"mode": "best"}, '"min" or "max"'),
    ],
)
def test_bad_policies(tmp_path, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        CheckpointManager(tmp_path, **options)


def test_bad_calls_change_nothing(tmp_path):
    manager = CheckpointManager(tmp_path / "run")
    with pytest.raises(ValueError, match="step is a whole number"):
        manager.save(-1, state_at(1))
    with pytest.raises(TypeError, match="'loss' is not one number"):
        manager.save(1, state_at(1), metrics={"loss": "0.5"})
    with pytest.raises(FileNotFoundError, match="no step 4"):
        manager.restore({}, step=4)
    assert not os.listdir(tmp_path)
    manager.save(1, (np.ones(2), 5))
    with pytest.raises(TypeError, match="put it in a dict"):
        manager.restore((np.ones(2), 0))


def test_a_run_that_branches_from_a_linked_step_leaves_the_other_run_whole(tmp_path):
    first = saved(OnDisk(tmp_path / "a"), [5], max_shard_size=400)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-00000005").symlink_to(first.path(5))
    assert saved(OnDisk(tmp_path / "b"), [6], keep_last=1).steps() == [6]
    assert restored(first) == 5 and len(os.listdir(first.path(5))) == 3
    (tmp_path / "b/step-00000007").symlink_to(tmp_path / "not mounted")
    with pytest.raises(FileNotFoundError):
        restored(CheckpointManager(tmp_path / "b"))


def test_steps_that_have_all_lost_their_files_are_warned_of(tmp_path):
    manager = saved(OnDisk(tmp_path), [1, 2])
    with pytest.warns(RuntimeWarning, match="is itself a checkpoint"):
        assert restored(CheckpointManager(manager.path(2))) is None
    for file in tmp_path.glob("*/*"):
        file.unlink()
    with pytest.warns(RuntimeWarning, match="2 steps had begun"):
        assert restored(manager) is None


def test_a_shard_of_another_step_is_damage(tmp_path):
    place = OnDisk(tmp_path)
    manager = saved(place, [1, 2], max_shard_size=400)
    shard = "model-00002-of-00002.safetensors"
    place.put(f"step-00000002/{shard}", place.get(f"step-00000001/{shard}"))
    with pytest.warns(RuntimeWarning, match="of different steps"):
        assert restored(manager) == 1


@pytest.mark.parametrize(
    "change", [DAMAGE["cut off"], lambda data: data.replace(b'version\\":1', b'version\\":9')]
)
def test_a_step_that_goes_bad_during_the_run_pushes_out_none(tmp_path, change):
    manager = saved(place := OnDisk(tmp_path), [1, 2, 3], keep_last=2)
    damage(place, 3, change)
    with pytest.warns(RuntimeWarning, match="step 3 .* kept"):
        for step, left in ((4, [2, 3, 4]), (5, [3, 4, 5])):
            manager.save(step, state_at(step))
            assert manager.steps() == left


def test_no_call_takes_a_mixture_of_steps_for_one(tmp_path):
    place = OnDisk(tmp_path)
    path = saved(place, [1, 2], max_shard_size=400).path(2)
    shard = "model-00002-of-00002.safetensors"
    place.put(f"step-00000002/{shard}", place.get(f"step-00000001/{shard}"))
    assert "different steps" in tensorhaul.verify(path).problems[0]
    for call in (tensorhaul.load, tensorhaul.load_state):
        with pytest.raises(FormatError, match="different steps"):
            call(path)


@pytest.mark.parametrize("lost", ["a", "b"])
def test_a_step_whose_index_lost_a_shard_is_damaged(place, lost):
    path = saved(place, [1, 2], max_shard_size=400).path(2)
    name = "step-00000002/model.safetensors.index.json"
    index = json.loads(place.get(name))
    del index["weight_map"][lost]
    place.put(name, json.dumps(index).encode())
    assert not tensorhaul.verify(path)
    with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
        assert restored(CheckpointManager(place.root)) == 1


def test_the_best_step_is_a_sound_one(tmp_path):
    saved(place := OnDisk(tmp_path), [1, 2, 3], losses=[2, 1, 3])
    damage(place, 2)
    with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
        assert CheckpointManager(place.root, monitor="loss").best_step() == 1


def test_a_step_under_another_number_is_warned_of(tmp_path):
    manager = saved(OnDisk(tmp_path), [1])
    os.rename(manager.path(1), manager.path(9))
    with pytest.warns(RuntimeWarning, match="folder of step 9 holds step 1"):
        assert manager.restore(state_at(0)) == 9


def test_a_shard_of_an_earlier_save_of_the_step_is_damage(tmp_path):
    manager = saved(place := OnDisk(tmp_path), [1, 2], max_shard_size=400)
    old = place.get(shard := "step-00000002/model-00002-of-00002.safetensors")
    manager.save(2, state_at(2) | {"b": np.zeros(100, "f4")}).result()
    place.put(shard, old)
    with pytest.warns(RuntimeWarning, match="different steps or saves"):
        assert restored(CheckpointManager(place.root)) == 1


def test_shards_that_a_stray_file_hides_are_kept(tmp_path):
    saved(place := OnDisk(tmp_path), [1])
    saved(place, [2], max_shard_size=400)
    place.put("step-00000002/model.safetensors", place.get("step-00000001/model.safetensors"))
    with pytest.warns(RuntimeWarning, match="hides its shards"):
        assert saved(place, [3], keep_last=1).steps() == [2, 3]
