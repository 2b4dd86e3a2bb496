"""Finds the generated names that an optimizer's parameters had in the run that saved a `.pdopt`."""

import collections
import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

from tensorhaul._common.values.tensors import Shape
from tensorhaul._frameworks import generated_names
from tensorhaul._frameworks.generated_names import MismatchError


def names_in_saved_run(
    keys: Mapping[str, Shape], parameters: Sequence[Any]
) -> tuple[list[str], bool]:
    """Each parameter's, and whether the match is sure. `keys` are the saved accumulators'."""
    own = {parameter.name: tuple(parameter.shape) for parameter in parameters}
    trained = {p.name: own[p.name] for p in parameters if not p.stop_gradient}
    saved = _shapes_by_parameter(keys, own)
    moved, is_sure = _match(saved, own, trained)
    old_names = {new: old for old, new in moved.items()}
    # The name of a parameter without saved state may be the one that another had.
    return [old_names.get(p.name, f"unsaved {p.name}") for p in parameters], is_sure


def _match(
    saved: Mapping[str, set[Shape]], own: Mapping[str, Shape], trained: Mapping[str, Shape]
) -> tuple[dict[str, str], bool]:
    """Nothing is saved for a parameter that was frozen, or that never had a gradient."""
    with contextlib.suppress(MismatchError):
        return generated_names.matched(saved, own), True
    if (only_fit := generated_names.shifted(saved, own)) is not None:
        return only_fit, True
    unmoved = {name: name for name in saved}
    if saved.keys() <= trained.keys():
        return unmoved, not saved or saved.keys() == trained.keys()
    try:
        return generated_names.matched(saved, trained), False
    except MismatchError as error:
        if saved.keys() <= own.keys():  # some have been frozen since
            return unmoved, False
        raise ValueError(
            f"its parameters have other generated names, which do not match: {error}; build the "
            "model as the saved run did, under `paddle.utils.unique_name.guard()`"
        ) from None


def _shapes_by_parameter(keys: Mapping[str, Shape], own: Container[str]) -> dict[str, set[Shape]]:
    """The saved parameters' names, as far as the keys show them, and their tensors' shapes."""
    shapes = collections.defaultdict(set)
    for key, shape in keys.items():
        generated = generated_names.PARAMETER.match(key)
        starts = [generated[0] if generated else "", longest_start(key, own) or ""]
        shapes[max(starts, key=len) or key].add(shape)
    return shapes


def longest_start(key: str, names: Container[str]) -> str | None:
    """For `linear_0.w_0_moment1_0`, `linear_0.w_0`."""
    while "_" in key:
        key = key.rpartition("_")[0]
        if key in names:
            return key
    return None
