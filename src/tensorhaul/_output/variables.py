"""A folder with one file for each tensor, as Paddle stores single variables."""

import contextlib
import os
import re
import shutil
import tempfile
from typing import Any

from tensorhaul._engine import write
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import Meter
from tensorhaul._storage.commit import Draft, exists_error, sync_folder
from tensorhaul._text import quote


def check_name(name: str, format: Any) -> None:
    if not re.fullmatch(r"[^./\\:\0][^/\\:\0]{0,200}", name) or not format.is_variable(name):
        raise ValueError(f"{quote(name)} cannot be a variable's file name; save one combined file")


class Variables:
    """All files are written before the first is renamed into place."""

    def __init__(self, folder: str, format: Any, overwrite: bool, durable: bool | None) -> None:
        self._folder, self._format, self._overwrite = folder, format, overwrite
        self._names: list[str] = []
        self._staging: str | None = None
        self._durable = durable

    def add(self, item: Outgoing, meter: Meter) -> None:
        target = os.path.join(self._folder, item.name)
        if os.path.lexists(target):
            if not self._overwrite:
                raise exists_error(target)
            self._durable = self._durable is not False
        if self._staging is None:
            os.makedirs(self._folder, exist_ok=True)
            self._staging = tempfile.mkdtemp(prefix=".tensorhaul-", dir=self._folder)
        staged = os.path.join(self._staging, item.name)
        with contextlib.closing(Draft(staged, durable=bool(self._durable), shown=target)) as draft:
            write.fill(self._format.layout([item], None), [item], draft, meter)
            draft.commit()
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, staged)
        self._names.append(item.name)

    def commit(self) -> None:
        if self._staging is None:
            raise ValueError("there is nothing to save")
        for name in self._names:
            os.replace(os.path.join(self._staging, name), os.path.join(self._folder, name))
        if self._durable:
            sync_folder(self._folder)

    def close(self) -> None:
        if self._staging is not None:
            shutil.rmtree(self._staging, ignore_errors=True)
