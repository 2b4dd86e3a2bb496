"""Makes a state's structure follow its tensors when they are left out, added or renamed.

A path is the keys that lead from the root to a node. A tensor's name is usually its path, joined
by dots, so a new name gives a new path.
"""

import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef

Path = tuple[Any, ...]
_GONE: Any = object()
_POSITION = re.compile(r"0|[1-9][0-9]{0,17}")
_LONGEST_LIST = 1 << 20
# The keys by which an optimizer's state dict is known in torch's and Paddle's own files.
_OF_AN_OPTIMIZER = ("param_groups", "LR_Scheduler", "master_weights")


class _List(dict[Any, Any]):
    """A list while it is being edited, so that its positions may have gaps, and may move."""


class _Tuple(_List):
    pass


class Restructured(NamedTuple):
    root: Any
    incomplete: list[str]  # the objects that lost some of their tensors, but not all
    contested: list[str]  # the paths that several values want; the others get `#2` and so on


def restructured(root: Any, new_names: Mapping[str, str], added: Iterable[str]) -> Restructured:
    """The structure for the tensors that `new_names` keeps, and for those that are `added`.

    Plain values stay, except those of an object, such as an optimizer, that loses every tensor.
    """
    editor = _Editor(new_names)
    noted = structure.with_renamed_parameters(root, new_names)
    pruned = editor.pruned(noted, ())
    moved = {} if pruned is _GONE else _finished(editor.moved(pruned))
    renamed = structure.with_tensors(moved, editor.renamed)
    for name in added:
        renamed = _with_tensor(renamed, name)
    return Restructured(renamed, editor.incomplete, editor.contested)


def is_object(node: Any) -> bool:
    """Whether it is the state of one object, whose keys mean something to that object."""
    if isinstance(node, Noted):
        return node.notes.keys() != {structure.RANKS} or is_object(node.value)
    if isinstance(node, Converted):
        return not isinstance(node.value, Mapping)  # which a namespace is
    return isinstance(node, Mapping) and any(key in node for key in _OF_AN_OPTIMIZER)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, TensorRef]]:
    """Each tensor, with its path."""
    if isinstance(node, TensorRef):
        yield path, node
    elif isinstance(node, Noted | Converted):
        yield from leaves(node.value, path)
    else:
        for key, item in (structure.parts(node) or {}).items():
            yield from leaves(item, (*path, key))


def with_own_names(node: Any, ties: Mapping[str, str], path: Path = ()) -> Any:
    """A pickle's tensor that stands in several places, under the name that it has in each."""
    if isinstance(node, TensorRef):
        first = ties.get(node.name, node.name)
        names = (_dotted(path[start:]) for start in (0, 1))  # with a wrapper, or without
        own = next((name for name in names if ties.get(name, name) == first), node.name)
        return msgspec.structs.replace(node, name=own)
    if isinstance(node, Noted | Converted):
        return msgspec.structs.replace(node, value=with_own_names(node.value, ties, path))
    if (parts := structure.parts(node)) is None:
        return node
    items = {key: with_own_names(item, ties, (*path, key)) for key, item in parts.items()}
    return structure.rebuilt(node, items)


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


class _Placed(NamedTuple):
    path: Path
    node: Any


