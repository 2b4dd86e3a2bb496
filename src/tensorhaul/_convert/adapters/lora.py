"""Makes an adapter's edits to a model's parameters, so that the result is the trained model.

An adapter changes one layer at a time, even where layers share a weight. So each name gets its own
change, and names stay tied only if their changes are equal.
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from tensorhaul._common.text.messages import option, quote
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._convert.adapters import stacking
from tensorhaul._convert.adapters.adapter import Adapter, Saved, Tokens, Update, swapped
from tensorhaul._convert.models.model import Base, Change, Merged, Model
from tensorhaul._convert.models.places import are_equal, changed, in_dtype
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors, square_root

_MOST_COMPARED = 4  # of the different saved tensors of one tie


def merged(base: Base, adapter: Adapter, scale: float, first: LazyTensors) -> Merged:
    """The base's tensors with the adapter added, and then those that only the adapter has.

    `first` has them as they were before any adapter.
    """
    if not math.isfinite(scale):
        raise ValueError(option("scale") + f" is a finite number, not {scale}")
    model, edits = adapter.fitted_to(base)
    merge = _Merge(base, adapter, model)
    saved = edits.saved
    if first is not base.tensors:
        saved = stacking.on_top_of_earlier(edits, model, first, base.tensors, adapter.where)
    merge.replace(saved)
    for tokens in edits.tokens:
        merge.replace_rows(tokens)
    for update in edits.updates:
        merge.add(update, float(scale) * update.scaling)
    return msgspec.structs.replace(
        model.merged(merge.changes), has_trained_tokens=bool(edits.tokens)
    )


class _Merge:
    def __init__(self, base: Base, adapter: Adapter, model: Model) -> None:
        self._base = base
        self._adapter = adapter
        self._model = model
        self.changes: dict[str, Change] = {}
        # For the first name of each tie: its latest update, the change before, and the one after.
        self._last_updates: dict[str, tuple[Update, Change | None, Change]] = {}

    def replace(self, saved: list[Saved]) -> None:
        """A name's own tensor comes before one that it gets through a tie."""
        known: dict[str, list[Change]] = {}
        own = {}
        for name, tensor, is_copy in saved:
            if tensor.dtype in CASTABLE and self._model.is_quantized(name):
                # Its scales would stay, and be applied to the new values.
                raise self._adapter.quantized(name)
            ties = self._model.ties_of(name)
            others = known.setdefault(ties[0], [])
            change = next((other for other in others if are_equal(other.tensor, tensor)), None)
            if change is None:
                change = Change(tensor, is_apart=is_copy)
                others.append(change)
                del others[:-_MOST_COMPARED]
            own[name] = change
            if not is_copy and name not in self.changes:
                self.changes |= dict.fromkeys(ties, change)
        self.changes |= own

    def replace_rows(self, tokens: Tokens) -> None:
        names = self._model.ties_of(tokens.name) if tokens.follows_ties else [tokens.name]
        results: dict[Change | None, Change] = {}
        for name in names:
            before = self.changes.get(name)
            if before not in results:
                weight = self._with_rows(self._current(name), tokens)
                results[before] = Change(weight, is_apart=not tokens.follows_ties)
            self.changes[name] = results[before]

    def _with_rows(self, weight: LazyTensor, tokens: Tokens) -> LazyTensor:
        if tokens.rows.shape[1:] != weight.shape[1:]:
            raise self._adapter.misfit(tokens.name, tokens.rows.shape, weight.shape)
        if max(tokens.indices) >= weight.shape[0]:
            raise ValueError(
                f"{self._adapter.where} trained token {max(tokens.indices)}, but "
                f"{quote(tokens.name)} has {weight.shape[0]} rows. Merge it into the base as it "
                "was saved after resizing, or save the adapter with the whole embedding, as "
                "save_embedding_layers=True does unless the head has a LoRA."
            )
        rows = in_dtype(tokens.rows, weight.dtype)
        parts = []
        done = 0
        for index, position, count in _runs(tokens.indices):
            parts += [weight[done:index], rows[position : position + count]]
            done = index + count
        parts.append(weight[done:])
        return concatenate([part for part in parts if part.shape[0]])

    def add(self, update: Update, factor: float) -> None:
        name = update.name
        before = self.changes.get(name)
        weight = self._current(name)
        if not update.fits(weight.shape):
            raise self._adapter.misfit(name, update.shape(), weight.shape)
        if factor == 0 and update.magnitude is None:
            return  # zero times an infinity would be NaN
        tie = self._model.ties_of(name)[0]
        last = self._last_updates.get(tie)
        if last is not None and last[1] is before and _is_same_update(last[0], update):
            self.changes[name] = last[2]
        elif before is None and update.magnitude is None:
            self.changes[name] = Change(_gain(update, factor).reshape(weight.shape), is_added=True)
        else:
            self.changes[name] = Change(_updated(weight, update, factor))
        self._last_updates[tie] = update, before, self.changes[name]
        if update.bias is not None and factor != 0:
            bias, gain = update.bias
            self.changes[bias] = Change(self._current(bias) + gain * factor)

    def _current(self, name: str) -> LazyTensor:
        change = self.changes.get(name)
        if change is None or change.is_added:
            old = self._adapter.weight(self._model, self._base, name)
            return old if change is None else changed(old, change)
        return changed(self._model.value(name), change)


def _runs(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """Rows that follow each other on both sides: the first index, its position, and how many."""
    runs: list[tuple[int, int, int]] = []
    for position in sorted(range(len(indices)), key=indices.__getitem__):
        if runs:
            index, start, count = runs[-1]
            if (index + count, start + count) == (indices[position], position):
                runs[-1] = index, start, count + 1
                continue
        runs.append((indices[position], position, 1))
    return runs


def _factors(update: Update, up: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Left and right, in the weight's layout."""
    if update.has_inputs_first:
        return swapped(update.down), swapped(up)
    return up, update.down


def _gain(update: Update, factor: float) -> LazyTensor:
    left, right = _factors(update, update.up * factor)
    return left @ right


def _updated(weight: LazyTensor, update: Update, factor: float) -> LazyTensor:
    result = weight.reshape(update.shape())
    if factor != 0:
        result = result + _gain(update, factor)
    if update.magnitude is not None:
        result = _with_magnitude(result, update.magnitude, update.has_inputs_first)
    return result.reshape(weight.shape)


def _with_magnitude(weight: LazyTensor, magnitude: LazyTensor, is_flipped: bool) -> LazyTensor:
    """DoRA gives each output's weights a learnt length."""
    rows = weight.T if is_flipped else weight
    lengths = square_root((rows * rows) @ np.ones((rows.shape[1], 1), np.float32))
    rows = rows * (magnitude.reshape(-1, 1) / lengths)
    return rows.T if is_flipped else rows


def _is_same_update(one: Update, other: Update) -> bool:
    """Tied layers that were trained as one list their update twice."""
    if one.scaling != other.scaling:
        return False
    pairs = list(zip(_factors(one, one.up), _factors(other, other.up), strict=True))
    if one.magnitude is not None and other.magnitude is not None:
        if one.has_inputs_first != other.has_inputs_first:
            return False
        pairs.append((one.magnitude, other.magnitude))
    return all(are_equal(ours, theirs) for ours, theirs in pairs)
