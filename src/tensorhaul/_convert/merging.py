"""A merge: checkpoints are averaged, and then adapters are added to the result."""

import contextlib
import numbers
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import folder_of
from tensorhaul._common.text.messages import Advice, option, printable, quote, warn
from tensorhaul._convert.adapters.applying import adapted
from tensorhaul._convert.adapters.opening import is_adapter
from tensorhaul._convert.averaging import average
from tensorhaul._convert.edits import Edits
from tensorhaul._convert.model_source import ModelSource, weights_of
from tensorhaul._convert.weights import Weights
from tensorhaul._storage import opening
from tensorhaul._storage.urls import options_of, with_options

_OF_A_POSITION = re.compile(r"(^|\.)state\.\d+\.")  # in a torch optimizer's state


class Merge(msgspec.Struct, frozen=True, kw_only=True):
    """The sources of a merge, sorted. The first checkpoint is the one that is converted."""

    checkpoints: list[Any]
    weights: list[float]
    adapters: list[Any]
    scales: list[float]


def sorted_sources(sources: Sequence[Any], weights: object, scale: object) -> Merge:
    checkpoints = []
    adapters = []
    for source in sources:
        if is_adapter(source):
            adapters.append(source)
        else:
            checkpoints.append(source)
    if not checkpoints or len(sources) < 2:
        raise ValueError("merge takes a model and its adapter, or several models, and a target")
    return Merge(
        checkpoints=checkpoints,
        weights=_one_for_each("weights", weights, len(checkpoints), "checkpoint"),
        adapters=adapters,
        scales=_one_for_each("scale", scale, len(adapters), "adapter"),
    )


def _one_for_each(name: str, given: Any, count: int, kind: str) -> list[float]:
    if given is None:
        return [1.0] * count
    values = [given] if isinstance(given, numbers.Real | str) else list(given)
    are_numbers = all(isinstance(value, numbers.Real) for value in values)
    if not are_numbers or not count or len(values) not in (1, count):
        raise ValueError(
            option(name) + f" takes a number for each {kind}, or one for all; there are {count}, "
            f"and it is {quote(given)}"
        )
    return [float(value) for value in values] * (count // len(values))


def merged(
    merge: Merge,
    first: list[Weights],
    source: ModelSource,
    edits: Edits,
    cleanup: contextlib.ExitStack,
    *,
    catalog: Catalog,
    writes_config: bool,
) -> list[Weights]:
    """The edited result. `first` has the parts of the first checkpoint, which `source` opened.

    `catalog` is that of the first part. Adapters are only for a model of one part.
    """
    if merge.adapters and first[0].path:
        cure = f"name the subfolder that the adapter is for, such as {first[0].path!r}"
        raise ValueError(f"{printable(str(merge.checkpoints[0]))} is a pipeline; {cure}")
    models = [first]
    for other in merge.checkpoints[1:]:
        models.append([_open(source, other, part.path, cleanup) for part in first])

    # Edits come first where they can, so that what they leave out need not fit.
    if not merge.adapters:
        edited = edits.applied([part for model in models for part in model])
        starts = range(0, len(edited), len(first))
        return _averaged([edited[start : start + len(first)] for start in starts], merge.weights)
    (result,) = _averaged(models, merge.weights)
    adapters = zip(merge.adapters, merge.scales, strict=True)
    model = adapted(result.tensors, catalog, adapters, writes_config=writes_config)
    result = msgspec.structs.replace(result.with_tensors(model.tensors), adapted=model)
    return edits.applied([result])


def _open(like: ModelSource, given: Any, path: str, cleanup: contextlib.ExitStack) -> Weights:
    """The checkpoint at `path` within another model."""
    if path:
        folder = opening.as_path(given)
        if folder is None:
            raise ValueError("a pipeline is merged with other pipelines' folders")
        given = with_options(os.path.join(folder, path), options_of(given))
    source = msgspec.structs.replace(like, given=given)
    catalog = cleanup.enter_context(contextlib.closing(source.open(folder_of(given))))
    return weights_of(catalog, path, source.options.io)


def _averaged(models: list[list[Weights]], weights: list[float]) -> list[Weights]:
    if len(models) == 1:
        return models[0]
    results = []
    for first, *others in zip(*models, strict=True):
        for other in others:
            _check_alike(first, other)
        named = [(part.name, part.tensors) for part in (first, *others)]
        results.append(first.with_tensors(average(named, weights, keep=first.counters())))
    return results


def _check_alike(first: Weights, other: Weights) -> None:
    """Equal names and shapes do not yet mean the same things."""
    both = f"{printable(first.name)} and {printable(other.name)}"
    if {first.facts.convention, other.facts.convention} == {"torch", "paddle"}:
        warn(
            f"of {both}, one is torch's and the other Paddle's, so their Linear weights are "
            "transposed, unless one was converted already"
        )
    if first.facts.orders_parameters_unlike(other.facts) or _may_order_unlike(first, other):
        raise ValueError(
            f"the optimizers of {both} list their parameters differently; average only the "
            "models, with " + Advice("select=", "--select")
        )


def _may_order_unlike(first: Weights, other: Weights) -> bool:
    """An optimizer that names no parameters took them in its model's order."""
    if first.facts.names_its_parameters() and other.facts.names_its_parameters():
        return False
    is_by_position = any(_OF_A_POSITION.search(name) for name in first.facts.optimizers_tensors())
    same_names = first.tensors.keys() == other.tensors.keys()
    return is_by_position and same_names and list(first.tensors) != list(other.tensors)
