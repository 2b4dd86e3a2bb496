"""Brings a model's side files into a conversion's target."""

import contextlib
import os
from collections.abc import Sequence

from tensorhaul._common.text.messages import Advice, listing, printable, warn
from tensorhaul._convert.side_files import SideFile
from tensorhaul._read.pieces import range_pieces
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.folder import LocalFolder, locate
from tensorhaul._storage.local.local_store import anchored
from tensorhaul._write.target import SaveTarget

_MOST_STAGED = 64  # each keeps a file open


class SideCopies:
    """The files are written out of sight before the weights are, and published after them.

    So a full disk or an unreadable file stops a conversion before anything has changed, and a
    config never describes weights that are not there.
    """

    def __init__(self, files: Sequence[SideFile], target: SaveTarget, replaces: bool) -> None:
        self._target = target
        self._replaces = replaces
        self._waiting = sorted(map(_anchored, files), key=lambda file: file.edited is None)
        self._staged: list[tuple[Destination, str]] = []
        self._differing: list[str] = []  # the target's own, which stay
        self._open_files = contextlib.ExitStack()

    def stage(self) -> None:
        while self._waiting and len(self._staged) < _MOST_STAGED:
            file = self._waiting.pop(0)
            if self._is_needed(file):
                self._stage(file)

    def publish(self) -> None:
        while self._staged:
            for destination, name in self._staged:
                destination.publish([name], None)
            self.close()
            self.stage()
        if self._differing:
            warn(
                f"{printable(self._target.name)}: its own {listing(self._differing)} stay, and "
                "differ from the source's; to replace them, pass "
                + Advice("overwrite=True", "--force")
            )

    def close(self) -> None:
        self._staged = []
        self._open_files.close()

    def _is_needed(self, file: SideFile) -> bool:
        _, folder, name = locate(self._target.anchored_inside(file.path))
        if not folder.has(name):
            return True
        with contextlib.closing(folder.open(name)) as old:
            if file.equals(old):
                return False
        if not self._replaces:
            self._differing.append(file.path)
        return self._replaces

    def _stage(self, file: SideFile) -> None:
        name = os.path.basename(file.path)
        keep_open = self._open_files.enter_context
        with contextlib.closing(file.open()) as store:
            destination = keep_open(contextlib.closing(self._target.open_side_file(file.path)))
            sink = keep_open(contextlib.closing(destination.create(name)))
            sink.reserve(store.size or 0)
            for piece in range_pieces(store, 0, store.size or 0):
                sink.write(piece.data)
        destination.finish(0, sink)
        self._staged.append((destination, name))


def _anchored(file: SideFile) -> SideFile:
    """The same file after a `chdir`."""
    if not isinstance(file.folder, LocalFolder):
        return file
    return file._replace(folder=LocalFolder(anchored(file.folder.name)))
