"""Makes costly matrix products ahead of the tiles that need them, so that each is made once.

A tile holds the whole inner axis of its products. That is best when the tile needs those values
anyway. When it does not, as for the column sums of a tall matrix, every tile would make a pass over
the operands. Such products are summed up in blocks instead, and tiles then read the result.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Positions,
    Step,
    Values,
    compact,
    holds,
    index_of,
    positions_within,
    shape_of,
    size_of,
)
from tensorhaul._common.runtime import cancellation
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.arithmetic import Product
from tensorhaul._compute.moves import Joined, Taken
from tensorhaul._compute.spool import Spool
from tensorhaul._compute.tiling import Tiler, cost_of
from tensorhaul._compute.unfolding import Node, Nodes, unfold

_LONG_CHAIN = 16  # steps, which take longer to repeat than their result takes to write and read


class _Result(NamedTuple):
    grid: Grid  # the part of the product that was made
    values: Expression


class Staged:
    """The parts of expressions that have been made."""

    def __init__(self, results: Mapping[Expression, _Result] | None = None) -> None:
        self.results = dict(results or {})

    def step_of(self, expression: Expression, grid: Grid) -> Step:
        """The expression's own step, unless its values are at hand."""
        if not self.has(expression, grid):
            return expression.step(grid)
        result = self.results[expression]
        place = tuple(map(positions_within, result.grid, grid))
        return Step([(result.values, place)], lambda values, _: values[0])

    def has(self, expression: Expression, grid: Grid) -> bool:
        result = self.results.get(expression)
        return result is not None and all(map(holds, result.grid, grid))

    def lacks(self, expression: Expression, grid: Grid) -> TypeGuard[Product]:
        """Whether this is a part of a costly product, and has not been made."""
        if isinstance(expression, Product) and expression.is_costly:
            return not self.has(expression, grid)
        return False

    def lacks_any(self, nodes: Nodes) -> bool:
        return any(self.lacks(node.expression, node.grid) for node in nodes.values())


ValuesOf = Callable[[Expression, Staged], Values]


class Staging:
    """Makes the costly products that one grid needs, in blocks of at most `limit` values."""

    def __init__(
        self, root: Expression, grid: Grid, earlier: Staged, values_of: ValuesOf, limit: int
    ) -> None:
        self._root = root
        self._grid = grid
        self._staged = Staged(earlier.results)
        self._values_of = values_of
        self._limit = limit

    def run(self) -> Staged:
        spool = Spool(memory=4 * self._limit)  # one block of float32
        for product, grid in reversed(self._needed_products()):
            if (shared := self._long_shared_chain(product, grid)) is not None:
                self._hold(shared.expression, shared.grid)
            blocked = _BlockedProduct(product, grid, self._staged, self._values_of, self._limit)
            self._staged.results[product] = _Result(grid, blocked.make(spool))
        return self._staged

    def _needed_products(self) -> list[tuple[Product, Grid]]:
        """Each product, with one grid for all its uses, before those that its operands hold."""
        asked: dict[Product, list[Grid]] = {}
        queue: list[tuple[int, int, Product]] = []

        def stopping_at_products(expression: Expression, grid: Grid) -> Step:
            if not self._staged.lacks(expression, grid):
                return self._staged.step_of(expression, grid)
            if expression not in asked:
                # The deepest first: whatever uses a product is deeper than it.
                heapq.heappush(queue, (-expression.depth, len(asked), expression))
            asked.setdefault(expression, []).append(grid)
            return expression.step(grid)._replace(inputs=[])

        needed = []
        seen = set(unfold(self._root, self._grid, stopping_at_products))
        while queue:
            _, _, product = heapq.heappop(queue)
            grid = tuple(map(_union, product.shape, zip(*asked[product], strict=True)))
            needed.append((product, grid))
            for operand, part in product.operands(grid, product.inner):
                seen.update(unfold(operand, part, stopping_at_products, known=seen))
        return needed

    def _long_shared_chain(self, product: Product, grid: Grid) -> Node | None:
        """The end of a long chain of steps that the product needs, and later steps need again.

        With one normalisation after another, each would otherwise repeat all that came before it.
        """
        needed = unfold(product, grid, self._staged.step_of)
        largest = max(size_of(node.grid) for node in needed.values())
        if not _is_long_chain(needed, largest):
            return None

        def stopping_at_it(expression: Expression, part: Grid) -> Step:
            step = self._staged.step_of(expression, part)
            return step._replace(inputs=[]) if expression is product else step

        others = unfold(self._root, self._grid, stopping_at_it)
        for key, node in reversed(needed.items()):
            if key in others and node.expression is not product and size_of(node.grid) == largest:
                chain = unfold(node.expression, node.grid, self._staged.step_of)
                return node if _is_long_chain(chain, largest) else None
        return None

    def _hold(self, expression: Expression, grid: Grid) -> None:
        """Put these values in a temporary file, and drop what only they needed."""
        taken = Taken(expression, grid)
        whole = tuple(map(range, taken.shape))
        first_tile = Tiler(taken, whole, self._staged.step_of, self._limit).tiles()[0]
        cuts = list(map(_cut, grid, shape_of(first_tile)))
        spool = Spool(memory=0)
        blocks = (
            spool.hold(self._values_of(Taken(expression, block), self._staged), expression.dtype)
            for block in itertools.product(*cuts)
        )
        results = self._staged.results
        results[expression] = _Result(grid, _joined(blocks, counts=tuple(map(len, cuts))))
        rest = unfold(self._root, self._grid, self._staged.step_of)
        for unused in results.keys() - {node.expression for node in rest.values()}:
            del results[unused]


