"""Finds a language model's token embedding and output head, by transformers' names for them."""

import re
from collections.abc import Iterable

_HEADS = re.compile(r"(?s)(.*\.)?(lm_head|embed_out|proj_out|predictions\.decoder)\.weight")
_INPUTS = ("shared", "embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings")


def is_head(name: str) -> bool:
    return _HEADS.fullmatch(name) is not None


def is_like_one(name: str) -> bool:
    return re.search(r"(?i)emb|\b(wte|wpe|shared|lm_head)\b", name) is not None


def input_name(names: Iterable[str]) -> str | None:
    layers = {name.rpartition(".")[0].rpartition(".")[2]: name for name in names}
    return next((layers[layer] for layer in _INPUTS if layer in layers), None)
