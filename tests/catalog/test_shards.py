"""Sharded checkpoints: reading, writing and replacing them."""

import errno
import itertools
import json
import os
import shutil
import stat
import threading

import pytest

import tensorhaul
from tensorhaul import FormatError

from support import FIND_SUPPORT, assert_same, floats, run_python, sample

INDEX = "model.safetensors.index.json"
ARRAYS = {
    "z": floats(100),
    "y": sample("U8", (3,)),
    "big": floats(500),
    "b": floats(60),
    "a": floats(40),
}
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]


@pytest.fixture
def folder(tmp_path):
    tensorhaul.save(ARRAYS, tmp_path / "out", max_shard_size=500, metadata={"format": "pt"})
    return tmp_path / "out"


def edit(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {k: v for k, v in (index["weight_map"] | changes).items() if v is not ...}
    (folder / INDEX).write_text(json.dumps(index))


def test_layout(folder):
    assert sorted(os.listdir(folder)) == [*SHARDS, INDEX]
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 2803},
        "weight_map": {name: SHARDS[i] for name, i in zip(ARRAYS, [0, 0, 1, 2, 2], strict=True)},
    }


def test_every_way_to_name_it(folder, io, framework):
    files = [folder / shard for shard in SHARDS]
    for source in (
        folder,
        folder / INDEX,
        folder / "model.safetensors",
        files,
        [f.read_bytes() for f in files],
    ):
        assert_same(tensorhaul.load(source, framework, io=io), ARRAYS)
    (folder / INDEX).unlink()
    with tensorhaul.open(folder, framework, io=io) as checkpoint:
        assert_same(dict(checkpoint), ARRAYS)
        assert (checkpoint.metadata, checkpoint.info["big"].file) == (
            {"format": "pt"},
            str(files[1]),
        )


def test_a_hub_cache(folder, tmp_path):
    root = tmp_path / "models--org--name"
    snapshot = root / "snapshots" / "abc123"
    for made in (snapshot, root / "blobs", root / "refs"):
        made.mkdir(parents=True)
    (root / "refs" / "main").write_text("abc123")
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, root / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    blobs = {blob: blob.read_bytes() for blob in (root / "blobs").iterdir()}
    for source in (root, snapshot, snapshot / INDEX):
        assert_same(tensorhaul.load(source), ARRAYS)
    tensorhaul.save(ARRAYS, snapshot, max_shard_size=500, dtype="f16")
    assert tensorhaul.load(root)["a"].dtype == "f2"
    assert {blob: blob.read_bytes() for blob in (root / "blobs").iterdir()} == blobs


def test_only_needed_shards_are_opened(folder):
    (folder / SHARDS[1]).unlink()
    assert list(tensorhaul.load(folder, select=["a", "z"])) == ["z", "a"]
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match=f"shard.*missing.*{SHARDS[1]}"):
            tensorhaul.open(folder)
        (folder / INDEX).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"ghost": SHARDS[0]}, "'ghost' in .* no such tensor"),
        ({"a": SHARDS[0]}, "disagrees"),
        ({"a": 3}, "not a file name"),
        *(
            ({"a": bad}, "inside its folder")
            for bad in ("../x", "/etc/x", "C:\\x", "a/../../x", "", "s3://b/x", "a\0")
        ),
    ],
)
def test_bad_indexes(folder, changes, phrase):
    edit(folder, **changes)
    with pytest.raises(FormatError, match=f"{INDEX}.*{phrase}"):
        tensorhaul.load(folder)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('{"weight_map": {\n"a": "x" "b": "y"}}', "line 2"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "'a' twice"),
        ('{"model_type": "gpt2"}', "weight_map"),
        ("<html>404</html>", "HTML"),
        ("", "empty"),
    ],
)
def test_unreadable_indexes(folder, text, phrase):
    (folder / INDEX).write_text(text)
    with pytest.raises(FormatError, match=phrase):
        tensorhaul.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_from_windows_or_an_editor(folder, encoding):
    (folder / "sub").mkdir()
    (folder / SHARDS[2]).rename(folder / "sub" / "last.safetensors")
    edit(folder, a="sub\\last.safetensors", b=".\\sub/last.safetensors ")
    text = json.dumps(
        {"weight_map": json.loads((folder / INDEX).read_text())["weight_map"]}, indent="\t"
    )
    (folder / INDEX).write_text(text, encoding, newline="\r\n")
    assert_same(tensorhaul.load(folder), ARRAYS)