class _Editor:
    def __init__(self, new_names: Mapping[str, str]) -> None:
        self._new_names = new_names
        self._lifted = 0  # how many keys every path loses at its start
        self.incomplete: list[str] = []
        self.contested: list[str] = []

    def renamed(self, tensor: TensorRef) -> TensorRef:
        return msgspec.structs.replace(tensor, name=self._new_names[tensor.name])

    def pruned(self, node: Any, path: Path, is_in_object: bool = False) -> Any:
        """The node without the tensors that are left out, or `_GONE` if that leaves nothing."""
        kept = [tensor.name in self._new_names for _, tensor in leaves(node)]
        if all(kept):
            return node
        if not any(kept) and (is_in_object or is_object(node) or isinstance(node, TensorRef)):
            return _GONE
        if is_object(node) and not is_in_object:
            self.incomplete.append(_dotted(path) or "the state")
            is_in_object = True
        if isinstance(node, Noted | Converted):
            value = self.pruned(node.value, path, is_in_object)
            return _GONE if value is _GONE else msgspec.structs.replace(node, value=value)

        items = {}
        for key, item in (structure.parts(node) or {}).items():
            items[key] = self.pruned(item, (*path, key), is_in_object)
        left = {key: item for key, item in items.items() if item is not _GONE}
        if not left:
            return _GONE
        return structure.rebuilt(_as_mapping(node), left)

    def moved(self, root: Any) -> Any:
        """The root, with each node at the path that its tensors' new names spell."""
        self._lifted = self._keys_that_all_lose(root)
        placements = self._placements(root, ())
        if len(placements) == 1 and not placements[0].path:
            return placements[0].node
        return self._assembled({}, (), placements)

    def _keys_that_all_lose(self, root: Any) -> int:
        """Without `model.`, a Llama's `model.model.norm` would seem to be in `model` still.

        Its other names, such as `model.lm_head`, show what was meant.
        """
        tensors = [(path, t.name, self._new_names[t.name]) for path, t in leaves(root)]
        for path, old, new in tensors:
            moved = _new_path(path, old, new)
            count = len(path) - len(moved)
            if count > 0 and moved == path[count:]:
                do_all = all(_dotted(other[count:]) == name for other, _, name in tensors)
                return count if do_all else 0
        return 0

    def _placements(self, node: Any, path: Path) -> list[_Placed]:
        """Where the node goes; or its parts, if their new names lead apart."""
        home = self._common_home(node, path)
        if home is not None:
            return [_Placed(home, node)]
        if is_object(node):
            return [_Placed(path, node)]
        if isinstance(node, Noted | Converted):
            placements = self._placements(node.value, path)
            if placements[0].path == path:
                wrapped = msgspec.structs.replace(node, value=placements[0].node)
                placements[0] = _Placed(path, wrapped)
            return placements
        items = structure.parts(node) or {}
        placements = []
        for key, item in items.items():
            placements += self._placements(item, (*path, key))

        inside = [placed for placed in placements if placed.path[: len(path)] == path]
        outside = [placed for placed in placements if placed.path[: len(path)] != path]
        if not inside:
            return outside
        return [_Placed(path, self._assembled(_as_mapping(node), path, inside)), *outside]

    def _common_home(self, node: Any, path: Path) -> Path | None:
        """The path to which the node moves whole, if its tensors agree on one."""
        homes = set()
        for old, tensor in leaves(node, path):
            if self._lifted:
                new = old[self._lifted :]
            else:
                new = _new_path(old, tensor.name, self._new_names[tensor.name])
            inner = old[len(path) :]
            cut = len(new) - len(inner)
            if cut < 0 or new[cut:] != inner:
                return None
            homes.add(new[:cut])
        if len(homes) > 1:
            return None
        return homes.pop() if homes else path

    def _assembled(self, like: Any, path: Path, placements: list[_Placed]) -> Any:
        """One mapping at `path`, of all that is placed in it."""
        by_key: dict[Any, list[_Placed]] = {}
        for placed in _opened(placements, path):
            by_key.setdefault(placed.path[len(path)], []).append(placed)
        items = {}
        for key, rivals in by_key.items():
            first, *others = self._contenders((*path, key), rivals)
            items[key] = first
            for other in others:
                self.contested.append(_dotted((*path, key)))
                items[_free_key(key, by_key.keys() | items.keys())] = other
        return structure.rebuilt(like, items)

    def _contenders(self, path: Path, rivals: list[_Placed]) -> list[Any]:
        """The nodes that want the place at `path`, those with tensors first. Dicts are joined."""
        if len(rivals) == 1 and rivals[0].path == path:
            return [rivals[0].node]
        nodes = []
        joinable = []
        for placed in rivals:
            if placed.path == path and not _is_plain_dict(placed.node):
                nodes.append(placed.node)
            else:
                joinable.append(placed)
        if joinable:
            nodes.append(self._assembled({}, path, joinable))
        return sorted(nodes, key=lambda node: not any(leaves(node)))


