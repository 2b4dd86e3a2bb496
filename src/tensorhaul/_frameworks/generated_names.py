"""Matches the names that Paddle generates for parameters, such as `linear_3.w_0`, across processes.

The number counts the layers of one kind that the process has built, so it moves when another model
was built first. Their order stays.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.tensors import Shape

# `copy.deepcopy` adds an ending, with a number of its own, each time.
PARAMETER = re.compile(
    r"(?s)(?P<kind>.+)_(?P<number>\d{1,9})\.(?P<slot>[wb]_\d+(?:\.dist)?)(?:_deepcopy_\d{1,9})*"
)
_COPIED = re.compile(r"(?s)(?P<original>.*?)(?P<copies>(?:_deepcopy_\d{1,9})*)")

# A name without what moves: the layer's kind and its place among those, the slot, and the copy.
_Role = tuple[str, int, str, int]


class MismatchError(ValueError):
    """Why two sets of names are not those of the same model."""


def matched(saved: Mapping[str, Collection[Shape]], own: Mapping[str, Shape]) -> dict[str, str]:
    """For each saved name, the own one. `saved` has the shapes that each may have had.

    Raises:
        MismatchError: The match is not complete, one to one and of equal shapes.
    """
    saved_layers = _layers(saved)
    own_layers = _layers(own)
    _check_counts(saved_layers, own_layers)
    saved_roles = _roles(saved, saved_layers)
    own_roles = _roles(own, own_layers)
    if lacking := [name for role, name in own_roles.items() if role not in saved_roles]:
        raise MismatchError(f"nothing saved matches the model's {listing(lacking)}")
    if extra := [name for role, name in saved_roles.items() if role not in own_roles]:
        raise MismatchError(f"nothing in the model matches the saved {listing(extra)}")

    names = {name: own_roles[role] for role, name in saved_roles.items()}
    for theirs, ours in names.items():
        if own[ours] not in saved[theirs]:
            raise MismatchError(
                f"the saved {quote(theirs)} stands in the place of the model's {quote(ours)}, but "
                f"has another shape than {own[ours]}"
            )
    for kind, numbers in own_layers.items():
        _check_order(kind, saved_layers[kind], numbers, own)
    return names


def shifted(
    saved: Mapping[str, Collection[Shape]], own: Mapping[str, Shape]
) -> dict[str, str] | None:
    """As `matched`, where only some layers were saved; None unless they fit in exactly one way."""
    own_layers = _layers(own)
    by_kind = defaultdict(list)
    names = {}
    for name in saved:
        if found := PARAMETER.fullmatch(name):
            by_kind[found["kind"]].append(found)
        elif own.get(name) in saved[name]:
            names[name] = name
        else:
            return None
    for kind, its_names in by_kind.items():
        first = int(its_names[0]["number"])
        fitting = [
            number - first
            for number in own_layers.get(kind, ())
            if all(own.get(_moved(n, number - first)) in saved[n[0]] for n in its_names)
        ]
        if len(fitting) != 1:
            return None
        names |= {name[0]: _moved(name, fitting[0]) for name in its_names}
    return names


def _moved(name: re.Match[str], distance: int) -> str:
    return f"{name['kind']}_{int(name['number']) + distance}{name[0][name.end('number') :]}"


def _layers(names: Iterable[str]) -> dict[str, list[int]]:
    """The numbers of each kind's layers, in order."""
    numbers = defaultdict(set)
    for found in filter(None, map(PARAMETER.fullmatch, names)):
        numbers[found["kind"]].add(int(found["number"]))
    return {kind: sorted(its_numbers) for kind, its_numbers in numbers.items()}


def _check_counts(saved: Mapping[str, list[int]], own: Mapping[str, list[int]]) -> None:
    for kind in sorted({*saved, *own}):
        saved_count = len(saved.get(kind, ()))
        own_count = len(own.get(kind, ()))
        if saved_count == own_count:
            continue
        cause = f"{saved_count} {quote(kind)} layers are saved, and the model has {own_count}"
        if saved_count < own_count and "batch_norm" in kind:
            cause += (
                "; batch norm was probably folded into the convolutions, which cannot be undone"
            )
        elif saved_count < own_count:
            cause += "; Paddle saves nothing for a layer that is never run"
        raise MismatchError(cause)


def _roles(names: Iterable[str], layers: Mapping[str, list[int]]) -> dict[_Role, str]:
    places = {
        (kind, number): place
        for kind, numbers in layers.items()
        for place, number in enumerate(numbers)
    }
    copies_of = defaultdict(list)
    for name in names:
        parts = _COPIED.fullmatch(name)
        assert parts is not None
        copies = [int(number) for number in re.findall(r"\d+", parts["copies"])]
        copies_of[parts["original"]].append((len(copies), copies, name))

    roles = {}
    for original, its_copies in copies_of.items():
        layer = (original, 0, "")  # a name that its user chose does not move
        if found := PARAMETER.fullmatch(original):
            layer = (found["kind"], places[found["kind"], int(found["number"])], found["slot"])
        for copy, (_, _, name) in enumerate(sorted(its_copies)):
            roles[*layer, copy] = name
    return roles


def _check_order(kind: str, saved: list[int], own: list[int], shapes: Mapping[str, Shape]) -> None:
    """Where the gaps between the numbers differ, a layer was replaced, and may stand anywhere."""
    distances = [theirs - ours for theirs, ours in zip(saved, own, strict=True)]
    sure = len(list(itertools.takewhile(lambda distance: distance == distances[0], distances)))
    in_doubt: dict[int, set[tuple[str, Shape]]] = {number: set() for number in own[sure:]}
    for name, shape in shapes.items():
        found = PARAMETER.fullmatch(name)
        if found and found["kind"] == kind and int(found["number"]) in in_doubt:
            in_doubt[int(found["number"])].add((found["slot"], shape))
    if len(set(map(frozenset, in_doubt.values()))) < len(in_doubt):
        raise MismatchError(
            f"the saved {quote(kind)} layers were not built in the same steps as the model's, and "
            "their shapes do not tell them apart; build the model with the code that saved it"
        )
