"""Finds which of an optimizer's parameters each saved one is."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._formats.structure import TensorRef, joined
from tensorhaul._frameworks.roles import BY_HAND, Optimizer, SavedParameter, plain_name


class _Place(NamedTuple):
    """Where a parameter stands in its model, now and in the checkpoint."""

    model: str
    own: int
    saved: int


class KnownParameters:
    """What the models in `into` say of their parameters, which are known by their ids."""

    def __init__(self) -> None:
        self.by_stored_name: dict[str, int] = {}
        self.names: dict[int, list[str]] = defaultdict(list)
        self.places: dict[int, _Place] = {}
        self.loose: dict[str, Any] = {}  # the tensors outside models, by their stored names
        self._alive: list[Any] = []  # so that no id is used again

    def add_model(
        self, path: str, parameters: Mapping[str, Any], saved: Mapping[Any, Any], is_ordered: bool
    ) -> None:
        """`saved` is its state dict in the checkpoint, which may have lost its order."""
        stored = {
            plain_name(str(key)): (index, item)
            for index, (key, item) in enumerate(saved.items())
            if isinstance(item, TensorRef)
        }
        for own_index, (name, parameter) in enumerate(parameters.items()):
            name = plain_name(name)
            self._alive.append(parameter)
            self.names[id(parameter)] += [name, joined(path, name)]
            if name in stored:
                saved_index, tensor = stored[name]
                self.by_stored_name[tensor.name] = id(parameter)
                self.places.setdefault(
                    id(parameter), _Place(path, own_index, saved_index if is_ordered else own_index)
                )


def match(
    optimizer: Optimizer,
    saved: Sequence[SavedParameter],
    stored_names: Sequence[Sequence[str]],
    known: KnownParameters,
) -> list[int]:
    """For each saved parameter, the position in the optimizer of the one that takes its state.

    Args:
        stored_names: For each saved parameter, the tensors that are recorded to store it.

    Raises:
        ValueError: The names differ, or the order is in doubt.
    """
    if len(stored_names) != len(saved):
        raise ValueError(f"it has {len(saved)} parameters, and the saved one {len(stored_names)}")
    own = _OwnParameters(optimizer, known)
    candidates = [own.called(p.name, stored) for p, stored in zip(saved, stored_names, strict=True)]
    is_recorded = any(stored_names) and bool(own.filled)
    if any(candidates) or is_recorded or _both_have_names(optimizer, saved, known):
        return _by_names(saved, stored_names, candidates, own)
    return _without_names(optimizer, saved, known)


def _both_have_names(
    optimizer: Optimizer, saved: Sequence[SavedParameter], known: KnownParameters
) -> bool:
    given_names = {plain_name(parameter.name) for parameter in saved if parameter.name}
    if given_names and any(optimizer.names):
        return True
    return any(given_names.intersection(names) for names in known.names.values())


def _by_names(
    saved: Sequence[SavedParameter],
    stored_names: Sequence[Sequence[str]],
    candidates: list[list[int]],
    own: "_OwnParameters",
) -> list[int]:
    """`candidates` has, for each saved parameter, the positions that its names allow."""
    positions: dict[int, int] = {}
    free = dict.fromkeys(range(len(own.names)))
    for index, found in enumerate(candidates):
        if len(found) == 1 and found[0] in free:
            positions[index] = found[0]
            del free[found[0]]

    # What no name decides goes in order, provided that no name speaks against it.
    left = [index for index in range(len(saved)) if index not in positions]
    is_complete = len(saved) == len(own.names)
    in_order = list(free) if is_complete else [saved[index].position for index in left]
    for index, position in zip(left, in_order, strict=True):
        name = next(iter(stored_names[index]), saved[index].name)
        if position is None or position not in free:
            raise _unknown(name)
        is_named = own.names[position] or (stored_names[index] and position in own.filled)
        if name and is_named and position not in candidates[index]:
            raise _unknown(name)
        positions[index] = position
    return [positions[index] for index in range(len(saved))]


def _unknown(name: str | None) -> ValueError:
    return ValueError(f"none of its parameters is the saved {quote(name)}; {BY_HAND}")


class _OwnParameters:
    """An optimizer's parameters, by all the names that they have."""

    def __init__(self, optimizer: Optimizer, known: KnownParameters) -> None:
        self._known = known
        self._by_id = {id(p): position for position, p in enumerate(optimizer.parameters)}
        self._by_key: dict[Hashable, list[int]] = defaultdict(list)
        self._key = optimizer.key
        self._by_given_name: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        self.names: list[set[str]] = []
        self.filled: set[int] = set()  # the positions of those that a stored tensor fills
        loose_keys = {optimizer.key(tensor) for tensor in known.loose.values()}
        for position, parameter in enumerate(optimizer.parameters):
            self._by_key[optimizer.key(parameter)].append(position)
            if id(parameter) in known.places or optimizer.key(parameter) in loose_keys:
                self.filled.add(position)
            names = set(known.names.get(id(parameter), ()))
            if given := optimizer.names[position]:
                self._by_given_name[plain_name(given)].append(position)
                names.add(plain_name(given))
            self.names.append(names)
            for name in names:
                self._by_name[name].append(position)
            for ending in {ending for name in names for ending in _endings(name)}:
                self._by_ending[ending].append(position)

    def called(self, given_name: str | None, stored_names: Sequence[str]) -> list[int]:
        """The positions of the parameters that a saved one may be, by the surest of its names."""
        if found := self._filled_from(stored_names):
            return found
        for name in stored_names:
            if name in self._known.by_stored_name:
                raise _unknown(name)

        given_name = plain_name(given_name or "")
        searches = (
            self._by_given_name.get(given_name, []),
            [position for name in stored_names for position in self._like(plain_name(name))],
            self._like(given_name),
        )
        for positions in searches:
            # One that another tensor fills is another parameter, however alike their names are.
            found = [p for p in positions if not (stored_names and p in self.filled)]
            if found:
                return sorted(set(found))
        return []

    def _filled_from(self, stored_names: Sequence[str]) -> list[int]:
        positions = set()
        for name in stored_names:
            parameter_id = self._known.by_stored_name.get(name)
            if parameter_id in self._by_id:
                positions.add(self._by_id[parameter_id])
            if name in self._known.loose:
                positions.update(self._by_key.get(self._key(self._known.loose[name]), ()))
        return sorted(positions)

    def _like(self, name: str) -> list[int]:
        """One side's names may have a prefix: that of a wrapper, or of a layer's model."""
        if name in self._by_name or name in self._by_ending:
            return self._by_name.get(name) or self._by_ending[name]
        for ending in _endings(name):
            if ending in self._by_name:
                return self._by_name[ending]
        return []


