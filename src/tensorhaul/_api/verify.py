"""`verify`."""

import contextlib
import dataclasses
from collections.abc import Iterable

from tensorhaul._api.types import Source
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog.files import MissingShardError
from tensorhaul._checks.verification import Verification
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.errors import Fault, FormatError
from tensorhaul._formats.registry import FormatName
from tensorhaul._quantization import dequantized
from tensorhaul._storage.urls import StorageOptions, with_options


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if nothing is wrong.

    Attributes:
        tensors: How many the checkpoint has.
        checksummed: How many had a checksum to compare. In the others, changed values cannot show.
        problems: A sentence for each fault.
        damaged: The names of the tensors that `problems` speak of.
    """

    __module__ = "tensorhaul"
    tensors: int
    checksummed: int
    problems: list[str]
    damaged: list[str]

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
    try:
        stored = open_source(source, opening).as_stored()
        catalog = dequantized(stored, None if finite else False)
    except (FormatError, MissingShardError) as error:
        if isinstance(error, FormatError) and error._fault is Fault.NOT_DAMAGE:
            raise
        return VerifyReport(tensors=0, checksummed=0, problems=[str(error)], damaged=[])
    verification = Verification(catalog, finite)
    with contextlib.closing(catalog):
        verification.run(progress)
    return VerifyReport(
        tensors=len(catalog.tensors),
        checksummed=verification.checksummed,
        problems=verification.problems,
        damaged=verification.damaged,
    )
