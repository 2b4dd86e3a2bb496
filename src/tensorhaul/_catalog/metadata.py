"""Metadata whose long values are decoded when they are asked for."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any


class DeferredMetadata(dict[str, Any]):
    """A dict of strings to its users. Inside, a value may be a function that gives the string."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value() if callable(value) else value

    def __iter__(self) -> Iterator[str]:  # so that `dict(...)` and `|` go through `__getitem__`
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def pop(self, key: str, *default: Any) -> Any:
        value = self[key] if key in self or not default else default[0]
        super().pop(key, None)
        return value

    __eq__ = Mapping.__eq__
    get = Mapping.get  # type: ignore[assignment]
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]
    popitem = MutableMapping.popitem
    setdefault = MutableMapping.setdefault
