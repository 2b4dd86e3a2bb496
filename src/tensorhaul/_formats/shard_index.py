"""The index that names each tensor's shard, and the names of shards."""

import json
import os
import posixpath
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import quote
from tensorhaul._formats import annotations, json_outline
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._formats.stored_tensor import ByteSource

MAX_INDEX = 100_000_000
MAX_VALUES = 5_000_000  # a name and its shard are two
MAX_SHARDS = 999_999
# The stems under which libraries look for a model's weights, and for variants of them.
STANDARD_STEMS = (
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "adapter_model",
    "model_state",
)
_INDEX = re.compile(r"(?is)(?P<stem>.*)(?P<suffix>\.\w+)\.index(?P<variant>\..+)?\.json")
_OLD_DIFFUSERS_INDEX = re.compile(
    r"(?P<stem>diffusion_pytorch_model)(?P<suffix>\.safetensors|\.bin)(?P<variant>\..+)\.index\.json"
)
_SHARD = re.compile(r"(?s)(.*)-(\d{5,6})-of-(\d{5,6})(\.\w+)")


class Index(msgspec.Struct):
    files: dict[str, str]  # by tensor name; relative, with forward slashes
    aliases: list[str]  # tied names, which have no data of their own
    delta_encoding: object = None  # set where the tensors are changes to another checkpoint


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def holds_data(reader: ByteSource) -> bool:
    """Whether a file with an index's name is a checkpoint itself. No JSON starts like these."""
    start = reader.read(0, 8)
    return start[4:] == bytes(4) or start.startswith((b"\x80", b"PK"))


def indexed_name(name: str) -> str | None:
    """For an index's file name, that of the single file that it stands for."""
    match = _OLD_DIFFUSERS_INDEX.fullmatch(name) or _INDEX.fullmatch(name)
    if match is None:
        return None
    return match["stem"] + (match["variant"] or "") + match["suffix"]


def index_names(single: str) -> list[str]:
    """Every name that the index for `single` may have, in the order that a reader tries them."""
    names = [f"{single}.index.json"]  # for a variant, what version 0.1 wrote
    if variant := _variant(single):
        stem, label, suffix = variant
        names.append(f"{stem}.{suffix}.index.{label}.json")
        old_name = f"{stem}.{suffix}.{label}.index.json"
        if _OLD_DIFFUSERS_INDEX.fullmatch(old_name):
            names.append(old_name)
    return list(dict.fromkeys(names))


def index_name(single: str) -> str:
    """The name under which the index for `single` is written."""
    names = index_names(single)
    # Only a standard stem has variants; `llama-3.1` is just a name.
    is_variant = len(names) > 1 and single.partition(".")[0] in STANDARD_STEMS
    return names[1] if is_variant else names[0]


def _variant(single: str) -> tuple[str, ...] | None:
    """The three parts of a name such as `model.fp16.safetensors`."""
    match = re.fullmatch(r"(?s)([^.]+)\.(.+)\.(\w+)", single)
    return None if match is None else match.groups()


def shard_name(single: str, number: int, count: int) -> str:
    stem, _, suffix = single.rpartition(".")
    return f"{stem}-{number:05d}-of-{count:05d}.{suffix}"


def sibling_shard(shard: str, number: int) -> str:
    """The name of another shard of the same set, whose writer may have padded the count."""
    match = _SHARD.fullmatch(shard)
    assert match is not None
    stem, digits, count, suffix = match.groups()
    width = len(digits) if digits.startswith("0") else 5
    return f"{stem}-{number:0{width}d}-of-{count}{suffix}"


def shard_order(name: str) -> str:
    """A key that sorts shard 100000 after shard 99999."""
    return re.sub(r"-(\d{5})(?=-of-\d{6}\.)", r"-0\1", name)


def shard_of(name: str) -> tuple[str, int] | None:
    """For a shard's file name, that of the single file, and the number of shards."""
    match = _SHARD.fullmatch(name)
    if match is None:
        return None
    stem, _number, count, suffix = match.groups()
    return stem + suffix, int(count)


