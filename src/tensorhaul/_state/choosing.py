"""The part of a saved state that a call of `load_state` asks for."""

from typing import Any

from tensorhaul._calls.name_rules import NameRules
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._formats.restructuring import leaves
from tensorhaul._formats.structure import TensorRef
from tensorhaul._write.facts import facts_of


def chosen(catalog: Catalog, rules: NameRules) -> tuple[Catalog, Any]:
    """The tensors that the rules keep, and the structure that `convert` would give them."""
    if not rules.are_set and not catalog.is_dequantized:
        return catalog, catalog.structure()
    (new_names,) = rules.new_names([catalog.tensors], catalog.name)
    view = catalog.renamed(new_names)
    state = facts_of(catalog).following(new_names, catalog.name).state
    if state is not None:
        return view, state.root
    origins = {tensor.name: tensor.framework for _, tensor in leaves(catalog.structure())}
    return view, {new: TensorRef(new, origins.get(old, "numpy")) for old, new in new_names.items()}
