"""What a save's target means: a stream, a file or a folder, and in which format."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorhaul._catalog.files import FolderSiblings
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import (
    Advice,
    listing,
    option,
    parse_size,
    printable,
    quote,
    warn,
)
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Context, TensorOutline
from tensorhaul._storage import opening
from tensorhaul._storage.destination import (
    Destination,
    FileDestination,
    JoinedDestination,
    StreamDestination,
    file_destination,
)
from tensorhaul._storage.folder import Folder, LocalFolder
from tensorhaul._storage.folder_destination import FolderDestination
from tensorhaul._storage.joined_destination import JoinedFolderDestination
from tensorhaul._storage.local import disk
from tensorhaul._storage.local.local_store import anchored
from tensorhaul._storage.sinks import Sink
from tensorhaul._storage.urls import is_url, options_of, with_options
from tensorhaul._write import replaced
from tensorhaul._write.options import SaveOptions

if TYPE_CHECKING:
    from tensorhaul._storage.remote.objects import RemoteFolder


class SaveTarget:
    """Creation checks the options and touches nothing."""

    def __init__(self, given: Any, options: SaveOptions, prefers_folder: bool = False) -> None:
        """With `prefers_folder`, a new name without a suffix of ours means one."""
        self.given = given
        self._overwrite = options.overwrite
        self._durable = options.durable
        self._format_given = options.format is not None
        self.name = "<bytes>" if isinstance(given, Sink) else opening.check_target(given)
        path = opening.as_path(given)
        self.options, is_remote = options_of(given), is_url(path)
        if is_remote and not re.match(r"(?i)(s3|gs|az)://[^/]", self.name):
            raise UnsupportedError(
                "URLs that are written begin s3://bucket, gs://bucket, az://container or file:///; "
                "for another, save to a path and upload that"
            )
        if is_remote:
            self._in_bucket(self.name)  # refuses credentials, before a message can show them
            if "//" in self.name.partition("://")[2]:
                raise ValueError(f"{printable(self.name)} has two slashes in a row; remove one")
        if path is not None and not is_remote and opening.is_special(path):
            path = None
        self.shard_size = None
        if options.max_shard_size is not None:
            self.shard_size = parse_size(options.max_shard_size, "max_shard_size")
            if path is None:
                raise ValueError(
                    option("max_shard_size") + " needs a path as the target, not a stream"
                )
        self.is_folder = path is not None and self._means_folder(path, prefers_folder)
        asked = formats.by_name(options.format)
        self.format = formats.for_file("" if self.is_folder else self.name, asked)
        writer = self.format.writer()
        if writer is None:
            raise UnsupportedError(
                f"{printable(self.name)}: the {self.format.name} format is read, not written; "
                "end the name in .safetensors, or pass " + option("format", "safetensors", "--to")
            )
        self.writer = writer
        self.has_loose_files = self.is_folder and writer.writes_loose_files
        self._shown_folder, self.file = os.path.split(path or "")
        if self.is_folder:
            self._shown_folder = self.name
            self.file = "" if self.has_loose_files else "model" + self.format.suffixes[0]
        self.bucket = self._in_bucket(self._shown_folder) if is_remote else None
        self.folder = None if path is None else anchored(self._shown_folder)  # None for a stream
        shown = os.path.join(self._shown_folder, self.file)
        if self.bucket is not None:
            self.folder = self.bucket.name
            if self.has_loose_files:
                raise UnsupportedError(
                    f"{printable(self.name)}: a bucket cannot replace a folder of variables in one "
                    "step; name one .pdiparams file"
                )
        elif not options.overwrite and path is not None and os.path.isfile(shown):
            raise disk.exists_error(shown)

    def _in_bucket(self, folder: str) -> "RemoteFolder":
        from tensorhaul._storage.remote import objects

        return objects.locate(with_options(folder.removesuffix("/") + "/", self.options))[1]

    def as_listed(self) -> Folder:
        assert self.folder is not None
        return self.bucket or LocalFolder(self.folder)

    def _means_folder(self, path: str, is_preferred: bool) -> bool:
        if is_url(path):
            if path.endswith("/") or path.count("/") < 3:
                return True
            if formats.by_suffix(path) is not None:
                return False
            parent, _, name = path.rpartition("/")
            if self._in_bucket(parent).has(name):  # readers would take it in a folder's place
                if self.shard_size is not None:
                    raise NotADirectoryError(errno.ENOTDIR, "A file has this name; remove it", path)
                return False
            is_wanted = is_preferred or self.shard_size is not None
            return is_wanted or bool(self._in_bucket(path).snapshot().names())
        status = disk.status_of(path)
        return (
            (status is not None and stat.S_ISDIR(status.st_mode))
            or os.path.basename(path) in ("", os.curdir, os.pardir)
            or (self.shard_size is not None and formats.by_suffix(path) is None)
            or (is_preferred and status is None and formats.by_suffix(path) is None)
        )

    def check_absent(self) -> None:
        """Ahead of `open`, which has the last word."""
        if self.folder is not None and self.file:
            for name in filter(
                self.as_listed().has, [self.file, *shard_index.index_names(self.file)]
            ):
                raise disk.exists_error(os.path.join(self._shown_folder, name))

    def is_at(self, folder: Folder) -> bool:
        if self.bucket is not None:
            return self.is_folder and self.bucket.name == folder.name
        with contextlib.suppress(OSError):
            return self.is_folder and os.path.samefile(self.name, folder.name)
        return False

    def inside(self, path: str) -> str:
        """What lies in this folder."""
        return with_options(os.path.join(self.name, path), self.options)

    def anchored_inside(self, path: str) -> str:
        """As `inside`, and the same after a `chdir`."""
        if self.bucket is not None or self.folder is None:
            return self.inside(path)
        return os.path.join(self.folder, path)

    def open_side_file(self, path: str) -> Destination:
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import BucketDestination

            folder, _, name = path.rpartition("/")
            return BucketDestination(self.bucket.subfolder(folder), name, None, True)
        return file_destination(self.anchored_inside(path), self._durable)

    def short_name(self) -> str:
        """What ranks can compare, though each may have the folder mounted elsewhere."""
        if self.bucket is not None:
            return self.bucket.name + self.file
        return os.path.join(os.path.basename(os.path.realpath(self.folder or "/")), self.file)

    def check(self, tensor: TensorOutline) -> None:
        """Raise if the tensor cannot be saved here so that it loads again."""
        self.writer.check(tensor)
        name, promised = (
            tensor.name,
            formats.by_suffix(tensor.name) if self.has_loose_files else None,
        )
        if self.has_loose_files and (
            not re.fullmatch(r"[^./\\:\0][^/\\:\0]{0,200}", name)
            or not self.format.loose_files([name], lambda name: bytes(32))
            or shard_index.is_index(name)
            or (promised is not None and (promised.is_trusted or promised is self.format))
        ):
            raise ValueError(
                f"{quote(name)} cannot be a variable's file name; save one combined file"
            )

    def check_fit(self, tensors: Sequence[TensorOutline]) -> None:
        if not self.has_loose_files:
            folder = None if self.folder is None else FolderSiblings(self.as_listed())
            self.writer.check_fit(tensors, Context(None, folder, self.file))

    def open(self) -> Destination:
        """The first step that touches anything."""
        if self.folder is None:
            return StreamDestination(self.given)
        may_have_shards = self.writer.holds_metadata and formats.by_suffix(self.file)
        old = replaced.ShardedFiles(self.file) if may_have_shards else None
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import BucketDestination

            return BucketDestination(self.bucket, self.file, old, self._overwrite)
        options = self._overwrite, self._durable
        if self.has_loose_files:
            return FolderDestination(self.folder, self._shown_folder, None, *options)
        if old is not None:
            indexes = (os.path.join(self.folder, index) for index in old.indexes)
            if self.shard_size is not None or self.is_folder or any(map(disk.is_taken, indexes)):
                return FolderDestination(self.folder, self._shown_folder, old, *options)
        shown = os.path.join(self._shown_folder, self.file)
        return FileDestination(os.path.join(self.folder, self.file), shown, *options)

    def join(self, join_details: Any) -> JoinedDestination:
        """For a rank that writes some files of a save which another rank has opened."""
        assert self.folder is not None
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import JoinedBucketDestination

            return JoinedBucketDestination(self.bucket, self.file, join_details)
        return JoinedFolderDestination(
            self.folder, os.path.join(self._shown_folder, self.file), *join_details
        )

    def warn_if_misleading(self) -> None:
        """Say so if readers would look elsewhere, or expect another format."""
        name = printable(self.name)
        if not (self._format_given or self.is_folder) and formats.is_foreign(self.name):
            warn(
                f"{name}: it is written as safetensors, which its suffix does not say; end the "
                "name in .safetensors, or pass " + option("format", "safetensors", "--to")
            )
        if self.folder is None:
            return
        folder = self.as_listed()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self.is_folder:
                self._warn_of_rivals(folder.snapshot())
            elif (
                (promised := formats.by_suffix(self.file))
                and not promised.is_trusted
                and (others := replaced.rivals_for_file(folder, self.file))
            ):
                warn(f"{name}: readers of its folder take {listing(others)}; remove what is older")

    def _warn_of_rivals(self, folder: Folder) -> None:
        name, single = printable(self.name), self.file or "__model__"  # which is no variable
        others = replaced.rivals_for_folder(folder, single, self.format)
        if others := [other for other in others if self.file or formats.by_suffix(other)]:
            warn(
                f"{name}: this folder also holds {listing(others)}, so readers may take that, "
                "or refuse to choose; remove what is older, or save to another folder"
            )
        elif not self.format.is_trusted and (
            others := replaced.rivals_for_folder(folder, single, formats.DEFAULT)
        ):
            cure = Advice(f"format={self.format.name!r}", f"--format {self.format.name}")
            warn(f"{name}: a load of this folder takes {listing(others)}, unless " + cure)
