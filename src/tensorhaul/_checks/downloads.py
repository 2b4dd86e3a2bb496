"""Compares files with the hashes that a download from the Hub left beside them."""

import hashlib
import os
import re
from typing import NamedTuple

from tensorhaul._read.pieces import range_pieces
from tensorhaul._storage.base import Store

_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")  # SHA-256; for a small file, git's own
_NOTES = os.path.join(".cache", "huggingface", "download")


class Download(NamedTuple):
    hash: str
    is_edited: bool = False  # whether the file was written to after its download


def download_of(path: str) -> Download | None:
    """What the Hub's cache, or a `--local-dir`, knows of a local file."""
    if os.path.islink(path):
        folder, name = os.path.split(os.readlink(path))
        if os.path.basename(folder) == "blobs" and _HASH.fullmatch(name):
            return Download(name)
    root, within = os.path.split(os.path.abspath(path))
    while not os.path.isdir(os.path.join(root, _NOTES)):
        root, name = os.path.split(root)
        if not name:
            return None
        within = os.path.join(name, within)
    try:
        with open(os.path.join(root, _NOTES, within + ".metadata")) as notes:
            _commit, known, downloaded = notes.read(1000).split()
        is_edited = os.stat(path).st_mtime - 1 > float(downloaded)  # as huggingface_hub judges it
    except (OSError, ValueError):
        return None
    return Download(known, is_edited) if _HASH.fullmatch(known) else None


def matches(store: Store, download: Download) -> bool:
    size = store.size or 0
    is_gits = len(download.hash) == 40
    state = (
        hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if is_gits else hashlib.sha256()
    )
    for piece in range_pieces(store, 0, size):
        state.update(piece.data)
    return state.hexdigest() == download.hash
