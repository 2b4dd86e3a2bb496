"""What a save's target means: a stream, a file or a folder, and in which format."""

import os
from typing import Any

from tensorhaul import _formats
from tensorhaul._formats import shard_index
from tensorhaul._storage import opening
from tensorhaul._storage.disk import exists_error
from tensorhaul._storage.folder import is_url
from tensorhaul._storage.sinks import Sink
from tensorhaul._text import parse_size, printable
from tensorhaul.errors import UnsupportedError


class Target:
    """Creation checks the options and touches nothing."""

    def __init__(
        self,
        given: Any,
        format: str | None,
        max_shard_size: object,
        overwrite: bool,
        durable: bool | None,
    ) -> None:
        self.given, self.overwrite, self.durable = given, overwrite, durable
        self.name = "<bytes>" if isinstance(given, Sink) else opening.check_target(given)
        path = opening.as_path(given)
        if is_url(path):
            raise UnsupportedError("URLs are read, not written; save to a path, and upload that")
        if path is not None and opening.is_special(path):
            path = None
        self.shard_size = None
        if max_shard_size is not None:
            self.shard_size = parse_size(max_shard_size, "max_shard_size")
            if path is None:
                raise ValueError("max_shard_size needs a path as the target, not a stream")
        self.is_folder = path is not None and (
            os.path.isdir(path)
            or path.endswith(("/", os.sep))
            or (self.shard_size is not None and _formats.by_suffix(path) is None)
        )
        self.format = _formats.for_file("" if self.is_folder else self.name, format)
        self.module = _formats.module(self.format)
        if not hasattr(self.module, "layout"):
            raise UnsupportedError(
                f"{printable(self.name)}: the {self.format} format is read, not written; "
                'end the name in .safetensors, or pass format="safetensors"'
            )
        self.holds_variables = self.is_folder and hasattr(self.module, "is_variable")
        if self.is_folder and not self.holds_variables:
            path = os.path.join(self.name, "model" + _formats.suffix(self.format))
        self.path = path  # None for a stream
        if not overwrite and path is not None and os.path.isfile(path):
            raise exists_error(path)
        # Whether there may be shards to write, or old ones to remove.
        self.is_sharded = self.shard_size is not None or (
            self.format == _formats.SAFETENSORS
            and path is not None
            and (self.is_folder or os.path.exists(path + shard_index.SUFFIX))
        )

    def hidden_by(self) -> list[str]:
        """The folder's files that a load would take in place of what is saved."""
        if self.format == _formats.SAFETENSORS or not os.path.isdir(self.name):
            return []
        names = (name for name in sorted(os.listdir(self.name)) if not name.startswith("."))
        return [name for name in names if _formats.by_suffix(name) == _formats.SAFETENSORS]