def _endings(name: str) -> Iterator[str]:
    """For `a.b.c`: `b.c`, and then `c`."""
    while "." in name:
        name = name.partition(".")[2]
        yield name


def _without_names(
    optimizer: Optimizer, saved: Sequence[SavedParameter], known: KnownParameters
) -> list[int]:
    """By position, unless the models show that the saved run listed its parameters otherwise."""
    by_position = [parameter.position for parameter in saved if parameter.position is not None]
    if len(by_position) < len(saved):
        raise ValueError("its parameters have other generated names; put their model in `into` too")
    if len(saved) < len(optimizer.parameters) or not any(p.shapes for p in saved):
        return by_position
    ids = map(id, optimizer.parameters)
    if new := [
        known.names[key][-1] for key in ids if key in known.names and key not in known.places
    ]:
        raise ValueError(
            f"the saved model lacks {listing(new)}, and the saved optimizer names no parameters, "
            f"so it is not known which is which; {BY_HAND}"
        )
    by_models = _in_saved_models_order(optimizer, known)
    if by_models == by_position:
        return by_position

    fitting = [order for order in (by_position, by_models) if _fits(optimizer, saved, order)]
    if len(fitting) == 1:
        return fitting[0]
    moved = [
        known.names[id(optimizer.parameters[position])][-1]
        for index, position in enumerate(by_models)
        if position != index
    ]
    raise ValueError(
        f"the saved model has {listing(moved)} in another order, and the saved optimizer names no "
        "parameters; give the optimizer its parameters in the saved run's order, and restore it "
        "with a call of its own, which goes by position"
    )


def _in_saved_models_order(optimizer: Optimizer, known: KnownParameters) -> list[int]:
    """The positions that hold if the saved optimizer, like this one, took its models' order."""
    runs: dict[tuple[int, str], dict[int, _Place]] = defaultdict(dict)
    for position, parameter in enumerate(optimizer.parameters):
        if (place := known.places.get(id(parameter))) is not None:
            runs[optimizer.groups[position], place.model][position] = place

    positions = list(range(len(optimizer.parameters)))
    for places in runs.values():
        own_order = [place.own for place in places.values()]
        if own_order != sorted(own_order):
            continue
        as_saved = sorted((place.saved, position) for position, place in places.items())
        for slot, (_, position) in zip(places, as_saved, strict=True):
            positions[slot] = position
    return positions


def _fits(optimizer: Optimizer, saved: Sequence[SavedParameter], positions: list[int]) -> bool:
    return all(
        not parameter.shapes or tuple(optimizer.parameters[position].shape) in parameter.shapes
        for parameter, position in zip(saved, positions, strict=True)
    )
