"""Which part of each tensor is one rank's."""

import dataclasses
import operator
from typing import Any

from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.text.patterns import Rule
from tensorhaul._formats.stored_tensor import StoredTensor


@dataclasses.dataclass(frozen=True)
class Rank:
    """One of several readers that each read their own part, with no communication.

    Pass it as `group=`, together with `split=`.

    Attributes:
        index: This reader's number, from 0.
        size: How many readers there are.

    Raises:
        ValueError: `index` is not below `size`.
    """

    index: int
    size: int

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.index) < operator.index(self.size):
            raise ValueError(
                f"a rank's index is from 0 to size - 1, not {self.index} of {self.size}"
            )


class Partitioner:
    """Cuts as `torch.chunk` does, so a late rank's part may be empty."""

    def __init__(self, split: object, rank: Rank) -> None:
        self.rank = rank
        self.dimensions = Rule("split", split, _dimension)

    def dimension(self, tensor: StoredTensor) -> int | None:
        dim = self.dimensions(tensor.name)
        rank = len(tensor.shape)
        if dim is not None and not -rank <= dim < rank:
            raise ValueError(
                f"{printable(tensor.file)}: tensor {quote(tensor.name)} of shape {tensor.shape} "
                f"has no dimension {dim} to split; narrow the pattern, or map this name to None"
            )
        return None if dim is None else dim % rank

    def index(self, tensor: StoredTensor, dim: int) -> tuple[slice, ...]:
        length = -(-tensor.shape[dim] // self.rank.size)
        return (slice(None),) * dim + (
            slice(self.rank.index * length, (self.rank.index + 1) * length),
        )


def _dimension(spec: Any) -> int | None:
    if isinstance(spec, bool) or not (spec is None or hasattr(spec, "__index__")):
        raise TypeError(f"split maps names to dimensions, which are integers, not {quote(spec)}")
    return None if spec is None else operator.index(spec)
