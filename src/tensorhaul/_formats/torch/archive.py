"""What `torch.save` writes: a zip archive, or before 1.6 a run of pickles."""

import contextlib
import dataclasses
import functools
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

import msgspec

from tensorhaul._common.text.errors import Error, Fault, UnsupportedError
from tensorhaul._common.text.messages import option, printable, quote
from tensorhaul._formats.base import Table, bad_file
from tensorhaul._formats.diagnosis import TORCH_MAGIC, TORCH_MAGIC_BYTES
from tensorhaul._formats.pickle.flatten import Dialect, Unpickled, flatten
from tensorhaul._formats.pickle.objects import Blob
from tensorhaul._formats.pickle.stand_ins import allow
from tensorhaul._formats.pickle.unpickler import Unpickler
from tensorhaul._formats.stored_tensor import ByteSource
from tensorhaul._formats.torch import modules, placeholders, zip_file
from tensorhaul._formats.torch.stand_ins import ALLOWED, Storages, as_tensor
from tensorhaul._formats.torch.zip_file import ZipFile

_END_SIZE = 22  # of a zip's last record
_LONGEST_END = _END_SIZE + (1 << 16)  # with its comment
_MAX_PICKLE = 200_000_000  # when it has to be inflated
_MAX_CODE = 20_000_000
_DIALECT = Dialect(
    framework=lambda array: "numpy" if array.is_from_numpy else "torch",
    as_tensor=as_tensor,
    module_parts=modules.pickled_parts,
    wrappers=("state_dict", "model"),
)
_FROM_BYTES = "torch.storage._load_from_bytes"
_SAVE_STATE = "and save its state dict."
# Other zip archives, by the end of a member's name.
_OTHER_ARCHIVES = {
    "/archive_format": f"an exported program. Load it with torch.export.load, {_SAVE_STATE}",
    "/.data/extern_modules": f"a torch.package. Load it with PackageImporter, {_SAVE_STATE}",
    "/model.json": f"TorchScript from before torch 1.3. Load it with that torch, {_SAVE_STATE}",
    ".weights.h5": "a Keras model. Read it with Keras, or get the safetensors release.",
    ".npy": "a NumPy .npz file. Read it with numpy.load.",
}


def parse(reader: ByteSource) -> Table:
    start = reader.read(0, 16)
    size = reader.size or 0
    if start[4:9] == b"\0\0\0\0{":
        cause = "it looks like safetensors. Name it so, or pass " + option("format", "safetensors")
        raise bad_file(reader.name, cause + ".")
    if start.startswith(b"PK"):
        return parse_zip(reader, 0, size)
    state = _read_pickles(reader, size)
    return placeholders.refusing_placeholders(flatten(reader, state, _DIALECT), state.root)


def _read_pickles(reader: ByteSource, size: int) -> Unpickled:
    """Read a file that is no zip archive: torch's before 1.6, or what `pickle.dump` wrote."""
    embedded: list[Any] = []

    def from_bytes(payload: Any) -> Any:
        """Read the whole archive that `pickle.dump` puts in the place of each storage."""
        if type(payload) is not Blob or payload.text:
            return NotImplemented
        inner = Storages()
        end = payload.offset + payload.length
        pickles = Unpickler(
            reader, ALLOWED, start=payload.offset, end=end, persistent=inner.persistent
        )
        pickles.load()  # the magic number
        storage = _read_legacy(reader, pickles, inner, end)
        embedded.append(storage)
        return storage

    storages = Storages()
    allowed = ALLOWED | allow({_FROM_BYTES: from_bytes})
    pickles = Unpickler(reader, allowed, persistent=storages.persistent)
    root = pickles.load()
    if root == TORCH_MAGIC:
        root = _read_legacy(reader, pickles, storages, size)
    elif storages or not (embedded or _FROM_BYTES in pickles.unknown):
        cause = "torch.save did not write this pickle. If Paddle did, pass "
        raise bad_file(reader.name, cause + option("format", "pdparams") + ".")
    elif pickles.position < size:
        raise _several_archives(reader)
    return Unpickled(root, unknown=list(pickles.unknown), nameless=pickles.dict_attributes)


def _read_legacy(reader: ByteSource, pickles: Unpickler, storages: Storages, end: int) -> Any:
    """Read what follows the magic number: four more pickles, and then the storages."""
    pickles.load()  # the format's version
    system = pickles.load()
    root = pickles.load()
    keys = pickles.load()
    if type(system) is not dict or system.get("little_endian") is not True:
        raise _big_endian(reader)
    is_list_of_keys = type(keys) is list and all(isinstance(key, str) for key in keys)
    if not is_list_of_keys or sorted(keys) != sorted(storages):
        raise bad_file(reader.name, "its list of storages is damaged. Download it again.")
    position = _place_storages(reader, storages, keys, start=pickles.position, end=end)
    following = reader.read(position, min(32, end - position))
    if following.startswith(zip_file.START) or TORCH_MAGIC_BYTES in following:
        raise _several_archives(reader)
    return root


def _place_storages(
    reader: ByteSource, storages: Storages, keys: list[str], start: int, end: int
) -> int:
    """Give each storage its offset, and return where the last one ends.

    They lie in the order of `keys`, each after 8 bytes that count its elements.
    """
    position = start
    for key in keys:
        data, width = storages[key]
        if not width:
            cause = f"storage {quote(key)} has an unknown type, so those after it cannot be found"
            raise UnsupportedError(f"{printable(reader.name)}: {cause}; save it again with torch")
        data.offset = position + 8
        position = data.offset + data.nbytes
        if position > end:
            cause = f"the file is cut off: it needs {position} bytes or more, but has {end}."
            raise bad_file(reader.name, f"{cause} Download it again.")
        count = int.from_bytes(reader.read(data.offset - 8, 8), "little")
        if count * width != data.nbytes:
            cause = f"storage {quote(key)} has the wrong size."
            raise bad_file(reader.name, f"{cause} Download it again.")
    return position


