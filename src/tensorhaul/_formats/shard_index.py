"""The index that names each tensor's shard, and the names of shards."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._formats import annotations, json_outline
from tensorhaul._formats.base import Reader, bad_file
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._text import quote
from tensorhaul.errors import FormatError

MAX_INDEX = 100_000_000
MAX_VALUES = 5_000_000  # a name and its shard are two
SUFFIX = ".index.json"
_INDEX = re.compile(r"(?i)(.*)\.index(\.[\w-]+)?\.json")
_SHARD = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})(\.\w+)")


class Index(msgspec.Struct):
    files: dict[str, str]  # by tensor name; relative, with forward slashes
    aliases: list[str]  # tied names, which have no data of their own


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def indexed_name(name: str) -> str | None:
    """For an index's file name, that of the single file that it stands for."""
    match = _INDEX.fullmatch(name)
    if match is None:
        return None
    stem, suffix = posixpath.splitext(match[1])
    return f"{stem}{match[2] or ''}{suffix}"


def shard_name(single: str, number: int, count: int) -> str:
    stem, suffix = posixpath.splitext(single)
    return f"{stem}-{number:05d}-of-{count:05d}{suffix}"


def shard_of(name: str) -> tuple[str, int] | None:
    """For a shard's file name, that of the single file, and the number of shards."""
    match = _SHARD.fullmatch(name)
    return None if match is None else (match[1] + match[4], int(match[3]))


def parse(reader: Reader) -> Index:
    file = reader.name
    data = b"" if (reader.size or 0) > MAX_INDEX else reader.read(0, MAX_INDEX + 1)
    if max(reader.size or 0, len(data)) > MAX_INDEX:
        raise bad_file(file, f"it is over the limit of {MAX_INDEX} bytes for a shard index.")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if (first := found.setdefault(key, value)) is not value and first != value:
                raise bad_file(file, f"it lists {quote(key)} twice, differently. Remove one.")
        return found

    try:
        # The standard decoder, since it takes the byte order marks and UTF-16 of Windows.
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            data = data.decode(encoding).encode()
        if len(data) > MAX_VALUES and len(json_outline.outline(data)) > MAX_VALUES:
            cure = "If it is a shard index, pass a list of its shards."
            raise bad_file(file, f"it is over the limit of {MAX_VALUES} JSON values. {cure}")
        index = json.loads(data, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        meant = error.doc.lstrip().startswith("{") or '"weight_map"' in error.doc
        cause = None if meant else diagnose(data)
        place = f"{error.msg} at line {error.lineno}, column {error.colno}"
        raise bad_file(
            file, cause or f"the index is not valid JSON: {place}. Correct it."
        ) from None
    except FormatError:
        raise
    except (ValueError, RecursionError):
        cause = diagnose(data) or "the index is not JSON in UTF-8. Save it again as UTF-8."
        raise bad_file(file, cause) from None

    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict):
        raise bad_file(file, 'it has no "weight_map" object, so it is not a shard index.')
    paths: dict[str, str] = {}
    for name, shard in files.items():
        if not isinstance(shard, str):
            raise bad_file(file, f"the shard of {quote(name)} is {quote(shard)}, not a file name.")
        if shard not in paths:
            paths[shard] = _inside(shard, file)
        files[name] = paths[shard]
    metadata = index.get("metadata")
    recorded = metadata.get(annotations.TIES) if isinstance(metadata, dict) else None
    ties = annotations.ties({annotations.TIES: recorded} if isinstance(recorded, str) else {}, file)
    return Index(files, [tie.alias for tie in ties])


def _inside(shard: str, file: str) -> str:
    path = posixpath.normpath(shard.strip().replace("\\", "/"))
    if re.match(r"/|\.\.?(/|$)|\w+:", path) or not path.isprintable():
        cause = f"it names {quote(shard)}, which is not a file inside its folder."
        raise bad_file(file, f"{cause} Put the shard beside the index, and name it alone.")
    return path


def encode(files: Mapping[str, str], total_size: int, ties: list[annotations.Tie]) -> bytes:
    metadata = {"total_size": total_size, **annotations.encode(ties, None)}
    return json.dumps({"metadata": metadata, "weight_map": files}, indent=2).encode() + b"\n"
