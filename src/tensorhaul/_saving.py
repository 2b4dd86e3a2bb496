"""`save` and `dumps`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from tensorhaul import _formats, _frameworks
from tensorhaul._engine import outgoing, write
from tensorhaul._engine.cast import cast_result, cast_target, warn_overflow
from tensorhaul._engine.progress import ProgressOption, metering
from tensorhaul._rules import Rule
from tensorhaul._storage import opening
from tensorhaul._storage.sinks import BytesSink
from tensorhaul._text import printable, quote
from tensorhaul.errors import UnsupportedError

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}: {quote(text)}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{what} is not valid Unicode: {quote(text)}") from None


def _declare(
    tensors: Tensors,
    name: str,
    dtype: object,
    metadata: Mapping[str, str] | None,
    module: Any,
    overflowed: set[str],
) -> tuple[list[outgoing.Outgoing], Any]:
    rule = Rule("dtype", dtype, cast_target)
    for key, value in (metadata or {}).items():
        _check_text(key, "a metadata key")
        _check_text(value, f"metadata {quote(key)}")
    declared = {}
    for key, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        _check_text(key, "a tensor's name")
        if key in declared:
            raise ValueError(f"duplicate tensor name {quote(key)}")
        framework = _frameworks.of(tensor)
        if framework is None:
            raise TypeError(f"{quote(key)} is a {type(tensor).__name__}, not a tensor")
        try:
            item = outgoing.from_tensor(key, tensor, framework)
        except UnsupportedError as error:
            raise UnsupportedError(f"{printable(name)}: tensor {quote(key)}: {error}") from None
        module.check(item)
        declared[key] = outgoing.converted(item, cast_result(item.dtype, rule(key)), overflowed)
    items = list(declared.values())
    return items, module.layout(items, metadata)


def save(
    tensors: Tensors,
    target: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    dtype: Any = None,
    overwrite: bool = True,
    durable: bool | None = None,
    format: str | None = None,
    progress: ProgressOption = False,
) -> None:
    """Write a checkpoint, all or nothing."""
    name = opening.check_target(target)
    module = _formats.module(_formats.choose(name, format))
    overflowed: set[str] = set()
    items, layout = _declare(tensors, name, dtype, metadata, module, overflowed)
    with (
        metering(progress, sum(item.nbytes for item in items), "Saving") as meter,
        contextlib.closing(opening.open_sink(target, overwrite, durable)) as sink,
    ):
        sink.reserve(write.file_size(layout, items))
        write.fill(layout, items, sink, meter)
        warn_overflow(overflowed, name)
        sink.commit()


def dumps(
    tensors: Tensors, *, metadata: Mapping[str, str] | None = None, dtype: Any = None
) -> bytes:
    """The bytes that `save` would write to a safetensors file."""
    overflowed: set[str] = set()
    module = _formats.module(_formats.SAFETENSORS)
    items, layout = _declare(tensors, "<bytes>", dtype, metadata, module, overflowed)
    sink = BytesSink()
    with metering(False, 0, "") as meter:
        sink.reserve(write.file_size(layout, items))
        write.fill(layout, items, sink, meter)
    warn_overflow(overflowed, "<bytes>")
    return sink.value()