def test_a_name_in_two_files(folder):
    tensorhaul.save({"a": floats(1)}, other := folder / "other.safetensors")
    with pytest.raises(FormatError, match=f"'a' is in both .*{SHARDS[2]} and .*other"):
        tensorhaul.load([folder / SHARDS[2], other])
    with pytest.raises(FormatError, match=f"several checkpoints: '{INDEX}', 'other.safetensors'"):
        tensorhaul.load(folder)


def test_nothing_to_load(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"No checkpoint.*config\.json"):
        tensorhaul.load(tmp_path)
    with pytest.raises(ValueError, match="empty"):
        tensorhaul.load([])


def test_which_targets_are_folders(tmp_path):
    tensorhaul.save(ARRAYS, f"{tmp_path}/slash/")
    tensorhaul.save(ARRAYS, tmp_path / "roomy", max_shard_size="1.5 GiB")
    tensorhaul.save(ARRAYS, tmp_path / "stem" / "w.safetensors", max_shard_size="2.5KB")
    assert os.listdir(tmp_path / "slash") == os.listdir(tmp_path / "roomy") == ["model.safetensors"]
    assert sorted(os.listdir(tmp_path / "stem"))[1:] == [
        "w-00002-of-00002.safetensors",
        "w.safetensors.index.json",
    ]
    for size, error in (("big", ValueError), (0, ValueError), ([], TypeError)):
        with pytest.raises(error, match="max_shard_size"):
            tensorhaul.save(ARRAYS, tmp_path / "bad", max_shard_size=size)
    assert not (tmp_path / "bad").exists()


def test_stale_files_go_and_others_stay(folder, system):
    (folder / "config.json").write_text("{}")
    for file in folder.glob("*.safetensors"):
        file.chmod(0o640)
    (folder / INDEX).chmod(0o640)
    for size, count in ((500, 4), (2500, 3), (None, 1), (1, 6)):
        with pytest.raises(FileExistsError):
            tensorhaul.save(ARRAYS, folder, max_shard_size=size, overwrite=False)
        tensorhaul.save(ARRAYS, folder, max_shard_size=size)
        assert len(os.listdir(folder)) == count + 1 and (folder / "config.json").exists()
        assert {stat.S_IMODE(f.stat().st_mode) for f in folder.glob("*.safetensors")} == {0o640}
        assert_same(tensorhaul.load(folder), ARRAYS)


def test_resharding_in_place(folder):
    with tensorhaul.open(folder) as checkpoint:
        tensorhaul.save(checkpoint, folder, max_shard_size=410)
        assert_same(dict(checkpoint), ARRAYS)
    assert_same(tensorhaul.load(folder), ARRAYS)


