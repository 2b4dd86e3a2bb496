"""What every format takes and gives."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec

from tensorhaul._common.dtypes import DType
from tensorhaul._common.errors import Fault, FormatError
from tensorhaul._common.messages import printable
from tensorhaul._common.tensors import Shape
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor


class Table(msgspec.Struct, frozen=True):
    """What one file holds."""

    tensors: Mapping[str, StoredTensor]
    metadata: dict[str, str] | None
    size: int  # the file's size, by its own account
    ties: dict[str, str] = {}  # names that are the very same data as an earlier one
    plain_values: list[str] = []  # the metadata keys that stand for values that are not tensors


class Context(msgspec.Struct, frozen=True):
    """What a format may need beyond its own bytes."""

    names: Sequence[str] | None = None
    # The file with this suffix in place of the format's own, if there is one.
    beside: Callable[[str], ByteSource | None] = lambda suffix: None
    is_named: bool = False  # whether the source's name is a file's


class TensorOutline(Protocol):
    """A tensor about to be written."""

    name: str
    dtype: DType
    shape: Shape
    nbytes: int


# A file from start to end: literal bytes, or the position of the tensor whose data comes there.
Layout = Sequence[bytes | int]


class FormatWriter(abc.ABC):
    """Says what a file's bytes are. It refuses all that its format's `parse` would refuse."""

    holds_metadata = False  # and so ties, checksums, and an index of shards
    writes_loose_files = False  # whether a folder gets one file for each tensor
    header_room = 64  # what to leave free before data that comes ahead of the layout

    @abc.abstractmethod
    def check(self, tensor: TensorOutline) -> None:
        """Raise if the format cannot hold this tensor."""

    @abc.abstractmethod
    def layout(
        self, tensors: Sequence[TensorOutline], metadata: Mapping[str, str] | None
    ) -> Layout:
        """Raises if the format cannot hold them together."""

    def check_fit(self, tensors: Sequence[TensorOutline], context: Context) -> None:  # noqa: B027
        """Raise if the files beside the target would not agree with these tensors."""

    def goes_first(self, nbytes: int) -> bool:
        """Whether data of this size keeps its place, and is not moved to the end."""
        return True


class Format(abc.ABC):
    name: str
    suffixes: tuple[str, ...]  # the first is for new files
    extra_suffixes: tuple[str, ...] = ()  # of files that lie beside a model's weights

    # Whether it wins over other formats in a folder, and its suffix is never read as another.
    is_trusted = False
    # Whether its usual writers replace a file. Under those that overwrite it in place, a mapped
    # tensor would change or kill the process.
    is_mappable = False
    has_header = False  # whether the table comes first, so that a pipe can be read in one pass
    takes_names = False  # whether its files lack names, and take the caller's
    implied_metadata: Mapping[str, str] = {}  # what a conversion from it should record

    @abc.abstractmethod
    def parse(self, source: ByteSource, context: Context) -> Table:
        """Every tensor of the result lies inside the file. Bad content is a `FormatError`."""

    def writer(self) -> FormatWriter | None:
        return None

    def loose_files(self, names: Sequence[str]) -> list[str]:
        """Those of a folder's files that hold one tensor each, under any suffix."""
        return []


def bad_file(file: str, cause: str, fault: Fault = Fault.DAMAGE, tensor: str = "") -> FormatError:
    error = FormatError(f"{printable(file)}: " + cause)
    error._fault, error._tensor = fault, tensor
    return error


def wrong_size(file: str, expected: int, actual: int | None) -> FormatError:
    """`actual` is None for a stream that goes on past `expected`."""
    if actual is not None and actual < expected:
        cause = (
            f"the file is cut off: it should have {expected} bytes but has {actual}. "
            "Download or copy it again."
        )
    else:
        found = "more" if actual is None else actual
        cause = (
            f"there are trailing bytes after the last tensor: the file should have {expected} "
            f"bytes but has {found}. Something was appended to it; download or copy it again."
        )
    return bad_file(file, cause)
