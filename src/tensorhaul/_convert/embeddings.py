"""Finds a language model's token embedding and output head, by transformers' names for them."""

import itertools
import re
from collections.abc import Collection, Iterable

_HEADS = re.compile(r"(?s)(.*\.)?(lm_head|embed_out|proj_out|predictions\.decoder)\.weight")
_INPUTS = ("shared", "embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings")
# An encoder may have an embedding of its own, and so may a layer that predicts further tokens.
_OF_OTHER_PARTS = (re.compile(r"encoder\."), re.compile(r"\.\d+\."))


def is_head(name: str) -> bool:
    return _HEADS.fullmatch(name) is not None


def may_be_tied(name: str) -> bool:
    return is_head(name) or _layer_of(name) in _INPUTS


def is_like_one(name: str) -> bool:
    return re.search(r"(?i)emb|\b(wte|wpe|shared|lm_head)\b", name) is not None


def input_name(names: Iterable[str]) -> str | None:
    layers = {_layer_of(name): name for name in names}
    return next((layers[layer] for layer in _INPUTS if layer in layers), None)


def tied_name(names: Collection[str]) -> str | None:
    """The embedding that a tied head would share, unless that is unclear."""
    any_input = input_name(names)
    if any_input is None:
        return None
    candidates = [name for name in names if _layer_of(name) == _layer_of(any_input)]
    for is_another in _OF_OTHER_PARTS:
        candidates = list(itertools.filterfalse(is_another.search, candidates)) or candidates
    return candidates[0] if len(candidates) == 1 else None


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]