FAULTS = """
    import errno, itertools, shutil
    import safetensors.numpy, json
    from tensorhaul._storage.local import atomic_file

    root, fault, sizes, links = sys.argv[1], sys.argv[2], eval(sys.argv[3]), eval(sys.argv[4])
    scale = 1
    if block := int(sys.argv[5]):
        from support import direct
        direct.force(block=block)
        scale = block // 128
        sizes = [size and size * scale for size in sizes]
    version = lambda v: {name: np.full(100 * scale, v, "f4") for name in "abcdef"}
    if not links:
        def refuse(*arguments, **options):
            raise OSError(errno.EPERM, "no hard links here")
        os.link, atomic_file._O_TMPFILE = refuse, 0

    def save_until(step, folder):
        steps = itertools.count()
        def guarded(real):
            def call(*arguments, **options):
                if next(steps) == step:
                    if fault == "kill":
                        os._exit(9)
                    raise OSError(errno.ENOSPC, "full") if fault == "error" else KeyboardInterrupt
                return real(*arguments, **options)
            return call
        for name in ("write", "pwritev", "fsync", "link", "replace", "unlink", "mkdir", "rmdir"):
            setattr(os, name, guarded(getattr(os, name)))
        try:
            tensorhaul.save(version(2), folder, max_shard_size=sizes[1])
        except (OSError, KeyboardInterrupt):
            os._exit(9)
        os._exit(0 if next(steps) <= step else 8)

    def as_transformers_reads(folder):
        files = ["model.safetensors"]
        if not os.path.exists(folder + files[0]):
            files = set(json.load(open(folder + files[0] + ".index.json"))["weight_map"].values())
        return {k: v for f in files for k, v in safetensors.numpy.load_file(folder + f).items()}

    os.fsync = lambda descriptor: None  # only the order of the steps matters here
    seen = []
    for step in itertools.count():
        tensorhaul.save(version(1), folder := f"{root}/{step}/", max_shard_size=sizes[0])
        clean = sorted(os.listdir(folder))
        if (child := os.fork()) == 0:
            save_until(step, folder)
        status = os.waitpid(child, 0)[1]
        values = set()
        for loaded in (tensorhaul.load(folder), as_transformers_reads(folder)):
            assert sorted(loaded) == list("abcdef")
            values |= {float(x) for array in loaded.values() for x in np.unique(array)}
        assert len(values) == 1, (step, values)
        # A fault in a step that was not needed lets the save finish.
        seen += [values.pop()] if os.waitstatus_to_exitcode(status) != 8 else []
        tensorhaul.save(version(3), folder, max_shard_size=sizes[0])
        assert sorted(os.listdir(folder)) == clean, (step, os.listdir(folder))
        if status == 0:
            break
    print(seen == sorted(seen), seen[0], seen[-1], step > 5)
"""


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("sizes", [(800, 800), (800, 1200), (None, 800), (800, None), (None, None)])
@pytest.mark.parametrize("fault", ["kill", "error", "interrupt"])
def test_a_fault_at_any_step_leaves_one_whole_version(tmp_path, fault, sizes, links):
    assert run_python(FAULTS, tmp_path, fault, sizes, links, 0) == "True 1.0 2.0 True"


@pytest.mark.parametrize(
    ("sizes", "block"), [((800, 1200), 4096), ((None, None), 512), ((None, 800), 65536)]
)
@pytest.mark.parametrize("fault", ["kill", "error", "interrupt"])
def test_the_same_faults_in_direct_writes(tmp_path, fault, sizes, block):
    arguments = tmp_path, fault, sizes, True, block
    assert run_python(FAULTS, *arguments, env=os.environ | FIND_SUPPORT) == "True 1.0 2.0 True"


