"""Names of shards that no two saves share. Such a file counts only if an index names it."""

import os
import re

_UNIQUE = re.compile(r"(?s)(.*)-\d{5,6}-save-[0-9a-f]{12}(\.[^.]*|)")


def unique_name(single: str, number: int, tag: str) -> str:
    stem, suffix = os.path.splitext(single)
    return f"{stem}-{number:05d}-save-{tag}{suffix}"


def single_of(name: str) -> str | None:
    """For a unique name, that of the checkpoint as one file."""
    return (match := _UNIQUE.fullmatch(name)) and match[1] + match[2]
