"""Replaces a base's tokenizer with that of an adapter which added tokens."""

import re

from tensorhaul._catalog.model_folder import is_plain
from tensorhaul._storage.folder import Folder

_OF_A_TOKENIZER = re.compile(
    r"(?s)tokenizer.*|(special_tokens_map|added_tokens|tekken)\.json|chat_template\.(jinja|json)"
    r"|vocab\..+|merges\.txt|.+\.(model|spm|tiktoken)"
)
# Each lists the added tokens, so the base's must not stay beside the adapter's other files.
WITH_ADDED_TOKENS = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")


def names_in(folder: Folder) -> list[str]:
    names = filter(is_plain, folder.contents()[0])
    return sorted(name for name in names if _OF_A_TOKENIZER.fullmatch(name))
