"""Keeps what earlier adapters changed from being undone by the tensors that a later one saved."""

from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import listing, warn
from tensorhaul._convert import embeddings
from tensorhaul._convert.adapters.adapter import Saved
from tensorhaul._convert.models.model import Model
from tensorhaul._convert.models.places import are_equal, in_dtype
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors


def on_top_of_earlier(
    saved: list[Saved], model: Model, first: LazyTensors, present: LazyTensors, where: str
) -> list[Saved]:
    """`first` has the base's tensors before any adapter, and `present` has them now.

    PEFT saves a frozen embedding and head along with an adapter. That is no change of its own.
    """
    embedding = first.get(embeddings.input_name(first) or "")  # which a new head was tied to
    originals = {
        _identity(tensor): first.get(name, embedding)
        for name, tensor in present.items()
        if name not in first or _identity(first[name]) != _identity(tensor)
    }
    result = []
    undone = []
    for item in saved:
        current = model.value(item.name)
        changed = [] if current is None else _among(current._expression, originals)
        if current is None or not changed:
            result.append(item)
        elif _is_frozen_copy(item.tensor, originals[changed[0]], current):
            new_rows = in_dtype(item.tensor[current.shape[0] :], current.dtype)
            tensor = concatenate([current, new_rows]) if new_rows.shape[0] else current
            result.append(item._replace(tensor=tensor))
        else:
            result.append(item)
            undone.append(item.name)
    if undone:
        warn(f"{where} holds {listing(undone)} whole, which replaces what earlier adapters changed")
    return result


def _identity(tensor: LazyTensor) -> object:
    return tensor._expression.identity()


def _among(expression: Expression, identities: dict[object, LazyTensor | None]) -> list[object]:
    """Those of the identities that a value is made from."""
    if expression.identity() in identities:
        return [expression.identity()]
    return [found for source in expression.inputs for found in _among(source, identities)]


def _is_frozen_copy(saved: LazyTensor, original: LazyTensor | None, current: LazyTensor) -> bool:
    """Whether it has the original's values, and perhaps rows for new tokens after them."""
    if original is None or not saved.shape or saved.shape[1:] != current.shape[1:]:
        return False
    if not original.shape or not original.shape[0] <= current.shape[0] <= saved.shape[0]:
        return False
    return are_equal(saved[: original.shape[0]], in_dtype(original, saved.dtype))
