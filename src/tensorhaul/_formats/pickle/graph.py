"""Where in an unpickled object, with all its cycles and shared parts, the tensors are."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from tensorhaul._formats.pickle.stand_ins import Array
from tensorhaul._formats.pickle.unpickler import OddKey, Placeholder

Children = Iterable[tuple[Any, Any]]
_BRANCHES = (dict, list, tuple, Placeholder, Array)
_LONGEST_PATH = 12


def children(value: Any) -> Children:
    """The parts that have names. An object's items and its attributes are named alike."""
    if type(value) is dict:
        return value.items()
    if type(value) is not Placeholder:
        return enumerate(value if type(value) in (list, tuple) else ())
    found: dict[Any, Any] = {}
    given = value.arguments[0] if len(value.arguments) == 1 else value.arguments
    for part in (value.pairs, value.items, attributes(value), given):
        for key, item in children(part) if type(part) in (dict, list, tuple) else ():
            found.setdefault(key, item)
    if isinstance(given, Placeholder | Array):
        found.setdefault(0, given)
    return found.items()


def attributes(value: Placeholder) -> dict[Any, Any]:
    state = value.state
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # with `__slots__`
        return {**state[0], **state[1]} if type(state[0]) is dict else {0: state[0], **state[1]}
    return state if type(state) is dict else {} if state is None else {"state": state}


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """All that it refers to. The key is None where it adds nothing to a name."""
    if isinstance(value, Array):
        yield None, value.attached
    elif type(value) is Placeholder:
        yield from ((None, p) for p in (value.pairs, value.items, value.state, value.arguments))
    else:
        for key, item in children(value):
            if type(key) is OddKey:
                yield "<key>", key.value
            yield None if type(key) is OddKey else key, item


class Graph:
    def __init__(self, roots: list[Any], count: Callable[[], None]) -> None:
        """`count` is called for each container, and raises if there are too many."""
        self._arrays: list[Array] = []
        self._first: dict[int, tuple[int, Any]] = {}  # a shortest path: the parent, and its key
        others: dict[int, list[int]] = {}
        queue = deque([roots])
        while queue:
            count()
            parent = id(value := queue.popleft())
            for key, item in _parts(value):
                if not isinstance(item, _BRANCHES) or not item:
                    continue
                if id(item) in self._first:
                    others.setdefault(id(item), []).append(parent)
                    continue
                self._first[id(item)] = parent, None if value is roots else key
                if isinstance(item, Array) and item.dtype is not None:
                    self._arrays.append(item)
                if not isinstance(item, Array) or item.attached is not None:
                    queue.append(item)
        self._holders: set[int] = set()
        due = list(map(id, self._arrays))
        while due:
            if (node := due.pop()) not in self._holders and node in self._first:
                self._holders.add(node)
                due += [self._first[node][0], *others.get(node, ())]

    def holds_tensor(self, value: Any) -> bool:
        return id(value) in self._holders

    def paths(self, but: Container[int]) -> list[str]:
        """Roughly where each tensor is, save for those with these ids."""
        return [self._path(id(array)) for array in self._arrays if id(array) not in but]

    def _path(self, node: int) -> str:
        keys = []
        for _ in range(4 * _LONGEST_PATH):
            node, key = self._first.get(node, (0, None))
            if key is not None and key not in ("_modules", "_parameters", "_buffers"):
                keys.append(str(key)[:100])
        return ".".join(reversed(keys[:_LONGEST_PATH])) or "tensor"
