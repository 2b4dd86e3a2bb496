"""The weighted average of checkpoints."""

import functools
import math
from collections.abc import Container, Sequence

import numpy as np

from tensorhaul._common.expression import Expression, Values
from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import Advice, listing, option, printable, quote
from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._compute.arithmetic import Elementwise, converted, rounded, working_dtype
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors
from tensorhaul._read.scales import is_scale


def average(
    models: Sequence[tuple[str, LazyTensors]],
    weights: Sequence[float],
    *,
    keep: Container[str] = (),
) -> LazyTensors:
    """The weighted mean of each float tensor, in the first model's dtype.

    Args:
        models: The name of each source, with its tensors.
        weights: One for each model. They are divided by their sum.
        keep: Names that are taken from the first model unchanged, as all integers are.
    """
    shares = _shares(weights)
    for model in models:
        _check(models[0], model)
    means: dict[object, LazyTensor] = {}  # so that what is tied in all stays tied
    result = dict(models[0][1])
    for name, first in result.items():
        if name in keep or first.dtype not in CASTABLE:
            continue
        parts = [tensors[name]._expression for _, tensors in models]
        identities = tuple(part.identity() for part in parts)
        if identities not in means:
            means[identities] = LazyTensor(_mean(parts, shares, first.dtype))
        result[name] = means[identities]
    return result


def _shares(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    if math.isfinite(total):
        total = math.fsum(weights)  # which is exact, but raises on infinities
    if total == 0 or not math.isfinite(total):
        raise ValueError(option("weights") + f" are divided by their sum, which cannot be {total}")
    return [weight / total for weight in weights]


def _mean(parts: Sequence[Expression], shares: Sequence[float], dtype: DType) -> Expression:
    """A running mean, which takes in one model at a time. One with no share is never read."""
    terms = [(part, share) for part, share in zip(parts, shares, strict=True) if share != 0]
    # With the negative shares last, the sum of the shares so far is never zero.
    terms.sort(key=lambda term: term[1] < 0)
    first, total = terms[0]
    if len(terms) == 1 and first.dtype is dtype:
        return first
    wide = working_dtype([part for part, _ in terms])
    mean = converted(first, wide)
    for part, share in terms[1:]:
        blend = functools.partial(_blend, total / (total + share), share / (total + share))
        mean = Elementwise(blend, [mean, converted(part, wide)])
        total += share
    return rounded(mean, dtype)


def _blend(old_share: float, new_share: float, old: Values, new: Values, *, out: Values) -> None:
    """Equal values stay as they are: arithmetic could round them, or turn a mask's -inf to NaN."""
    out[...] = np.where(old == new, old, old * old_share + new * new_share)


def _check(first: tuple[str, LazyTensors], other: tuple[str, LazyTensors]) -> None:
    (_, known), (source, tensors) = first, other
    both = f"{printable(first[0])} and {printable(source)}"
    if odd := sorted(known.keys() ^ tensors.keys()):
        raise NoMatchError(f"only one of {both} has {listing(odd)}; average models of one kind")
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    if scale := next((name for name in tensors if is_scale(name, dtypes.get)), None):
        cause = f"{quote(scale)} belongs to a quantised weight; pass "
        cure = Advice("dequantize=True", "--dequantize")
        raise UnsupportedError(f"{printable(source)}: {cause}" + cure)
    for name, tensor in tensors.items():
        if tensor.dtype.startswith(("F8", "F6", "F4")):
            raise UnsupportedError(
                f"{printable(source)}: {quote(name)} is {tensor.dtype} with no scale, and only "
                "wide floats are averaged; cast it in your framework first"
            )
        kinds = [f"{t.dtype} {t.shape}" for t in (known[name], tensor)]
        are_floats = {known[name].dtype, tensor.dtype} <= CASTABLE
        if known[name].shape != tensor.shape or not (are_floats or kinds[0] == kinds[1]):
            raise ValueError(
                f"{quote(name)} is {kinds[0]} and {kinds[1]} in {both}; average models of one kind"
            )
