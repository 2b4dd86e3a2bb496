"""A folder with one file for each tensor, as Paddle stores single variables."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from tensorhaul._engine import write
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import Meter
from tensorhaul._output.intake import Alias
from tensorhaul._output.target import Target
from tensorhaul._storage import commit, disk
from tensorhaul._text import quote

_PREFIX = ".tensorhaul-variables-"


def check_name(name: str, format: Any) -> None:
    if not re.fullmatch(r"[^./\\:\0][^/\\:\0]{0,200}", name) or not format.is_variable(name):
        raise ValueError(f"{quote(name)} cannot be a variable's file name; save one combined file")


class Variables:
    """All files are written before the first is renamed into place, and an error undoes that.

    The layout has no one name to switch, so a kill between two renames leaves a mix.
    """

    def __init__(self, target: Target, meter: Meter) -> None:
        self._target, self._folder, self._meter = target, target.name, meter
        self._names: list[str] = []
        self._staging = ""
        self._alive: object = None  # tells other saves that the staging folder is in use
        self._durable = target.durable

    def add(self, item: Outgoing | Alias) -> None:
        assert isinstance(item, Outgoing)
        final = os.path.join(self._folder, item.name)
        if os.path.lexists(final):
            if not self._target.overwrite:
                raise disk.exists_error(final)
            self._durable = self._durable is not False
        staged = os.path.join(self._staging or self._stage(), item.name)
        draft = commit.Draft(staged, durable=bool(self._durable), shown=final)
        with contextlib.closing(draft):
            with contextlib.suppress(FileNotFoundError):
                draft.take_access(os.stat(final))
            write.fill(self._target.module.layout([item], None), [item], draft, self._meter)
            draft.commit()
        self._names.append(item.name)

    def commit(self, written: Callable[[], None]) -> None:
        if not self._names:
            raise ValueError("there is nothing to save")
        written()
        with disk.locked_folder(self._folder), contextlib.ExitStack() as undo:
            for name in self._names:
                final, old = (
                    os.path.join(self._folder, name),
                    os.path.join(self._staging, f".{name}"),
                )
                if os.path.lexists(final):
                    disk.duplicate(final, old, durable=False)
                    undo.callback(os.replace, old, final)
                else:
                    undo.callback(disk.remove, final)
                os.replace(os.path.join(self._staging, name), final)
            if self._durable:
                disk.sync_folder(self._folder)
            undo.pop_all()

    def close(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._alive = None

    def _stage(self) -> str:
        os.makedirs(self._folder, exist_ok=True)
        with disk.locked_folder(self._folder):
            for name in os.listdir(self._folder):
                if name.startswith(_PREFIX):
                    disk.remove_abandoned_folder(os.path.join(self._folder, name))
            self._staging = tempfile.mkdtemp(prefix=_PREFIX, dir=self._folder)
            self._alive = disk.hold_folder(self._staging)
        return self._staging
