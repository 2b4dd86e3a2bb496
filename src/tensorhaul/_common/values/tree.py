"""Tensor names as a tree, in which numbered siblings that are alike fold together."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from tensorhaul._common.text.messages import amount, count, printable
from tensorhaul._common.values.tensors import TensorInfo

COLUMNS = ("Name", "Dtype", "Shape", "Params", "Size")
_DEEPEST = 24


@dataclasses.dataclass
class Row:
    """Its sizes count every repeat that is folded into it."""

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
        own = None if self.info is None else (self.info.dtype, self.info.shape)
        return own, {key: child.outline() for key, child in self.children.items()}


def rows(infos: Iterable[TensorInfo]) -> Iterator[Row]:
    root = _Node()
    for info in infos:
        node = root
        for part in info.name.split(".", _DEEPEST):
            node = node.children.setdefault(part, _Node())
            node.parameters += math.prod(info.shape)
            node.nbytes += info.nbytes
        node.info = info
    return _rows(root, None, 1)


def _number(key: str) -> int | None:
    return int(key) if key.isascii() and key.isdigit() and len(key) < 10 else None


def _folded(node: _Node) -> Iterator[tuple[str, _Node, int]]:
    numbered = sorted((n, key) for key in node.children if (n := _number(key)) is not None)
    # Within a run of consecutive numbers, a number less its position is constant.
    for _, group in itertools.groupby(
        enumerate(numbered),
        lambda item: (item[1][0] - item[0], node.children[item[1][1]].outline()),
    ):
        keys = [key for _, (_, key) in group]
        label = keys[0] if len(keys) == 1 else f"[{keys[0]}-{keys[-1]}]"
        yield label, node.children[keys[0]], len(keys)
    for key in sorted(node.children):
        if _number(key) is None:
            yield key, node.children[key], 1


def _rows(node: _Node, indent: str | None, repeats: int) -> Iterator[Row]:
    children = list(_folded(node))
    for position, (label, child, times) in enumerate(children, 1):
        while child.info is None and len(only := list(_folded(child))) == 1:
            label, child, times = f"{label}.{only[0][0]}", only[0][1], times * only[0][2]
        last, total = position == len(children), repeats * times
        branch = "" if indent is None else indent + ("└ " if last else "├ ")
        text = branch + label + (f" x{times}" if times > 1 else "")
        yield Row(text, child.parameters * total, child.nbytes * total, child.info)
        yield from _rows(child, "" if indent is None else indent + ("  " if last else "│ "), total)