def _is_long_chain(nodes: Nodes, size: int) -> bool:
    return sum(size_of(node.grid) for node in nodes.values()) > _LONG_CHAIN * size


def _union(size: int, parts: tuple[Positions, ...]) -> Positions:
    longest = max(parts, key=len)
    if all(holds(longest, part) for part in parts):
        return longest
    is_asked = np.zeros(size, bool)
    for part in parts:
        is_asked[index_of((part,))] = True
    return compact(np.flatnonzero(is_asked))


class _BlockedProduct:
    """A product's terms have its result's axes and then the inner one. Blocks are cut from them."""

    def __init__(
        self, product: Product, grid: Grid, staged: Staged, values_of: ValuesOf, limit: int
    ) -> None:
        self._product = product
        self._terms = (*grid, product.inner)
        self._staged = staged
        self._values_of = values_of
        self._limit = limit

    def make(self, spool: Spool) -> Expression:
        *outer, inner = map(_cut, self._terms, self._block_shape())
        dtype = self._product.dtype
        blocks = (spool.hold(self._sum(grid, inner), dtype) for grid in itertools.product(*outer))
        return _joined(blocks, counts=tuple(map(len, outer)))

    def _sum(self, grid: Grid, inner: list[Positions]) -> Values:
        total = self._multiply(grid, inner[0])
        for positions in inner[1:]:
            with np.errstate(all="ignore"):
                total += self._multiply(grid, positions)
        return total

    def _multiply(self, grid: Grid, inner: Positions) -> Values:
        cancellation.check()
        left, right = (
            self._values_of(Taken(operand, part), self._staged)
            for operand, part in self._product.operands(grid, inner)
        )
        with np.errstate(all="ignore"):
            result: Values = np.matmul(left, right)
        return result

    def _block_shape(self) -> Shape:
        """Halves the cheapest axis until a block's operands and its result are within the limit."""
        shape = shape_of(self._terms)
        while excess := self._excess(shape):
            halved = [
                (*shape[:axis], (size + 1) // 2, *shape[axis + 1 :])
                for axis, size in enumerate(shape)
            ]
            smaller = [option for option in halved if self._excess(option) < excess]
            shape = min(smaller, key=self._cost)
        return shape

    def _first_operands(self, shape: Shape) -> list[tuple[Expression, Grid]]:
        *grid, inner = (axis[:size] for axis, size in zip(self._terms, shape, strict=True))
        return self._product.operands(tuple(grid), inner)

    def _excess(self, shape: Shape) -> int:
        sizes = [size_of(grid) for _, grid in self._first_operands(shape)]
        sizes.append(math.prod(shape[:-1]))
        return sum(size for size in sizes if size > self._limit)

    def _cost(self, shape: Shape) -> float:
        """Of all blocks of this shape, judged by the first."""
        cost = math.prod(shape[:-1])  # for adding it to the sum
        for operand, grid in self._first_operands(shape):
            cost += sum(map(cost_of, unfold(operand, grid, self._staged.step_of).values()))
        return cost * size_of(self._terms) / math.prod(shape)


def _cut(positions: Positions, size: int) -> list[Positions]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def _joined(blocks: Iterator[Expression], counts: Shape, axis: int = 0) -> Expression:
    """One expression of blocks that come in row-major order, so many along each axis."""
    if axis == len(counts):
        return next(blocks)
    return Joined([_joined(blocks, counts, axis + 1) for _ in range(counts[axis])], axis)
