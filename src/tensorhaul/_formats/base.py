"""What every format takes and gives."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from tensorhaul._common.text.errors import Fault, FormatError, UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.block_types import BlockType
from tensorhaul._common.values.dtypes import DType, OtherDType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, Refusal, StoredTensor

REPAIR = "`tensorhaul convert FILE NEW.safetensors` writes a copy without them."


class Table(msgspec.Struct, frozen=True):
    """What one file holds."""

    tensors: Mapping[str, StoredTensor]
    metadata: dict[str, str] | None
    size: int  # the file's size, by its own account
    ties: dict[str, str] = {}  # names that are the very same data as an earlier one
    plain_values: list[str] = []  # the metadata keys that stand for values that are not tensors
    notes: list[str] = []  # to warn of
    faults: list[str] = []  # to warn of, too; `verify` counts them as damage
    # What the model that was exported called its tensors, where the file has other names.
    model_names: Callable[[], Mapping[str, str]] = dict
    nesting: Callable[[], Any] | None = None  # the state that it was, as `structure` has it
    deferred: dict[str, Callable[[], str]] = {}  # metadata that is costly to decode
    blocks: dict[str, BlockType] = {}  # the tensors whose bytes are quantised blocks
    # The shapes of the values, for those of them that were stored in another to fill the blocks.
    block_shapes: dict[str, Shape] = {}
    # Of each tensor that ranks share, this file's chunks. Such a table is joined with the others'.
    pieces: dict[str, list[Chunk]] = {}
    splits: int = 1  # how many numbered files it says that its checkpoint has


class Siblings(Protocol):
    """The other files of a folder."""

    name: str  # its path or URL

    def names(self) -> list[str]: ...

    def storage_options(self) -> Mapping[str, Any]: ...

    def find(self, name: str) -> ByteSource | None:
        """A file to look at, if it is there."""

    def parts(self, names: Sequence[str]) -> Mapping[str, ByteSource | OSError]:
        """Files that chunks may lie in. In the place of a missing one comes the error to raise."""

    def threads(self) -> int:
        """For many small reads."""


class Context(msgspec.Struct, frozen=True):
    """What a format may need beyond its own bytes."""

    names: Sequence[str] | None = None
    folder: Siblings | None = None
    file: str = ""  # its name in `folder`
    is_guessed: bool = False  # whether only the content speaks for the format
    drops_trailing: bool = False  # whether bytes after its end are a fault, and not an error
    with_state: bool = False  # whether a trainer's whole state is wanted, and not just its model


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

    holds_metadata = False  # and so ties and checksums
    has_shards = False  # whether its readers take several files with an index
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

    def for_paddle(self) -> "FormatWriter":
        """A writer whose files Paddle's libraries can read too."""
        return self

    def goes_first(self, nbytes: int) -> bool:
        """Whether data of this size keeps its place, and is not moved to the end."""
        return True


class Format(abc.ABC):
    name: str
    suffixes: tuple[str, ...]  # the first is for new files
    model_stem = "model"  # what its libraries call a model's file
    extra_suffixes: tuple[str, ...] = ()  # of files that lie beside a model's weights
    rare_suffixes: tuple[str, ...] = ()  # which count only in a folder that has nothing else

    # Whether it wins over other formats in a folder, and its suffix is never read as another.
    is_trusted = False
    # Whether its usual writers replace a file. Under those that overwrite it in place, a mapped
    # tensor would change or kill the process.
    is_mappable = False
    has_header = False  # whether the table comes first, so that a pipe can be read in one pass
    takes_names = False  # whether its files lack names, and take the caller's
    convention: str | None = None  # the framework whose layout its tensors have
    implied_metadata: Mapping[str, str] = {}  # what a conversion from it should record

    @abc.abstractmethod
    def parse(self, source: ByteSource, context: Context) -> Table:
        """Every tensor of the result lies inside the file. Bad content is a `FormatError`."""

    def recognises(self, source: ByteSource) -> bool:
        """Whether the first bytes are this format's."""
        return False

    def writer(self) -> FormatWriter | None:
        return None

    def joined(self, tables: Mapping[str, Table]) -> Table:
        """One table from those of several ranks' files, by the files' names, that have `pieces`."""
        raise NotImplementedError

    def loose_files(self, names: Sequence[str], start_of: Callable[[str], bytes]) -> list[str]:
        """Those of a folder's files that together are one checkpoint, under any suffix."""
        return []


class DistributedFormat(Format):
    """A folder in which each rank wrote its pieces. It is found by its files, not by `format=`."""

    suffixes = ()
    has_description = True  # whether a file describes it, which then means the whole checkpoint
    side_folder: str | None = None  # where the model's config and tokenizer lie, if not beside it

    @abc.abstractmethod
    def own_files(self, names: Sequence[str]) -> list[str]:
        """First the file to parse, even if it is missing; then the others. Empty if none is its."""

    def step_in(self, names: Sequence[str], run: "Run") -> str | None:
        """In a run's folder, the subfolder of its latest step."""
        return None

    def is_own_side_file(self, name: str) -> bool:
        """Whether a file says something only of this format, so that a conversion leaves it out."""
        return False


class Run(Protocol):
    """A folder that may hold a trainer's steps."""

    def subfolders(self) -> list[str]: ...

    def text_of(self, name: str) -> str: ...

    def names_in(self, subfolder: str) -> list[str]: ...


def bad_file(file: str, cause: str, fault: Fault = Fault.DAMAGE, tensor: str = "") -> FormatError:
    error = FormatError(f"{printable(file)}: " + cause)
    error._fault = fault
    error._tensor = tensor
    return error


def wrong_size(file: str, expected: int, actual: int | None) -> FormatError:
    """The error for a file of another size. `actual` is None for a stream that goes on."""
    if actual is not None and actual < expected:
        cause = (
            f"the file is cut off: it should have {expected} bytes but has {actual}. "
            "Download or copy it again."
        )
    else:
        found = "more" if actual is None else actual
        cause = (
            f"there are trailing bytes after the last tensor: the file should have {expected} "
            f"bytes but has {found}. {REPAIR}"
        )
    return bad_file(file, cause)


def trailing_fault(file: ByteSource, size: int) -> str:
    extra = (file.size or 0) - size
    return f"the {extra} bytes after the end of {quote(file.name)} are left out."


def unsupported_tensor(
    name: str, dtype: DType | str, shape: Shape, file: str, cause: str = ""
) -> StoredTensor:
    """A tensor that is sound, but that we cannot represent; by default because of its dtype."""
    cause = cause or f"has the dtype {quote(dtype)}, which safetensors cannot hold"
    cure = "select the other tensors, or convert it in its own framework"
    error = UnsupportedError(f"{printable(file)}: tensor {quote(name)} {cause}; {cure}")
    return damaged_tensor(name, dtype, shape, file, error, f"it {cause}")


def damaged_tensor(
    name: str, dtype: DType | str, shape: Shape, file: str, error: Exception, cause: str = ""
) -> StoredTensor:
    """A tensor that is listed, and raises `error` when it is asked for."""
    shown = dtype if isinstance(dtype, DType) else OtherDType(printable(dtype[:40]))
    refusal = Refusal(error, cause=cause or str(error), dtype=shown)
    nbytes = byte_size(shown, shape)
    held = dtype if isinstance(dtype, DType) else DType.U8
    return StoredTensor(name, held, shape, nbytes, file, offset=0, is_plain=False, refusal=refusal)