def _several_archives(reader: ByteSource) -> Exception:
    cause = (
        "it is several archives end to end, not one checkpoint. If it is a part of a distributed "
        "checkpoint, open its folder; otherwise save each archive as a file of its own."
    )
    return bad_file(reader.name, cause, Fault.NOT_DAMAGE)


def _is_one_archive(reader: ByteSource, archive: ZipFile, start: int, end: int) -> bool:
    """Whether no other archive lies before or after this one.

    `zipfile` takes the last directory that it finds, and does not look at the rest.
    """
    members = archive.members
    pickles = sum(member.filename.partition("/")[2] == "data.pkl" for member in members)
    if pickles > 1 or min((member.header_offset for member in members), default=0) > 0:
        return False
    if reader.read(end - _END_SIZE, _END_SIZE).startswith(zip_file.END):
        return True
    first = max(start, end - _LONGEST_END)
    _, _, after_end = reader.read(first, end - first).rpartition(zip_file.END)
    return TORCH_MAGIC_BYTES not in after_end


def _big_endian(reader: ByteSource) -> Exception:
    cure = "load it with torch and save it again"
    return UnsupportedError(f"{printable(reader.name)}: its data is big-endian; {cure}")


def _other_archive(reader: ByteSource, archive: ZipFile) -> Exception:
    names = [member.filename for member in archive.members]
    for ending, kind in _OTHER_ARCHIVES.items():
        if any(name.endswith(ending) for name in names):
            return bad_file(reader.name, f"the file is {kind}")
    kind = "a zip archive with no 'data.pkl', so not torch's. Unpack it, and open what is inside."
    return bad_file(reader.name, f"the file is {kind}")


@dataclasses.dataclass
class Inflated:
    """A compressed member's bytes, as a `ByteSource`."""

    name: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


def parse_zip(reader: ByteSource, start: int, end: int, name: str = "") -> Table:
    """Parse the archive between two offsets. `name` is that of the object that it holds."""
    with _explaining(reader):
        archive = ZipFile(reader, start, end)
        if not _is_one_archive(reader, archive, start, end):
            raise _several_archives(reader)
        if "data.pkl" not in archive.entries:
            raise _other_archive(reader, archive)
        if "byteorder" in archive.entries and archive.read("byteorder", 100) != b"little":
            raise _big_endian(reader)
        state = _unpickle(reader, archive, "data")
        dialect = _DIALECT
        if "constants.pkl" in archive.entries:  # TorchScript
            classes = modules.ScriptClasses(functools.partial(_read_code, reader, archive))
            dialect = msgspec.structs.replace(dialect, module_parts=classes.parts)
            state = _with_script_constants(reader, archive, state)
        table = flatten(reader, state, dialect, name)
        return placeholders.refusing_placeholders(table, state.root)


def _with_script_constants(reader: ByteSource, archive: ZipFile, state: Unpickled) -> Unpickled:
    """A TorchScript module's state with its constants, to which freezing moves the weights."""
    constants = _unpickle(reader, archive, "constants").root
    return Unpickled(
        state.root,
        unknown=[name for name in state.unknown if not modules.is_scripted(name)],
        nameless=[*state.nameless, {"TorchScript's constants": constants}],
    )


@contextlib.contextmanager
def _explaining(reader: ByteSource) -> Iterator[None]:
    """Turn what reading a damaged zip archive raises into a `FormatError`."""
    try:
        yield
    except Error:
        raise
    except KeyError as error:
        cause = f"the archive has no {printable(str(error))}, so it is not a whole checkpoint."
        raise bad_file(reader.name, f"{cause} Download it again.") from None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        cause = f"the archive is damaged or cut off: {printable(str(error)[:200])}."
        raise bad_file(reader.name, f"{cause} Download it again.") from None


def _read_code(reader: ByteSource, archive: ZipFile, name: str) -> bytes:
    with _explaining(reader):  # `load_state` asks for it after the parse
        return archive.read(name, _MAX_CODE)


def _unpickle(reader: ByteSource, archive: ZipFile, stem: str) -> Unpickled:
    """Read the member `stem.pkl`, and find its storages among the members in `stem/`."""
    member = archive.locate(f"{stem}.pkl")
    is_compressed = member.decode is not None
    source = reader
    start = member.offset
    if is_compressed:
        source = Inflated(reader.name, archive.read(f"{stem}.pkl", _MAX_PICKLE))
        start = 0
    storages = Storages()
    unpickler = Unpickler(
        source,
        ALLOWED,
        start=start,
        end=start + member.nbytes,
        persistent=storages.persistent,
        inline=is_compressed,
    )
    root = unpickler.load()
    for key, (data, width) in storages.items():
        found = archive.locate(f"{stem}/{key}")
        if width and found.nbytes != data.nbytes:
            raise ValueError(f"storage {quote(key)} has {found.nbytes} of {data.nbytes} bytes")
        data.offset = found.offset
        data.decode = found.decode
        data.crc = found.crc
    # What describes a rank's part of a tensor has been read, though none of it was built.
    unknown = [name for name in unpickler.unknown if not name.startswith("torch.distributed.")]
    if len(unknown) < len(unpickler.unknown):  # a ShardedTensor names its nested classes with it
        unknown = [name for name in unknown if not name.endswith(".getattr")]
    return Unpickled(root, unknown=unknown, nameless=unpickler.dict_attributes)
