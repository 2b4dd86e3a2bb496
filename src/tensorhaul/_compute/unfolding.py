"""Lists the steps that make one part of an expression, in the order in which they run."""

import collections
import functools
from collections.abc import Callable, Container, Hashable
from typing import NamedTuple

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Step,
    Values,
    Workspace,
    index_of,
    positions_within,
    shape_of,
    size_of,
)
from tensorhaul._kernels.copying import copy_values

StepOf = Callable[[Expression, Grid], Step]


class Node(NamedTuple):
    """One part of one expression, and how it is made."""

    expression: Expression
    grid: Grid
    step: Step
    inputs: list[Hashable]  # their keys


Nodes = dict[Hashable, Node]  # each after its inputs, so the root is the last


def key_of(expression: Expression, grid: Grid) -> Hashable:
    return id(expression), *(axis if isinstance(axis, range) else axis.tobytes() for axis in grid)


def unfold(root: Expression, grid: Grid, step_of: StepOf, known: Container[Hashable] = ()) -> Nodes:
    """Every step once, but for those whose results are `known`."""
    nodes: Nodes = {}
    # A long sum would overflow a recursion. An entry with a node waits for that node's inputs.
    pending: list[tuple[Expression, Grid, Hashable, Node | None]]
    pending = [(root, grid, key_of(root, grid), None)]
    while pending:
        expression, part, key, node = pending.pop()
        if node is not None:
            nodes[key] = node
        elif key not in nodes and key not in known:
            step = step_of(expression, part)
            inputs = [(*source, key_of(*source), None) for source in step.inputs]
            node = Node(expression, part, step, [source[2] for source in inputs])
            pending.append((expression, part, key, node))
            # The deepest first, so that few results wait for it.
            inputs.reverse()
            pending += sorted(inputs, key=lambda source: source[0].depth)
    return nodes


def joint_reads(nodes: Nodes) -> list[Node]:
    """For each tensor whose parts lie among each other, as columns do: one read of them all."""
    reads: dict[int, list[Node]] = collections.defaultdict(list)
    for node in nodes.values():
        if node.step.cost and not node.inputs:
            reads[id(node.expression)].append(node)
    joint = []
    for parts in reads.values():
        if len(parts) > 2:
            tensor = parts[0].expression
            around = _box_around([part.grid for part in parts])
            step = tensor.step(around)
            if 2 * step.cost < sum(part.step.cost for part in parts):
                joint.append(Node(tensor, around, step, []))
    return joint


def _box_around(grids: list[Grid]) -> Grid:
    box = []
    for axis in zip(*grids, strict=True):
        first = min(int(positions[0]) for positions in axis)
        last = max(int(positions[-1]) for positions in axis)
        box.append(range(first, last + 1))
    return tuple(box)


def with_joint_reads(nodes: Nodes, reads: list[Node], limit: int) -> Nodes:
    """The nodes, with parts cut out of those `reads` that have at most `limit` values."""
    by_tensor = {id(read.expression): read for read in reads if size_of(read.grid) <= limit}
    if not by_tensor:
        return nodes
    result: Nodes = {}
    for key, node in nodes.items():
        read = by_tensor.get(id(node.expression))
        if read is not None:
            read_key = key_of(read.expression, read.grid)
            result.setdefault(read_key, read)
            step = Step([(read.expression, read.grid)], functools.partial(_cut_out, node, read))
            node = Node(node.expression, node.grid, step, [read_key])
        result.setdefault(key, node)  # one of the parts may be the joint read itself
    return result


def _cut_out(part: Node, read: Node, inputs: list[Values], workspace: Workspace) -> Values:
    place = tuple(map(positions_within, read.grid, part.grid))
    out = workspace.room(shape_of(part.grid), part.expression.dtype)
    copy_values(out, inputs[0][index_of(place)])
    return out
