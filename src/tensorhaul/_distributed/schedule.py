"""Which rank reads which bytes, and in which round it passes them on. Pure, and the same on all."""

from collections.abc import Sequence

import msgspec

BUDGET = 24 << 20  # about the most that a rank sends or receives in one round
WIDEST_ROW = 4 << 20


class SharedTensor(msgspec.Struct, gc=False):
    """A tensor as rows, of which rank r needs columns r * chunk to (r + 1) * chunk.

    A chunk of 0 means that all need all. Sizes are in bytes, after any cast.
    """

    number: int
    rows: int
    row: int
    chunk: int

    def columns(self, rank: int) -> tuple[int, int]:
        if not self.chunk:
            return 0, self.row
        return min(rank * self.chunk, self.row), min((rank + 1) * self.chunk, self.row)


class Block(msgspec.Struct, gc=False):
    """A run of a tensor's rows."""

    tensor: SharedTensor
    first: int
    rows: int


Round = list[list[Block]]  # by the rank that reads them


def plan_rounds(tensors: Sequence[SharedTensor], size: int) -> list[Round]:
    """Each rank reads one equal stretch of the split tensors, and one of the whole ones."""
    split = [tensor for tensor in tensors if tensor.chunk]
    whole = [tensor for tensor in tensors if not tensor.chunk]
    return _deal(split, size) + _deal(whole, size)


def _deal(tensors: Sequence[SharedTensor], size: int) -> list[Round]:
    # A row costs its longest message, which is what bounds the buffers at both ends.
    total = sum(tensor.rows * (tensor.chunk or tensor.row) for tensor in tensors)
    count = -(-total // BUDGET)
    rounds: list[Round] = [[[] for _ in range(size)] for _ in range(count)]
    # The rows are cut into shares of one cost. A rank reads `count` shares in a row, one a round.
    share_cost = -(-total // max(1, count * size))
    dealt = 0
    for tensor in tensors:
        row_cost = tensor.chunk or tensor.row
        first = 0
        while first < tensor.rows:
            share = dealt // share_cost
            room = (share + 1) * share_cost - dealt
            rows = min(tensor.rows - first, -(-room // row_cost))
            rank, round_number = divmod(share, count)
            rounds[round_number][rank].append(Block(tensor, first, rows))
            first += rows
            dealt += rows * row_cost
    return rounds