def _as_mapping(container: Any) -> Any:
    """An example of the mapping that holds a container's parts while they are edited."""
    if isinstance(container, Mapping):
        return container
    if structure.is_named_tuple(container):
        return {}
    return _Tuple() if isinstance(container, tuple) else _List()


def _finished(node: Any) -> Any:
    """With lists and tuples as themselves again, and None in their gaps."""
    if isinstance(node, Noted | Converted):
        return msgspec.structs.replace(node, value=_finished(node.value))
    if (parts := structure.parts(node)) is None:
        return node
    items = {key: _finished(item) for key, item in parts.items()}
    if not isinstance(node, _List):
        return structure.rebuilt(node, items)
    if not all(type(key) is int and 0 <= key < _LONGEST_LIST for key in items):
        return items
    members = [items.get(position) for position in range(max(items) + 1)]
    return tuple(members) if isinstance(node, _Tuple) else members


def _is_plain_dict(node: Any) -> bool:
    return isinstance(node, Mapping) and not is_object(node)


def _free_key(key: Any, taken: Container[Any]) -> str:
    candidates = (f"{key}#{number}" for number in itertools.count(2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _opened(placements: list[_Placed], path: Path) -> Iterator[_Placed]:
    """What is placed at `path` itself gives way to its parts, which join the others there."""
    for placed in placements:
        if len(placed.path) > len(path):
            yield placed
        elif isinstance(placed.node, Mapping):
            yield from (_Placed((*path, key), item) for key, item in placed.node.items())
        elif isinstance(placed.node, Noted | Converted) and not is_object(placed.node):
            yield from _opened([_Placed(path, placed.node.value)], path)
        else:
            yield _Placed((*path, "value"), placed.node)


def _new_path(path: Path, old: str, new: str) -> Path:
    """Keys that the new name still begins or ends with stay, and the rest becomes one key."""
    if new == old:
        return path
    # Some formats leave a wrapper such as `state_dict` out of their names.
    start = next((n for n in range(len(path)) if _dotted(path[n:]) == old), None)
    if start is None:
        return path
    if start and new.startswith(f"{path[0]}.") and not old.startswith(f"{path[0]}."):
        start = 0  # the new name spells the wrapper out
    end = len(path)
    while start < end - 1 and new.startswith(f"{path[start]}."):
        new = new.removeprefix(f"{path[start]}.")
        start += 1
    while start < end and new.endswith(f".{path[end - 1]}"):
        new = new.removesuffix(f".{path[end - 1]}")
        end -= 1
    if start < end and new == str(path[end - 1]):
        return (*path[:start], *path[end - 1 :])
    is_position = end - start == 1 and type(path[start]) is int and _POSITION.fullmatch(new)
    return (*path[:start], int(new) if is_position else new, *path[end:])


def _with_tensor(root: Any, name: str) -> Any:
    """Put a new tensor into the deepest dict whose path its name begins with."""
    if isinstance(root, Noted | Converted) and isinstance(root.value, dict):
        return msgspec.structs.replace(root, value=_with_tensor(root.value, name))
    if not isinstance(root, dict):
        root = {"value": root}
    node = root
    key = name
    while True:
        first, dot, rest = key.partition(".")
        if not dot or not isinstance(node.get(first), dict):
            break
        node = node[first]
        key = rest
    if key in node:
        key = _free_key(key, node)
    node[key] = TensorRef(name, "numpy")
    return root
