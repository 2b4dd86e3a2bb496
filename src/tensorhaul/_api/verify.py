"""`verify`."""

import dataclasses
from collections.abc import Iterable

from tensorhaul._api.types import Source
from tensorhaul._calls.sources import SourceOptions
from tensorhaul._checks.folder_verification import SourceVerification
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._formats.registry import FormatName
from tensorhaul._storage.urls import StorageOptions, with_options


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if nothing is wrong.

    Attributes:
        tensors: How many its checkpoints have.
        checksummed: How many had a checksum to compare. In the others, changed values cannot show.
        problems: A sentence for each fault.
        damaged: The names of the tensors that `problems` speak of.
        checked: A phrase for each thing that was checked.
        unchecked: The same for what could not be, and so may be damaged though all is `ok`.
    """

    __module__ = "tensorhaul"
    tensors: int
    checksummed: int
    problems: list[str]
    damaged: list[str]
    checked: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    source: Source,
    *,
    finite: bool = False,
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check a checkpoint's structure, its shards and its checksums, in bounded memory.

    For a folder, that is every checkpoint in it and its subfolders, such as a trainer's
    `optimizer.pt`. JSON files have to parse, quantised weights have to have their parts, and a
    download from the Hub is compared with the hashes that it left. With `variant` or `format`,
    only the checkpoint that they choose is checked.

    Args:
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        finite: Whether NaN and infinity count as damage too.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        A report of the damage, which is not raised.

    Raises:
        FormatError: The source is sound, and still cannot be read as one checkpoint.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    opening = SourceOptions(format=format, names=names, variant=variant, dequantize=False)
    found = SourceVerification(opening, finite=finite, reads_data=True, progress=progress)
    found.run(source)
    return VerifyReport(
        tensors=found.tensors,
        checksummed=found.checksummed,
        problems=found.problems,
        damaged=found.damaged,
        checked=tuple(found.checked),
        unchecked=tuple(found.unchecked),
    )
