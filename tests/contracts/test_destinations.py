"""One contract for every destination."""

import contextlib
import io
import json
import os

import pytest

from tensorhaul._storage.destination import FileDestination, StreamDestination
from tensorhaul._storage.folder_destination import FolderDestination
from tensorhaul._write.replaced import ShardedFiles

SINGLE = "model.safetensors"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
NAMES = {"file": [SINGLE], "folder": [SINGLE], "shards": SHARDS, "loose files": ["a", "b"]}


def index(names):
    return json.dumps({"weight_map": dict(zip("ab", names, strict=True))}).encode()


class Place:
    def __init__(self, kind, folder):
        self.kind, self.folder, self.names = kind, folder, NAMES[kind]

    def open(self, overwrite=True):
        folder = str(self.folder)
        if self.kind == "file":
            return FileDestination(os.path.join(folder, SINGLE), SINGLE, overwrite, None)
        old = None if self.kind == "loose files" else ShardedFiles(SINGLE)
        return FolderDestination(folder, folder, old, overwrite, None)

    def content(self, version):
        files = {name: f"{name} of version {version}".encode() for name in self.names}
        return files | ({f"{SINGLE}.index.json": index(SHARDS)} if self.kind == "shards" else {})

    @contextlib.contextmanager
    def written(self, version, overwrite=True):
        """Gives what publishes it."""
        with contextlib.ExitStack() as cleanup:
            destination = cleanup.enter_context(contextlib.closing(self.open(overwrite)))
            for number, name in enumerate(self.names):
                file = cleanup.enter_context(contextlib.closing(destination.create(name)))
                file.write(memoryview(self.content(version)[name]))
                destination.finish(number, file)
            yield lambda: destination.publish(self.names, index if self.kind == "shards" else None)

    def seen(self, pattern="*"):
        return {path.name: path.is_dir() or path.read_bytes() for path in self.folder.glob(pattern)}


@pytest.fixture(params=NAMES)
def place(request, tmp_path, system):
    return Place(request.param, tmp_path / "made")


def test_nothing_shows_before_it_is_published(place):
    for version in (1, 2):
        before = place.seen()
        with place.written(version) as publish:
            assert place.seen("[!.]*") == before
            publish()
        assert place.seen() == place.content(version)


def test_closing_without_publishing_leaves_what_was_there(place):
    with place.written(1) as publish:
        publish()
    with place.written(2):
        pass
    assert place.seen() == place.content(1)


def test_without_overwrite_a_rival_wins_early_or_late(place):
    with place.written(1, overwrite=False) as late:
        with place.written(2) as publish:
            publish()
        with pytest.raises(FileExistsError):
            late()
    with pytest.raises(FileExistsError), place.written(3, overwrite=False):
        pass
    assert place.seen() == place.content(2)


def test_scratch_reads_back_and_leaves_nothing(place):
    for destination in (place.open(), StreamDestination(io.BytesIO())):
        with contextlib.closing(destination), contextlib.closing(destination.scratch()) as file:
            file.seek(64)
            file.write(memoryview(b"data"))
            assert file.store().read(64, 4) == b"data"
    assert place.seen() == {}


def test_a_stream_is_flushed_and_left_open():
    destination = StreamDestination(buffered := io.BufferedWriter(raw := io.BytesIO()))
    with contextlib.closing(destination), contextlib.closing(destination.create(None)) as file:
        file.write(memoryview(b"data"))
        destination.finish(0, file)
        destination.publish([""], None)
    assert (raw.getvalue(), buffered.closed) == (b"data", False)
