"""URLs, and the `storage_options` that travel with them."""

import re
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from tensorhaul._common.text.messages import printable

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


class _Url(str):
    """A URL with options, which goes wherever a path does. Text made from it has no options."""

    options: Mapping[str, Any]

    def __new__(cls, text: str, options: Mapping[str, Any]) -> Self:
        url = super().__new__(cls, text)
        url.options = options
        return url


def is_url(source: object) -> bool:
    return isinstance(source, str) and "://" in source and _URL.match(source) is not None


def with_options(source: T, options: StorageOptions) -> T:
    """Attach options to a source, a list of them, or a target. What is no URL stays as it is.

    A key that is the start of a URL holds options for such URLs alone.
    """
    if options is None:
        return source
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise TypeError('storage_options is a mapping, such as {"region": "eu-west-1"}')
    result: Any = source
    if isinstance(source, list | tuple):
        result = [with_options(item, options) for item in source]
    elif isinstance(source, str) and is_url(source):
        result = _Url(source, _options_for(source, options))
    return result  # type: ignore[no-any-return]


def _options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The general options, under those for each start of this URL. The longest start wins."""
    chosen = {key: value for key, value in options.items() if not is_url(key)}
    starts = [key for key in options if is_url(key) and _is_under(url, key)]
    for start in sorted(starts):
        chosen |= options[start]
    return chosen


def _is_under(url: str, start: str) -> bool:
    """Whether a URL starts so, by whole names: a bucket's keys must not go to a longer name."""
    return (url + "/").startswith(start.removesuffix("/") + "/")


def options_of(path: object) -> Mapping[str, Any]:
    return path.options if isinstance(path, _Url) else {}


def local_path(path: str) -> str:
    """The path that a file:// URL stands for. Any other text stays as it is."""
    if path[:7].lower() != "file://":
        return path
    from urllib.request import url2pathname

    host, slash, rest = path[7:].partition("/")
    if host not in ("", "localhost") or not slash:
        raise ValueError(f"{printable(path)} names a host; write file:///the/whole/path")
    return url2pathname(slash + rest)
