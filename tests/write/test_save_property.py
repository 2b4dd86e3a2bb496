"""Whatever the target, what lay there, the options and the one call that fails: nothing is lost."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul

CALLS = [
    *((os, name) for name in ("open", "close", "dup", "write", "pread", "lseek", "fsync")),
    *((os, name) for name in ("stat", "lstat", "fstat", "listdir", "scandir", "readlink")),
    *((os, name) for name in ("link", "replace", "unlink", "mkdir", "rmdir", "fchmod")),
    (fcntl, "flock"),
]
STEMS = [
    *("model", "model.fp16", "model.v1.5", "diffusion_pytorch_model.ema", "llama-3.1", "w"),
    *("llama3:8b", "C:", " padded ", "a\\b", "line\nbreak", "tab\t", "\udcff", "é模型", "", "."),
    *(".hidden", "-rf", "a*[b]?", "x.index", "x.json", "m-00001-of-00002", "n" * 226, "n" * 240),
]
FILES = [f"{stem}.safetensors" for stem in STEMS]
FILES += ["M.SafeTensors", "plain", "w.json", "w.index.json", "m.pdparams"]
FOLDERS = ["", ".", "sub/", "sub/..", "x.json/", "x.safetensors/"]
# Ways to the folder runs/best. The lexical reading of the last two is the decoy, ./best.
WAYS = ["runs/best", "{root}/runs/best", "runs//./best", "link", "latest/../best", "hop/../best"]
SIZES = [None, 800, 1200, 10**6]


def version(value):
    tensors = {name: np.full(100, value, "f4") for name in "abcdef"}
    return tensors | {"tie": tensors["a"]}


def value_at(target):
    try:
        loaded = tensorhaul.load(target)
    except OSError as error:
        assert error.errno in (errno.ENOENT, errno.ENAMETOOLONG), error
        return None
    assert list(loaded) == [*"abcdef", "tie"]
    (value,) = np.unique(list(loaded.values()))
    return value


def files_under(root):
    paths = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return {path: path.read_bytes() for path in paths if path.exists()}


def lay_out(root, in_folder):
    """Make the ways, and the files that must stay."""
    for folder in ("runs/best/sub", "runs/step", "best"):
        os.makedirs(folder)
    for link, to in {"link": "runs/best", "latest": "runs/step", "hop": "latest"}.items():
        os.symlink(to, link)
    tensorhaul.save(version(9), "best", max_shard_size=800)
    tensorhaul.save(version(9), "runs/best/model.bf16.safetensors", max_shard_size=800)
    Path("runs/best/config.json").write_text("{}")
    os.symlink("loop", "runs/best/loop")
    if not in_folder:
        tensorhaul.save(version(9), "runs/best/other.safetensors", max_shard_size=800)
    return files_under(root)


def lay_old(kind, target, size):
    """Make what lies there before."""
    if kind == "link" and target.endswith(".safetensors"):
        tensorhaul.save(version(1), "elsewhere.safetensors")
        os.symlink(os.path.abspath("elsewhere.safetensors"), target)
        return
    before = set(files_under("runs"))
    tensorhaul.save(version(1), target, max_shard_size=size)
    for index in set(files_under("runs")) - before:
        if index.suffix == ".json" and index.read_bytes().startswith(b"{\n"):
            if kind == "released":
                shard = next(iter(json.loads(index.read_text())["weight_map"].values()))
                single = shard.rpartition("-00001-of-")[0] + ".safetensors"
                index.rename(index.with_name(single + ".index.json"))
            elif kind == "damaged":
                index.write_text("{")


@contextlib.contextmanager
def failing(step, error):
    """Make one system call fail, and count them all."""
    steps = itertools.count()

    def guarded(name, real):
        def call(*arguments, **options):
            if next(steps) != step:
                return real(*arguments, **options)
            if name == "close":
                real(*arguments)
            raise OSError(error, os.strerror(error))

        return call

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(os, "fsync", lambda _: None))  # for speed
        for module, name in CALLS:
            patches.enter_context(
                mock.patch.object(module, name, guarded(name, getattr(module, name)))
            )
        yield steps


def attempt(name, way, old, old_size, options, lazily, step, error):
    """Give the number of system calls that the save made."""
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        target = os.path.join(way.format(root=root), name)
        others = lay_out(root, name in FOLDERS)
        if not name.lower().endswith(".safetensors") and name not in FOLDERS:
            old_size = options["max_shard_size"]  # which decides whether it is a folder
        if name.endswith(".pdparams"):
            old_size, options = None, {"durable": options["durable"]}
        if old is not None:
            with contextlib.suppress(OSError):  # the name may be too long
                lay_old(old, target, old_size)
        try:
            before = value_at(target) if old is not None or name not in FOLDERS else None
        except tensorhaul.FormatError:
            before = "damaged"
        tensors = iter(version(2).items()) if lazily else version(2)
        returned = False
        with failing(step, error) as steps, contextlib.suppress(OSError):
            tensorhaul.save(tensors, target, **options)
            returned = True
        calls = next(steps)

        assert returned or step < calls or len(name) > 220
        assert others.items() <= files_under(root).items()
        if returned:
            assert value_at(target) == 2 and tensorhaul.verify(target)
        elif before == "damaged":
            with contextlib.suppress(tensorhaul.FormatError):
                assert value_at(target) == 2
        else:
            # An empty folder's load takes the variant that lies there.
            assert value_at(target) in ((before, 2) if before else (None, 9, 2))
        if len(name) < 220:
            tensorhaul.save(version(3), target, **options)
            assert value_at(target) == 3 and others.items() <= files_under(root).items()
            assert not list(Path(root).rglob(".tensorhaul-*"))
        return calls


@given(
    st.sampled_from(FILES + FOLDERS),
    st.sampled_from(WAYS),
    st.sampled_from([None, "ours", "released", "damaged", "link"]),
    st.sampled_from(SIZES),
    st.fixed_dictionaries(
        {
            "max_shard_size": st.sampled_from(SIZES),
            "dedupe": st.booleans(),
            "checksums": st.booleans(),
            "durable": st.sampled_from([None, False, True]),
        }
    ),
    st.booleans(),
    st.randoms(use_true_random=True),
    st.sampled_from([errno.EIO, errno.ENOSPC, errno.EACCES, errno.EMFILE]),
)
def test_the_target_is_old_or_new_and_all_else_stays(
    name, way, old, old_size, options, lazily, random, error
):
    case = name, way, old, old_size, options, lazily
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        calls = attempt(*case, 1 << 30, error)
        attempt(*case, random.randrange(calls), error)
