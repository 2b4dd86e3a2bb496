"""Tensor names as a tree, in which numbered siblings that are alike fold together."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorhaul._common.text.messages import amount, count, printable
from tensorhaul._common.values.tensors import TensorInfo

COLUMNS = ("Name", "Dtype", "Shape", "Params", "Size")
_DEEPEST = 24


@dataclasses.dataclass
class Row:
    """One line of the tree. Its sizes count every repeat that is folded into it."""

    label: str
    parameters: int
    nbytes: int
    info: TensorInfo | None

    def cells(self) -> list[str]:
        """The text under each of `COLUMNS`."""
        info = self.info
        kind = ["", ""] if info is None else [info.dtype.value, str(list(info.shape))]
        return [printable(self.label), *kind, count(self.parameters), amount(self.nbytes)]


@dataclasses.dataclass
class _Node:
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)
    info: TensorInfo | None = None
    parameters: int = 0
    nbytes: int = 0

    def outline(self) -> object:
        """What is equal for siblings that fold together."""
        tensor = None if self.info is None else (self.info.dtype, self.info.shape)
        return tensor, {key: child.outline() for key, child in self.children.items()}


def rows(infos: Iterable[TensorInfo]) -> Iterator[Row]:
    root = _Node()
    for info in infos:
        node = root
        for part in info.name.split(".", _DEEPEST):
            node = node.children.setdefault(part, _Node())
            node.parameters += math.prod(info.shape)
            node.nbytes += info.nbytes
        node.info = info
    return _rows(root, indent=None, repeats=1)


def _number(key: str) -> int | None:
    return int(key) if key.isascii() and key.isdigit() and len(key) < 10 else None


class _Branch(NamedTuple):
    """A child, which stands for so many siblings that are alike."""

    label: str
    node: _Node
    times: int


def _branches(node: _Node) -> list[_Branch]:
    """A node's children: the numbered ones, folded where they can be, and then the others."""
    numbered = []
    named = []
    for key in node.children:
        number = _number(key)
        if number is None:
            named.append(key)
        else:
            numbered.append((number, key))

    runs: list[list[str]] = []  # of consecutive numbers whose nodes are alike
    previous = None
    for number, key in sorted(numbered):
        outline = node.children[key].outline()
        if previous != (number - 1, outline):
            runs.append([])
        runs[-1].append(key)
        previous = (number, outline)

    branches = []
    for keys in runs:
        label = keys[0] if len(keys) == 1 else f"[{keys[0]}-{keys[-1]}]"
        branches.append(_Branch(label, node.children[keys[0]], len(keys)))
    return branches + [_Branch(key, node.children[key], 1) for key in sorted(named)]


def _without_chain(branch: _Branch) -> _Branch:
    """Join a branch with its only branch, and that with its own, so that they take one row."""
    while branch.node.info is None:
        inner = _branches(branch.node)
        if len(inner) != 1:
            break
        (only,) = inner
        branch = _Branch(f"{branch.label}.{only.label}", only.node, branch.times * only.times)
    return branch


def _rows(node: _Node, indent: str | None, repeats: int) -> Iterator[Row]:
    """The rows below a node. The root's have no lines, and `indent` is None for them."""
    branches = _branches(node)
    for position, branch in enumerate(branches, 1):
        label, child, times = _without_chain(branch)
        if indent is None:
            lines = child_indent = ""
        elif position == len(branches):
            lines = indent + "└ "
            child_indent = indent + "  "
        else:
            lines = indent + "├ "
            child_indent = indent + "│ "
        if times > 1:
            label += f" x{times}"
        total = repeats * times
        yield Row(lines + label, child.parameters * total, child.nbytes * total, child.info)
        yield from _rows(child, child_indent, total)