@pytest.mark.heavy
def test_readers_and_two_writers_at_once(tmp_path):
    def write(value):
        for number in range(40):
            tensors = {name: floats(100, seed=value + number) for name in "abcdef"}
            size = [800, 800, 1200, None][number % 4]
            tensorhaul.save(tensors, tmp_path, max_shard_size=size, durable=False)

    write(0)
    writers = [threading.Thread(target=write, args=(value,)) for value in (100, 200)]
    for writer in writers:
        writer.start()
    try:
        while any(writer.is_alive() for writer in writers):
            loaded = tensorhaul.load(tmp_path)
            assert len(loaded) == 6 and len({array.tobytes() for array in loaded.values()}) == 1
    finally:
        for writer in writers:
            writer.join()
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_more_shards_than_descriptors(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        tensors = {str(i): np.full(3, i) for i in range(300)}
        tensorhaul.save(iter(tensors.items()), sys.argv[1], max_shard_size=1)
        for io in ("map", "direct"):
            print(sum(array[0] for array in tensorhaul.load(sys.argv[1], io=io).values()))
        checkpoint = tensorhaul.open(sys.argv[1])
        tensorhaul.save(tensors, sys.argv[1], max_shard_size=1, durable=False)
        try:
            checkpoint["7"]
        except tensorhaul.FormatError as error:
            print("replaced" in str(error))
    """
    assert run_python(code, tmp_path).split() == ["44850", "44850", "True"]


def test_a_folder_of_links_leaves_their_targets_alone(folder, tmp_path):
    shutil.copytree(folder, links := tmp_path / "links", copy_function=os.symlink)
    tensorhaul.save({"x": floats(9), "y": floats(9)}, links, max_shard_size=1)
    assert_same(tensorhaul.load(folder), ARRAYS)
    assert list(tensorhaul.load(links)) == ["x", "y"]


def test_a_file_replaces_the_shards_of_its_name(folder):
    with pytest.raises(FileExistsError):
        tensorhaul.save(ARRAYS, folder / "model.safetensors", overwrite=False)
    tensorhaul.save(ARRAYS, folder / "model.safetensors")
    assert os.listdir(folder) == ["model.safetensors"]


@pytest.mark.parametrize("count", [2, 3])
def test_shards_numbered_from_zero(tmp_path, count):
    for number in range(count):
        tensorhaul.save(
            {str(number): floats(1)}, tmp_path / f"model-0000{number}-of-00002.safetensors"
        )
    assert len(tensorhaul.load(tmp_path)) == count


def test_a_hand_edited_index(folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text.replace('"total_size"', '"loss": NaN, "total_size"'))
    assert_same(tensorhaul.load(folder), ARRAYS)
    (folder / INDEX).write_text(f"// edited\n{text}")
    with pytest.raises(FormatError, match=r"not valid JSON.*line 1, column 1"):
        tensorhaul.load(folder)


@pytest.mark.heavy
@pytest.mark.parametrize("lazily", [False, True])
def test_an_index_that_readers_would_refuse_is_not_written(folder, lazily):
    tensors = dict.fromkeys((f"{'n' * 1_000_000}{i}" for i in range(101)), floats(1))
    with pytest.raises(ValueError, match="readers take up to"):
        tensorhaul.save(iter(tensors.items()) if lazily else tensors, folder, max_shard_size=40)
    assert sorted(os.listdir(folder)) == [*SHARDS, INDEX]
    assert_same(tensorhaul.load(folder), ARRAYS)


@pytest.mark.heavy
def test_shards_written_at_once_equal_those_written_in_turn(tmp_path, framework):
    source = tensorhaul.dumps({str(i): floats(1 << 20, seed=i) for i in range(6)})
    tensors, threads = tensorhaul.load(source, framework), set()
    options = {"max_shard_size": "9MB", "progress": lambda *_: threads.add(threading.get_ident())}
    tensorhaul.save(tensors, tmp_path / "a", **options)
    tensorhaul.save(iter(tensors.items()), tmp_path / "b", **options)
    contents = [{f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in "ab"]
    assert contents[0] == contents[1] and threads == {threading.get_ident()}


@pytest.mark.parametrize("allowed", [0, 3, 7])
def test_a_full_disk_under_any_of_the_writers_keeps_the_old_shards(folder, monkeypatch, allowed):
    write, calls = os.write, itertools.count()

    def fill_up(descriptor, data):
        if next(calls) >= allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*model"):
        patch.setattr(os, "write", fill_up)
        tensorhaul.save({str(i): floats(1 << 20) for i in range(8)}, folder, max_shard_size="9MB")
    assert sorted(os.listdir(folder)) == [*SHARDS, INDEX]
    assert_same(tensorhaul.load(folder), ARRAYS)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("form", ["{:05d}-of-000003", "{:06d}-of-000003"])
def test_shards_with_padded_numbers_and_no_index(form, first, tmp_path):
    files = [tmp_path / f"model-{form.format(first + i)}.safetensors" for i in range(3)]
    for file, name in zip(files, "abc", strict=True):
        file.write_bytes(tensorhaul.dumps({name: floats(1)}))
    assert list(tensorhaul.load(tmp_path)) == ["a", "b", "c"]
    files[1].unlink()
    with pytest.raises(FileNotFoundError, match=files[1].name):
        tensorhaul.load(tmp_path)
