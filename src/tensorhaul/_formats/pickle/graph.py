"""Where in an unpickled object, with all its cycles and shared parts, the tensors are."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from tensorhaul._formats.pickle.objects import OddKey, Placeholder
from tensorhaul._formats.pickle.stand_ins import Array

Children = Iterable[tuple[Any, Any]]
_BRANCHES = (dict, list, tuple, Placeholder, Array)
_LONGEST_PATH = 12


def children(value: Any) -> Children:
    """The parts that have names. An object's items and its attributes are named alike."""
    if type(value) is dict:
        return value.items()
    if type(value) in (list, tuple):
        return enumerate(value)
    if type(value) is not Placeholder:
        return ()
    found: dict[Any, Any] = {}
    arguments = value.arguments[0] if len(value.arguments) == 1 else value.arguments
    for part in (value.pairs, value.items, attributes(value), arguments):
        if type(part) in (dict, list, tuple):
            for key, item in children(part):
                found.setdefault(key, item)
    if isinstance(arguments, Placeholder | Array):
        found.setdefault(0, arguments)
    return found.items()


def attributes(value: Placeholder) -> dict[Any, Any]:
    """An object's state as a dict, whatever form it was pickled in."""
    state = value.state
    if type(state) is dict:
        return state
    if state is None:
        return {}
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        ordinary, slots = state
        if type(ordinary) is dict:
            return {**ordinary, **slots}
        return {0: ordinary, **slots}
    return {"state": state}


def _references(value: Any) -> Iterator[tuple[Any, Any]]:
    """All that a value refers to. The key is None where it adds nothing to a name."""
    if isinstance(value, Array):
        yield None, value.attached
    elif type(value) is Placeholder:
        for part in (value.pairs, value.items, value.state, value.arguments):
            yield None, part
    else:
        for key, item in children(value):
            if type(key) is OddKey:
                yield "<key>", key.value
                yield None, item
            else:
                yield key, item


class Graph:
    """Knows which values lead to a tensor, and by what path. Values are known by their ids.

    `count` is called for each container, and raises if there are too many.
    """

    def __init__(self, roots: list[Any], count: Callable[[], None]) -> None:
        self._arrays: list[Array] = []
        self._parents: dict[int, tuple[int, Any]] = {}  # on a shortest path; with the key in it
        other_parents = self._search(roots, count)
        self._holders = self._ancestors_of_arrays(other_parents)

    def _search(self, roots: list[Any], count: Callable[[], None]) -> dict[int, list[int]]:
        """Find the arrays and parents, breadth first. Returns shared values' further parents."""
        other_parents: dict[int, list[int]] = {}
        queue = deque([roots])
        while queue:
            count()
            value = queue.popleft()
            parent = id(value)
            for key, item in _references(value):
                if not isinstance(item, _BRANCHES) or not item:
                    continue
                if id(item) in self._parents:
                    other_parents.setdefault(id(item), []).append(parent)
                    continue
                self._parents[id(item)] = (parent, None if value is roots else key)
                if isinstance(item, Array) and item.dtype is not None:
                    self._arrays.append(item)
                if not isinstance(item, Array) or item.attached is not None:
                    queue.append(item)
        return other_parents

    def _ancestors_of_arrays(self, other_parents: dict[int, list[int]]) -> set[int]:
        """The arrays, and every value from which one can be reached."""
        found: set[int] = set()
        pending = list(map(id, self._arrays))
        while pending:
            node = pending.pop()
            if node not in found and node in self._parents:
                found.add(node)
                parent, _ = self._parents[node]
                pending += [parent, *other_parents.get(node, ())]
        return found

    def holds_tensor(self, value: Any) -> bool:
        return id(value) in self._holders

    def paths(self, excluded: Container[int]) -> list[str]:
        """Roughly where each tensor is, unless its id is `excluded`."""
        return [self._path(id(array)) for array in self._arrays if id(array) not in excluded]

    def _path(self, node: int) -> str:
        keys = []
        for _ in range(4 * _LONGEST_PATH):
            node, key = self._parents.get(node, (0, None))
            if key is not None and key not in ("_modules", "_parameters", "_buffers"):
                keys.append(str(key)[:100])
        return ".".join(reversed(keys[:_LONGEST_PATH])) or "tensor"
