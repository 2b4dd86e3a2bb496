"""Keeps what earlier adapters changed from being undone by the tensors that a later one saved."""

from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import listing, quote, warn
from tensorhaul._convert import embeddings
from tensorhaul._convert.adapters.adapter import Edits, Saved
from tensorhaul._convert.models.model import Model
from tensorhaul._convert.models.places import are_equal, in_dtype
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors


def on_top_of_earlier(
    edits: Edits, model: Model, first: LazyTensors, present: LazyTensors, where: str
) -> list[Saved]:
    """The tensors to put in place. `first` has the base's before any adapter, and `present` now.

    PEFT saves a frozen embedding and head along with an adapter. That is no change of its own.
    """
    embedding = first.get(embeddings.input_name(first) or "")  # which a new head was tied to
    originals = {
        _identity(tensor): first.get(name, embedding)
        for name, tensor in present.items()
        if name not in first or _identity(first[name]) != _identity(tensor)
    }

    def changed_in(name: str) -> list[object]:
        current = model.value(name)
        return [] if current is None else _among(current._expression, originals)

    result = []
    replaced = [tokens.name for tokens in edits.tokens if changed_in(tokens.name)]
    for item in edits.saved:
        current = model.value(item.name)
        if current is not None and (changed := changed_in(item.name)):
            original = originals[changed[0]]
            if original is not None and _is_frozen_copy(item.tensor, original, current):
                item = _with_new_rows(item, current, original.shape[0], where)
            elif not are_equal(item.tensor, in_dtype(current, item.tensor.dtype)):
                replaced.append(item.name)
        result.append(item)
    if replaced:
        warn(
            f"{where} holds all or some rows of {listing(dict.fromkeys(replaced))}, which replaces "
            "what earlier adapters changed there; if one of those grew the vocabulary, put it last"
        )
    return result


def _with_new_rows(frozen: Saved, current: LazyTensor, old_rows: int, where: str) -> Saved:
    """The current values, and the frozen copy's rows for tokens that are newer still."""
    rows = current.shape[0]
    saved = in_dtype(frozen.tensor, current.dtype)
    if old_rows < rows and not are_equal(saved[old_rows:rows], current[old_rows:]):
        warn(
            f"{where} was trained with other rows for the added tokens of {quote(frozen.name)} "
            "than an earlier adapter gives them, which are kept"
        )
    has_more = saved.shape[0] > rows
    return frozen._replace(tensor=concatenate([current, saved[rows:]]) if has_more else current)


def _identity(tensor: LazyTensor) -> object:
    return tensor._expression.identity()


def _among(expression: Expression, identities: dict[object, LazyTensor | None]) -> list[object]:
    """Those of the identities that a value is made from."""
    if expression.identity() in identities:
        return [expression.identity()]
    return [found for source in expression.inputs for found in _among(source, identities)]


def _is_frozen_copy(saved: LazyTensor, original: LazyTensor, current: LazyTensor) -> bool:
    """Whether it has the original's values, and perhaps rows for new tokens after them."""
    if not saved.shape or saved.shape[1:] != current.shape[1:]:
        return False
    if not original.shape or not original.shape[0] <= current.shape[0] <= saved.shape[0]:
        return False
    return are_equal(saved[: original.shape[0]], in_dtype(original, saved.dtype))
