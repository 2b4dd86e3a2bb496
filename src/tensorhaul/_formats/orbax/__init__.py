"""What Orbax writes. It is read through tensorstore, and not written."""

import re
from collections.abc import Sequence

from tensorhaul._formats.base import Context, DistributedFormat, Run, Table
from tensorhaul._formats.stored_tensor import ByteSource

_OF_A_TREE = "_METADATA"
_OF_A_STEP = "_CHECKPOINT_METADATA"
_OWN_FILES = (
    _OF_A_TREE,
    _OF_A_STEP,
    "_sharding",
    "_strings.json",
    "manifest.ocdbt",
    "commit_success.txt",
)
_STEP = re.compile(r"(?:[A-Za-z_]\w*_)?(\d{1,30})")  # an unfinished one has a suffix


class Orbax(DistributedFormat):
    name = "orbax"
    has_description = False

    def own_files(self, names: Sequence[str]) -> list[str]:
        if _OF_A_TREE not in names and _OF_A_STEP not in names:
            return []
        return [name for name in _OWN_FILES if name in names]

    def step_in(self, names: Sequence[str], run: Run) -> str | None:
        found = filter(None, map(_STEP.fullmatch, run.subfolders()))
        newest = max(found, key=lambda step: int(step[1]), default=None)
        return newest[0] if newest and self.own_files(run.names_in(newest[0])) else None

    def is_own_side_file(self, name: str) -> bool:
        return name in _OWN_FILES

    def parse(self, source: ByteSource, context: Context) -> Table:
        from tensorhaul._formats.orbax import trees

        assert context.folder is not None
        if context.file == _OF_A_TREE:
            return trees.parse_tree(source, context.folder)
        return trees.parse_step(source, context.folder)
