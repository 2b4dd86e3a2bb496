"""Turns whatever `save` is given into tensors with their facts."""

from typing import Any

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._calls.sources import counters_to_keep, lazy_tensors
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.conventions import check_convention
from tensorhaul._frameworks.roles import Model
from tensorhaul._write.contents import Contents
from tensorhaul._write.facts import Facts, facts_of


def contents_of(tensors: Any, convention: str | None) -> Contents:
    check_convention(convention)
    role = frameworks.role_of(tensors) if hasattr(tensors, "state_dict") else None
    if isinstance(role, Model):
        return _of_model(role, convention)
    if convention is not None:
        raise TypeError("convention looks at a model's layers; pass the module or the layer")
    if isinstance(tensors, Checkpoint):
        return _of_checkpoint(tensors)
    return Contents(tensors, Facts())


def _of_model(model: Model, convention: str | None) -> Contents:
    state = dict(model.state())
    own = frameworks.of_model(model.module).name
    convention = convention or own
    if convention != own:
        from tensorhaul._fill import porting

        state = porting.as_the_others(state, porting.counterparts_of(model.module, state))
    metadata = {"format": "pt"} if convention == "torch" else {}  # transformers looks for it
    facts = Facts(convention=convention, buffers=frozenset(model.buffers()))
    return Contents(state, facts, metadata)


def _of_checkpoint(checkpoint: Checkpoint[Any]) -> Contents:
    tensors: dict[str, Any] = {name: checkpoint.slice(name) for name in checkpoint}
    if counters := counters_to_keep(checkpoint):
        uncast = lazy_tensors(checkpoint._catalog)
        tensors.update({name: uncast[name] for name in counters})
    return Contents(tensors, facts_of(checkpoint._catalog), checkpoint.metadata)
