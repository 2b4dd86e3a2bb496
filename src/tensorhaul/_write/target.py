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
from tensorhaul._formats.base import Context, FormatWriter, TensorOutline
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
    from tensorhaul._storage.remote.remote_folder import RemoteFolder


class SaveTarget:
    """Where a save goes, and in which format. Creation checks the options and touches nothing."""

    def __init__(self, given: Any, options: SaveOptions, prefers_folder: bool = False) -> None:
        """With `prefers_folder`, a new name without a suffix of ours means a folder."""
        self.given = given
        self._overwrite = options.overwrite
        self._durable = options.durable
        self._format_given = options.format is not None
        self.name = "<bytes>" if isinstance(given, Sink) else opening.check_target(given)
        self._storage_options = options_of(given)

        path = opening.as_path(given)  # None for a stream
        is_remote = is_url(path)
        if is_remote:
            self._check_url()
        elif path is not None and opening.is_special(path):
            path = None
        self.shard_size = _shard_size(options, is_stream=path is None)
        self.is_folder = path is not None and self._means_folder(path, prefers_folder)

        asked_format = formats.by_name(options.format)
        self.format = formats.for_file("" if self.is_folder else self.name, asked_format)
        self.writer = self._format_writer()
        self.has_loose_files = self.is_folder and self.writer.writes_loose_files

        # The checkpoint's name as one file, and its folder as the caller wrote it, for messages.
        if self.is_folder:
            self._shown_folder = self.name
            self.file = "" if self.has_loose_files else "model" + self.format.suffixes[0]
        else:
            self._shown_folder, self.file = os.path.split(path or "")
        self._shown_file = os.path.join(self._shown_folder, self.file)

        self.bucket: RemoteFolder | None = None
        self.folder: str | None = None  # the same after a `chdir`; None for a stream
        if is_remote:
            self.bucket = self._in_bucket(self._shown_folder)
            self.folder = self.bucket.name
            if self.has_loose_files:
                raise UnsupportedError(
                    f"{printable(self.name)}: a bucket cannot replace a folder of variables in one "
                    "step; name one .pdiparams file"
                )
        elif path is not None:
            self.folder = anchored(self._shown_folder)
            if not options.overwrite and os.path.isfile(self._shown_file):
                raise disk.exists_error(self._shown_file)

    def _check_url(self) -> None:
        if not re.match(r"(?i)(s3|gs|az)://[^/]", self.name):
            raise UnsupportedError(
                "URLs that are written begin s3://bucket, gs://bucket, az://container or file:///; "
                "for another, save to a path and upload that"
            )
        self._in_bucket(self.name)  # refuses credentials, before a message can show them
        if "//" in self.name.partition("://")[2]:
            raise ValueError(f"{printable(self.name)} has two slashes in a row; remove one")

    def _format_writer(self) -> FormatWriter:
        writer = self.format.writer()
        if writer is None:
            raise UnsupportedError(
                f"{printable(self.name)}: the {self.format.name} format is read, not written; "
                "end the name in .safetensors, or pass " + option("format", "safetensors", "--to")
            )
        return writer

    def _in_bucket(self, folder: str) -> "RemoteFolder":
        from tensorhaul._storage.remote import remote_folder

        url = with_options(folder.removesuffix("/") + "/", self._storage_options)
        return remote_folder.locate(url)[1]

    def as_listed(self) -> Folder:
        """The target's folder, as readers see it."""
        assert self.folder is not None
        return self.bucket or LocalFolder(self.folder)

    def _means_folder(self, path: str, prefers_folder: bool) -> bool:
        if is_url(path):
            return self._url_means_folder(path, prefers_folder)
        status = disk.status_of(path)
        if status is not None and stat.S_ISDIR(status.st_mode):
            return True
        if os.path.basename(path) in ("", os.curdir, os.pardir):
            return True
        wants_folder = self.shard_size is not None or (prefers_folder and status is None)
        return wants_folder and formats.by_suffix(path) is None

    def _url_means_folder(self, url: str, prefers_folder: bool) -> bool:
        is_whole_bucket = url.count("/") < 3
        if url.endswith("/") or is_whole_bucket:
            return True
        if formats.by_suffix(url) is not None:
            return False
        parent, _, name = url.rpartition("/")
        if self._in_bucket(parent).has(name):  # readers would take it in a folder's place
            if self.shard_size is not None:
                raise NotADirectoryError(errno.ENOTDIR, "A file has this name; remove it", url)
            return False
        if prefers_folder or self.shard_size is not None:
            return True
        return bool(self._in_bucket(url).snapshot().names())

    def check_absent(self) -> None:
        """Raise if a checkpoint is there already. This is early notice; `open` decides."""
        if self.folder is None or not self.file:
            return
        folder = self.as_listed()
        for name in [self.file, *shard_index.index_names(self.file)]:
            if folder.has(name):
                raise disk.exists_error(os.path.join(self._shown_folder, name))

    def is_at(self, folder: Folder) -> bool:
        """Whether the target is this very folder."""
        if not self.is_folder:
            return False
        if self.bucket is not None:
            return self.bucket.name == folder.name
        try:
            return os.path.samefile(self.name, folder.name)
        except OSError:
            return False

    def inside(self, path: str) -> str:
        """The name of something in the target's folder."""
        return with_options(os.path.join(self.name, path), self._storage_options)

    def anchored_inside(self, path: str) -> str:
        """As `inside`, and the same after a `chdir`."""
        if self.bucket is not None or self.folder is None:
            return self.inside(path)
        return os.path.join(self.folder, path)

    def open_side_file(self, path: str) -> Destination:
        """A destination for one file beside the tensors, such as a config."""
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import BucketDestination

            folder, _, name = path.rpartition("/")
            subfolder = self.bucket.subfolder(folder)
            return BucketDestination(subfolder, name, checkpoint=None, overwrite=True)
        return file_destination(self.anchored_inside(path), self._durable)

    def short_name(self) -> str:
        """A name that ranks can compare, though each may have the folder mounted elsewhere."""
        if self.bucket is not None:
            return self.bucket.name + self.file
        return os.path.join(os.path.basename(os.path.realpath(self.folder or "/")), self.file)

    def check(self, tensor: TensorOutline) -> None:
        """Raise if the tensor cannot be saved here so that it loads again."""
        self.writer.check(tensor)
        if self.has_loose_files and not self._can_name_a_file(tensor.name):
            raise ValueError(
                f"{quote(tensor.name)} cannot be a variable's file name; save one combined file"
            )

    def _can_name_a_file(self, name: str) -> bool:
        """Whether readers would take a file of this name for a variable of the folder."""
        if not re.fullmatch(r"[^./\\:\0][^/\\:\0]{0,200}", name):
            return False
        if not self.format.loose_files([name], lambda name: bytes(32)):
            return False
        if shard_index.is_index(name):
            return False
        suffix_format = formats.by_suffix(name)
        if suffix_format is None:
            return True
        return not suffix_format.is_trusted and suffix_format is not self.format

    def check_fit(self, tensors: Sequence[TensorOutline]) -> None:
        """Raise if the tensors, as a whole, would not load again beside the files that are here."""
        if not self.has_loose_files:
            siblings = None if self.folder is None else FolderSiblings(self.as_listed())
            self.writer.check_fit(tensors, Context(None, siblings, self.file))

    def open(self) -> Destination:
        """Open the destination. This is the first step that touches anything."""
        if self.folder is None:
            return StreamDestination(self.given)
        old_files = None  # finds the shards and indexes that this save replaces
        if self.writer.has_shards and formats.by_suffix(self.file):
            old_files = replaced.ShardedFiles(self.file)
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import BucketDestination

            return BucketDestination(self.bucket, self.file, old_files, self._overwrite)
        if self.has_loose_files:
            return self._open_folder(self.folder, old_files=None)
        if old_files is not None:
            may_write_shards = self.shard_size is not None or self.is_folder
            indexes = [os.path.join(self.folder, index) for index in old_files.indexes]
            if may_write_shards or any(map(disk.is_taken, indexes)):
                return self._open_folder(self.folder, old_files)
        path = os.path.join(self.folder, self.file)
        return FileDestination(path, self._shown_file, self._overwrite, self._durable)

    def _open_folder(self, folder: str, old_files: replaced.ShardedFiles | None) -> Destination:
        return FolderDestination(
            folder, self._shown_folder, old_files, self._overwrite, self._durable
        )

    def join(self, join_details: Any) -> JoinedDestination:
        """Join a destination that another rank has opened, to write some of its files."""
        assert self.folder is not None
        if self.bucket is not None:
            from tensorhaul._storage.remote.bucket_destination import JoinedBucketDestination

            return JoinedBucketDestination(self.bucket, self.file, join_details)
        staging_name, is_durable = join_details
        return JoinedFolderDestination(self.folder, self._shown_file, staging_name, is_durable)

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
                self._warn_of_rivals_in_folder(folder.snapshot())
            else:
                self._warn_of_rivals_of_file(folder)

    def _warn_of_rivals_of_file(self, folder: Folder) -> None:
        suffix_format = formats.by_suffix(self.file)
        if suffix_format is None or suffix_format.is_trusted:
            return
        rivals = replaced.rivals_for_file(folder, self.file)
        if rivals:
            name = printable(self.name)
            warn(f"{name}: readers of its folder take {listing(rivals)}; remove what is older")

    def _warn_of_rivals_in_folder(self, folder: Folder) -> None:
        name = printable(self.name)
        single = self.file or "__model__"  # which is no variable
        rivals = replaced.rivals_for_folder(folder, single, self.format)
        if self.has_loose_files:
            rivals = [rival for rival in rivals if formats.by_suffix(rival)]
        if rivals:
            warn(
                f"{name}: this folder also holds {listing(rivals)}, so readers may take that, "
                "or refuse to choose; remove what is older, or save to another folder"
            )
            return
        if self.format.is_trusted:
            return
        rivals = replaced.rivals_for_folder(folder, single, formats.DEFAULT)
        if rivals:
            cure = Advice(f"format={self.format.name!r}", f"--format {self.format.name}")
            warn(f"{name}: a load of this folder takes {listing(rivals)}, unless " + cure)


def _shard_size(options: SaveOptions, *, is_stream: bool) -> int | None:
    if options.max_shard_size is None:
        return None
    size = parse_size(options.max_shard_size, "max_shard_size")
    if is_stream:
        raise ValueError(option("max_shard_size") + " needs a path as the target, not a stream")
    return size
