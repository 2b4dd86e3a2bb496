"""Our own metadata keys. Each holds versioned JSON, and other readers may ignore it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, TypeVar

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import MAX_RANK, Shape
from tensorhaul._formats import json_outline
from tensorhaul._formats.base import bad_file

PREFIX = "tensorhaul."
TIES = PREFIX + "ties"
CHECKSUMS = PREFIX + "checksums"
STATE = PREFIX + "state"
CONVENTION = PREFIX + "convention"
SCALAR_WEIGHTS = PREFIX + "scalar_weights"
STEP = PREFIX + "step"
_VERSION = 1
_NEWEST_VERSIONS = {STATE: 2}  # of the keys that have gone past the first
_NONE: Mapping[str, str] = {}
T = TypeVar("T")


class Tie(msgspec.Struct, array_like=True):
    """A name with no data of its own, and where it stands among its file's names."""

    alias: str
    target: str
    position: int


class Checksum(msgspec.Struct, array_like=True):
    dtype: DType
    shape: Annotated[Shape, msgspec.Meta(max_length=MAX_RANK)]
    xxh3: str  # the 64-bit hash of the stored bytes, in hexadecimal


class Versioned(msgspec.Struct):
    version: int


class _Ties(Versioned):
    ties: list[Tie]


class _Checksums(Versioned, omit_defaults=True):
    tensors: dict[str, Checksum]
    records: dict[str, str] = {}  # the hash of each other key of ours in the file


class Step(Versioned):
    """What each file of a run's step records."""

    step: int
    metrics: dict[str, str]  # as text, since JSON has no NaN
    has_checksums: bool
    save: str = ""  # random, which tells the files of two saves of one step apart


class _Convention(Versioned):
    framework: str


class _Names(Versioned):
    names: list[str]


def convention(metadata: Mapping[str, str] | None, file: str) -> str | None:
    if not metadata or CONVENTION not in metadata:
        return None
    return decode(metadata, CONVENTION, _Convention, file).framework


def labelled_convention(metadata: Mapping[str, str] | None) -> str | None:
    """What the `format` key, which transformers and Paddle's libraries write, says of a layout."""
    return {"pt": "torch", "pd": "paddle"}.get((metadata or {}).get("format", ""))


def encode_convention(framework: str | None) -> dict[str, str]:
    """A key of our own, since Paddle's libraries refuse a file with `format: pd`."""
    if framework is None:
        return {}
    return {CONVENTION: msgspec.json.encode(_Convention(_VERSION, framework)).decode()}


def scalar_weights(metadata: Mapping[str, str] | None, file: str) -> frozenset[str]:
    if not metadata or SCALAR_WEIGHTS not in metadata:
        return frozenset()
    return frozenset(decode(metadata, SCALAR_WEIGHTS, _Names, file, has_shapes=False).names)


def encode_scalar_weights(names: Collection[str]) -> dict[str, str]:
    if not names:
        return {}
    return {SCALAR_WEIGHTS: msgspec.json.encode(_Names(_VERSION, sorted(names))).decode()}


def without_ours(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if not key.startswith(PREFIX)}


def encode(
    ties: Sequence[Tie], checksums: dict[str, Checksum] | None, others: Mapping[str, str] = _NONE
) -> dict[str, str]:
    """Our keys for one file, with the `others` that it has, which its checksums cover too."""
    records = dict(others)
    if ties:
        records[TIES] = msgspec.json.encode(_Ties(_VERSION, list(ties))).decode()
    if checksums is not None:
        hashes = {key: _hash_of(text) for key, text in sorted(records.items())}
        records[CHECKSUMS] = msgspec.json.encode(_Checksums(_VERSION, checksums, hashes)).decode()
    return records


def _hash_of(text: str) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(text.encode())


def changed_records(metadata: Mapping[str, str] | None, file: str) -> list[str]:
    """Those of our keys that are missing, or are not as their checksums say."""
    if not metadata:
        return []
    if CHECKSUMS not in metadata:
        had_them = STEP in metadata and decode(metadata, STEP, Step, file).has_checksums
        return [CHECKSUMS] if had_them else []
    hashes = decode(metadata, CHECKSUMS, _Checksums, file).records
    return [key for key, known in hashes.items() if _hash_of(metadata.get(key, "")) != known]


def ties(metadata: Mapping[str, str] | None, file: str) -> list[Tie]:
    if not metadata or TIES not in metadata:
        return []
    return decode(metadata, TIES, _Ties, file).ties


def checksums(metadata: Mapping[str, str] | None, file: str) -> dict[str, Checksum] | None:
    if not metadata or CHECKSUMS not in metadata:
        return None
    return decode(metadata, CHECKSUMS, _Checksums, file).tensors


def decode(
    metadata: Mapping[str, str], key: str, kind: type[T], file: str, has_shapes: bool = True
) -> T:
    try:
        text = metadata[key].encode()
        version = msgspec.json.decode(text, type=Versioned).version
        if version > _NEWEST_VERSIONS.get(key, _VERSION):
            raise UnsupportedError(
                f"{printable(file)}: its {key} has version {version}; upgrade tensorhaul to read "
                "it, or if no later release wrote it, get the file again"
            )
        if has_shapes and json_outline.has_long_list(text):
            raise msgspec.ValidationError(f"a rank is over the limit of {MAX_RANK}")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise damaged(key, file, error) from None


def damaged(key: str, file: str, error: Exception) -> Exception:
    cause = f"its metadata {key} is damaged: {printable(str(error)[:200])}."
    return bad_file(file, f"{cause} Download or save it again.")
