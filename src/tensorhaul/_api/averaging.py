"""The weighted average of checkpoints."""

import functools
import math
import operator
from collections.abc import Sequence

from tensorhaul._common.dtypes import CASTABLE
from tensorhaul._common.errors import NoMatchError, UnsupportedError
from tensorhaul._common.messages import listing, printable, quote
from tensorhaul._read.cast_rule import is_scale
from tensorhaul._read.lazy import LazyTensor, Tensors


def average(models: Sequence[tuple[str, Tensors]], weights: Sequence[float]) -> Tensors:
    """Each comes with its source's name. Counters and other integers are the first one's."""
    total = math.fsum(weights)
    if not (total and math.isfinite(total)):
        raise ValueError(f"--weights are divided by their sum, which cannot be {total}")
    for model in models:
        _check(models[0], model)
    made: dict[object, LazyTensor] = {}  # so that what is tied in all stays tied
    result = dict(models[0][1])
    for name, first in result.items():
        if first.dtype in CASTABLE:
            parts = [tensors[name] for _, tensors in models]
            terms = (part * (weight / total) for part, weight in zip(parts, weights, strict=True))
            key = tuple(part._expression.identity() for part in parts)
            result[name] = made.setdefault(key, functools.reduce(operator.add, terms))
    return result


def _check(first: tuple[str, Tensors], other: tuple[str, Tensors]) -> None:
    (_, known), (source, tensors) = first, other
    both = f"{printable(first[0])} and {printable(source)}"
    if odd := sorted(known.keys() ^ tensors.keys()):
        raise NoMatchError(f"only one of {both} has {listing(odd)}; average models of one kind")
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if is_scale(name, dtypes.get) or tensor.dtype.startswith(("F8", "F6", "F4")):
            cause = f"{quote(name)} belongs to a quantised weight; pass --dequantize"
            raise UnsupportedError(f"{printable(source)}: {cause}")
        kinds = [f"{t.dtype} {t.shape}" for t in (known[name], tensor)]
        are_floats = {known[name].dtype, tensor.dtype} <= CASTABLE
        if known[name].shape != tensor.shape or not (are_floats or kinds[0] == kinds[1]):
            raise ValueError(
                f"{quote(name)} is {kinds[0]} and {kinds[1]} in {both}; average models of one kind"
            )