def parse(reader: ByteSource) -> Index:
    """Read and check an index. Every shard that it names lies inside its folder."""
    file = reader.name
    index = _decode_json(_read_all(reader), file)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict):
        raise bad_file(file, 'it has no "weight_map" object, so it is not a shard index.')
    paths: dict[str, str] = {}  # each shard is checked once
    for name, shard in files.items():
        if not isinstance(shard, str):
            raise bad_file(file, f"the shard of {quote(name)} is {quote(shard)}, not a file name.")
        if shard not in paths:
            paths[shard] = inside(shard, file)
        files[name] = paths[shard]

    metadata = index.get("metadata")
    if not isinstance(metadata, dict):
        metadata = {}
    aliases = []
    if isinstance(metadata.get(annotations.TIES), str):
        ties = annotations.ties({annotations.TIES: metadata[annotations.TIES]}, file)
        aliases = [tie.alias for tie in ties]
    return Index(files, aliases, delta_encoding=metadata.get("delta_encoding"))


def _read_all(reader: ByteSource) -> bytes:
    if (reader.size or 0) <= MAX_INDEX:
        data = reader.read(0, MAX_INDEX + 1)  # a stream's size is not known before
        if len(data) <= MAX_INDEX:
            return data
    raise bad_file(reader.name, f"it is over the limit of {MAX_INDEX} bytes for a shard index.")


def _decode_json(data: bytes, file: str) -> Any:
    """Decode an index's text, in which a key may be repeated only with the same value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            first = found.setdefault(key, value)
            if first is not value and first != value:
                raise bad_file(file, f"it lists {quote(key)} twice, differently. Remove one.")
        return found

    try:
        # The standard decoder, since it takes the byte order marks and UTF-16 of Windows.
        encoding = json.detect_encoding(data)
        if not encoding.startswith("utf-8"):
            data = data.decode(encoding).encode()
        if _has_too_many_values(data):
            cure = "If it is a shard index, pass a list of its shards."
            raise bad_file(file, f"it is over the limit of {MAX_VALUES} JSON values. {cure}")
        return json.loads(data, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        looks_like_index = error.doc.lstrip().startswith("{") or '"weight_map"' in error.doc
        diagnosis = None if looks_like_index else diagnose(data)
        place = f"{error.msg} at line {error.lineno}, column {error.colno}"
        cause = diagnosis or f"the index is not valid JSON: {place}. Correct it."
        raise bad_file(file, cause) from None
    except FormatError:
        raise
    except (ValueError, RecursionError):
        cause = diagnose(data) or "the index is not JSON in UTF-8. Save it again as UTF-8."
        raise bad_file(file, cause) from None


def inside(shard: str, file: str) -> str:
    """The normalised path of a shard that `file` names. Raises if it leaves the folder."""
    numbered = shard_of(shard)
    if numbered and os.path.basename(file) in index_names(numbered[0]):
        return shard  # it differs from the index's own name only in its ending
    path = posixpath.normpath(shard.strip().replace("\\", "/"))
    on_a_drive = sys.platform == "win32" and ":" in path
    if re.match(r"/|\.\.?(/|$)|\w+:/", path) or on_a_drive or not path.isprintable():
        cause = f"it names {quote(shard)}, which is not a file inside its folder."
        raise bad_file(file, f"{cause} Put the shard beside the index, and name it alone.")
    return path


def _has_too_many_values(data: bytes) -> bool:
    return len(data) > MAX_VALUES and len(json_outline.outline(data)) > MAX_VALUES


def encode(files: Mapping[str, str], total_size: int, ties: list[annotations.Tie]) -> bytes:
    metadata = {"total_size": total_size, **annotations.encode(ties, None)}
    data = json.dumps({"metadata": metadata, "weight_map": files}, indent=2).encode() + b"\n"
    if len(data) > MAX_INDEX or _has_too_many_values(data):
        raise ValueError(
            f"the index of {len(files)} tensors would have {len(data)} bytes, and readers take up "
            f"to {MAX_INDEX} bytes and {MAX_VALUES // 2} tensors; save them as several checkpoints"
        )
    return data
