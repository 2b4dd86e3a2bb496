"""Checks all that a source names: for a folder, each checkpoint and side file in it."""

import contextlib
import json
import os
from collections.abc import Iterable

import msgspec

from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog import discovery, model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.files import Wants
from tensorhaul._catalog.shards import indexed_files
from tensorhaul._catalog.sources import Entries
from tensorhaul._checks import downloads
from tensorhaul._checks.verification import Verification
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.errors import Fault, FormatError, MissingShardError, UnsupportedError
from tensorhaul._common.text.messages import listing, plural, printable
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._quantization import dequantized, lacking_parts
from tensorhaul._storage import opening
from tensorhaul._storage.folder import Folder, LocalFolder

_DEEPEST = 4
_LARGEST_JSON = 64 << 20
_OF_PICKLES = (b"PK\x03\x04", b"\x80")


class SourceVerification:
    """`run` checks a source, and leaves what it found in the attributes."""

    def __init__(
        self, options: SourceOptions, *, finite: bool, reads_data: bool, progress: ProgressOption
    ) -> None:
        self.tensors = 0
        self.checksummed = 0
        self.problems: list[str] = []
        self.damaged: list[str] = []
        self.checked: list[str] = []
        self.unchecked: list[str] = []
        self._options = options
        self._finite = finite
        self._reads_data = reads_data
        self._progress = progress
        self._seen: set[str] = set()  # the files of the checkpoints that were opened
        self._checkpoints = 0

    def run(self, source: object) -> None:
        is_chosen = self._options.variant or self._options.format  # among a folder's checkpoints
        folder = None if is_chosen else model_folder.folder_of(source)
        refusal = None
        try:
            self._checkpoint(source, self._options)
        except (FormatError, FileNotFoundError) as error:  # such as several checkpoints, or none
            if folder is None:
                raise
            refusal = error
        if folder is not None:
            self._folder(folder, depth=0)
        elif self._reads_data:
            self._downloads(filter(os.path.isfile, sorted(self._seen)))
        if refusal is not None and not self._checkpoints:
            raise refusal
        self.problems = list(dict.fromkeys(self.problems))

    def _checkpoint(self, source: object, options: SourceOptions) -> None:
        try:
            options = msgspec.structs.replace(options, wants=Wants.STATE)
            stored = open_source(source, options).as_stored()
            catalog = dequantized(stored, None if self._finite else False)
        except (FormatError, MissingShardError) as error:
            if isinstance(error, FormatError) and error._fault is Fault.NOT_DAMAGE:
                raise
            self._checkpoints += 1
            self.problems.append(str(error))
            return
        self._checkpoints += 1
        self._seen.update(catalog.stores)
        verification = Verification(catalog, self._finite)
        with contextlib.closing(catalog):
            verification.run(self._progress, reads_data=self._reads_data)
            self._quantised_weights(stored)
        self.tensors += len(catalog.tensors)
        self.checksummed += verification.checksummed
        self.problems += verification.problems
        self.damaged += verification.damaged
        is_one_file = isinstance(source, Entries) and len(catalog.files) == 1
        name = printable(catalog.files[0].store.name if is_one_file else catalog.name)
        self.checked.append(f"{name}: the structure of {plural(len(catalog.tensors), 'tensor')}")
        if verification.checksummed:
            self.checked[-1] += f", and the checksums of {verification.checksummed:,}"
        without = len(catalog.tensors.keys() - catalog.ties.keys()) - verification.checksummed
        is_downloaded = all(map(_has_a_hash, catalog.stores))
        if without > 0 and not is_downloaded:
            self.unchecked.append(
                f"{name}: the values of {plural(without, 'tensor')} with no checksum"
            )

    def _quantised_weights(self, catalog: Catalog) -> None:
        try:
            lacking = lacking_parts(catalog)
        except (FormatError, UnsupportedError, OSError):  # a bad config is a side file's problem
            self.unchecked.append(
                f"{printable(catalog.name)}: its quantisation, which is not known"
            )
            return
        self.problems += lacking.values()
        self.damaged += lacking

    def _folder(self, folder: Folder, depth: int) -> None:
        all_names, subfolders = folder.contents()
        all_names = sorted(all_names)
        names = list(filter(model_folder.is_plain, all_names))
        accounted = self._other_checkpoints(folder, all_names)
        hashed = []
        if isinstance(folder, LocalFolder) and self._reads_data:
            paths = (os.path.join(folder.name, name) for name in names)
            hashed = [os.path.basename(path) for path in self._downloads(paths)]
        parsed = [n for n in names if n.endswith(".json") and self._is_parsed(folder, n)]
        if parsed:
            self.checked.append(f"{printable(folder.name)}: the JSON of {listing(parsed)}")
        if others := sorted(set(names).difference(accounted, hashed, parsed)):
            self.unchecked.append(f"{printable(folder.name)}: {listing(others)}")
        for name in sorted(filter(model_folder.is_plain, subfolders)):
            subfolder = folder.subfolder(name)
            if subfolder is not None and depth < _DEEPEST:
                self._folder(subfolder, depth + 1)
            elif subfolder is not None:
                self.unchecked.append(f"{printable(subfolder.name)}: it lies too deep")

    def _other_checkpoints(self, folder: Folder, names: list[str]) -> set[str]:
        """Check those that were not opened yet. Returns the names that belong to any."""

        def seen_here() -> set[str]:
            return {n for n in names if os.path.join(folder.name, n) in self._seen}

        accounted = seen_here()
        for files, format, *_ in discovery.every_checkpoint(names):
            members = {*files, *_indexed(folder, files[0])}
            if members <= accounted | {files[0]} and members & accounted:
                accounted |= members
            elif _may_be_ours(folder, files[0]):
                source = Entries(folder, files) if format is None else folder
                name = format.name if format and format.name in formats.NAMES else None
                options = SourceOptions(dequantize=False, format=name)
                with contextlib.suppress(FormatError, UnsupportedError):
                    self._checkpoint(source, options)
                    accounted |= members | seen_here()
        return accounted

    def _downloads(self, paths: Iterable[str]) -> list[str]:
        """Compare files with their hashes from the Hub. Returns those that have one."""
        matching = []
        known = []
        for path in paths:
            download = downloads.download_of(path)
            if download is None:
                continue
            known.append(path)
            try:
                with contextlib.closing(opening.open_path(path)) as store:
                    is_same = downloads.matches(store, download)
            except FileNotFoundError:
                self.problems.append(f"{printable(path)}: it links to nothing. Download it again.")
                continue
            if is_same:
                matching.append(os.path.basename(path))
            elif download.is_edited:
                self.unchecked.append(f"{printable(path)}: it was changed after its download")
            else:
                cause = "it does not match the hash that the Hub gave for it. Download it again."
                self.problems.append(f"{printable(path)}: {cause}")
        if matching:
            self.checked.append(f"the Hub's hashes of {listing(matching)}")
        return known

    def _is_parsed(self, folder: Folder, name: str) -> bool:
        try:
            with contextlib.closing(folder.open(name)) as store:
                if (store.size or 0) > _LARGEST_JSON:
                    return False
            model_folder.read_json(folder, name)
        except FormatError as error:
            if not _is_json_lines(folder, name):
                self.problems.append(str(error))
        except FileNotFoundError:
            return False
        return True


def _indexed(folder: Folder, name: str) -> Iterable[str]:
    """The shards that an index names; none for a damaged one, or another file."""
    with contextlib.suppress(FormatError, FileNotFoundError):
        if shard_index.is_index(name):
            return indexed_files(folder, name)
    return ()


def _is_json_lines(folder: Folder, name: str) -> bool:
    """Libraries of data sets give such files the same suffix."""
    with contextlib.closing(folder.open(name)) as store:
        lines = store.read(0, _LARGEST_JSON).strip().splitlines()
    try:
        return len([json.loads(line) for line in lines]) > 1
    except (ValueError, RecursionError):
        return False


def _has_a_hash(path: str) -> bool:
    return os.path.isfile(path) and downloads.download_of(path) is not None


def _may_be_ours(folder: Folder, name: str) -> bool:
    """Other programs call their files `.bin` too."""
    if not name.endswith(".bin") or model_folder.is_main(name):
        return True
    with contextlib.suppress(FileNotFoundError):
        start = folder.start_of(name)
        return not start or start.startswith(_OF_PICKLES)
    return True
