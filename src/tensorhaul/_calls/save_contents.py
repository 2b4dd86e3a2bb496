"""Turns whatever `save` is given into tensors with their facts."""

from collections.abc import Mapping
from typing import Any

from tensorhaul._calls.sources import counters_to_keep
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.conventions import check_convention
from tensorhaul._frameworks.roles import Model
from tensorhaul._lazy.tensor import lazy_tensors
from tensorhaul._read.session import Handle
from tensorhaul._read.slices import Slice
from tensorhaul._write.contents import Contents
from tensorhaul._write.facts import Facts, facts_of


def contents_of(tensors: Any, convention: str | None) -> Contents:
    check_convention(convention)
    if (model := frameworks.as_model(tensors)) is not None:
        return _of_model(model, convention)
    if convention is not None:
        raise TypeError("convention looks at a model's layers; pass the module or the layer")
    if isinstance(tensors, Handle):
        return _of_checkpoint(tensors)
    if _is_nested(tensors) and (tree := frameworks.tree_holder(tensors)) is not None:
        is_flaxs = any(name.rpartition(".")[2] == "kernel" for name in tree.tensors)
        return Contents(dict(tree.tensors), Facts(convention="flax" if is_flaxs else None))
    return Contents(tensors, Facts())


def _is_nested(tensors: Any) -> bool:
    """Flax's own mappings are not dicts, and may hold variables."""
    if not isinstance(tensors, dict):
        return isinstance(tensors, Mapping)
    return any(isinstance(value, Mapping | list | tuple) for value in tensors.values())


def _of_model(model: Model, convention: str | None) -> Contents:
    state = dict(model.state())
    own = frameworks.of_model(model.module).convention
    convention = convention or own
    if convention != own:
        from tensorhaul._fill import porting

        state = porting.as_the_others(model.module, state, convention)
    metadata = {"format": "pt"} if convention == "torch" else {}  # transformers looks for it
    facts = Facts(convention=convention, buffers=frozenset(model.buffers()))
    return Contents(state, facts, metadata)


def _of_checkpoint(handle: Handle) -> Contents:
    catalog = handle._catalog
    tensors: dict[str, Any] = {}
    for name, stored in catalog.tensors.items():
        tensors[name] = Slice(handle._session, stored)
    if counters := counters_to_keep(handle):
        uncast = lazy_tensors(catalog)
        tensors.update({name: uncast[name] for name in counters})
    return Contents(tensors, facts_of(catalog), catalog.own_metadata())
