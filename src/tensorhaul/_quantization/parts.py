"""The stored tensors of one quantised weight, and the checks that all schemes need."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression, Values
from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.dtypes import CASTABLE, NUMPY, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.decoding import ByGroup, LookedUp, Scaled
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._compute.reshape import reshape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.scaled import Packing
from tensorhaul._read.checking import Checking
from tensorhaul._read.leaves import expression_of

FLOAT8 = frozenset({DType.F8_E4M3, DType.F8_E5M2, DType.F8_E4M3FNUZ, DType.F8_E5M2FNUZ})
# Values between two powers of two, and the exponent's bias.
_SHAPES_OF_FLOATS = {DType.F8_E4M3: (8, 7), DType.F4: (2, 1)}
_SMALL = 1 << 20  # values of a tensor that is read to describe another


class MisfitError(Exception):
    """The settings or the tensors are not what a scheme expects. It says what was found."""


class Codes(NamedTuple):
    """A weight's codes, and what each stands for before it is scaled."""

    shape: Shape  # of the values
    stored: Expression
    packing: Packing
    table: Expression


class MissingPartError(MisfitError):
    """The scheme is understood, and asks for a tensor that is not there."""


class Parts:
    """A weight's stored tensors. It keeps count of those that a scheme has used."""

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        stored: Mapping[str, StoredTensor],
        *,
        io: str,
        warn: Callable[[str], None],
    ) -> None:
        """`stored` is by the parts' names. `warn` takes a reason why the values may be wrong."""
        self.layer = name.removesuffix("weight").removesuffix(".")
        self.warn = warn
        self._catalog = catalog
        self._io = io
        self._stored = stored
        self._unused = set(stored)
        # What `scaled` found, for an encoder.
        self.tile: Shape = ()
        self.is_reordered = False

    def __contains__(self, part: str) -> bool:
        return part in self._stored

    def names(self) -> list[str]:
        return list(self._stored)

    def name_of(self, part: str) -> str:
        """The name of the stored tensor."""
        return self._stored[part].name

    def take(self, part: str, dtypes: Collection[DType] = (), rank: int = 0) -> Expression:
        """A part as it is stored. It must have one of `dtypes`, and `rank` axes, if given."""
        tensor = self._stored.get(part)
        if tensor is None:
            raise MissingPartError(f"it has {self.found()}, but no {part}")
        if tensor.refusal is not None:
            raise MisfitError(f"its {part} cannot be read: {tensor.refusal.cause}")
        is_wrong = (dtypes and tensor.dtype not in dtypes) or rank not in (0, len(tensor.shape))
        if is_wrong or 0 in tensor.shape:
            raise self.misfit()
        self._unused.discard(part)
        return expression_of(self._catalog, tensor, self._io)

    def factor(self, part: str) -> Expression:
        """A part as float32. A byte stands for a power of two."""
        stored = self.take(part, CASTABLE | FLOAT8 | {DType.U8, DType.F8_E8M0})
        if stored.dtype in CASTABLE:
            return converted(stored, DType.F32)
        dtype = DType.F8_E8M0 if stored.dtype is DType.U8 else stored.dtype
        return LookedUp(stored, values_of(dtype))

    def single_factor(self, part: str) -> Expression:
        """A part that is one factor for the whole weight."""
        factor = self.factor(part)
        if factor.shape not in ((), (1,)):
            raise self.misfit()
        return reshape(factor, ())

    def read(self, part: str, dtypes: Collection[DType]) -> Values:
        """The values of a short vector, which is read now."""
        stored = self.take(part, dtypes, rank=1)
        if math.prod(stored.shape) > _SMALL:
            raise self.misfit()
        values = Evaluation(stored).values(tuple(map(range, stored.shape))).copy()
        if self._catalog.ledger is not None:  # no expression will show that it was used
            Checking().confirm_expressions([stored])
        return values

    def check_all_used(self, activation_scales: Collection[str], shape: Shape) -> None:
        """Only scales of activations may be left: one for the layer, or for each of its experts."""
        counts = (1, shape[0]) if len(shape) == 3 else (1,)
        unexplained = [
            tensor.name
            for part, tensor in self._stored.items()
            if part in self._unused
            and not (part in activation_scales and math.prod(tensor.shape) in counts)
        ]
        if unexplained:
            raise MisfitError(f"its scheme does not explain {listing(unexplained)}")

    def found(self) -> str:
        stored = list(self._stored.values())[:8]
        return ", ".join(f"{quote(t.name)} ({t.dtype} {list(t.shape)})" for t in stored)

    def misfit(self) -> MisfitError:
        return MisfitError(f"its {self.found()} do not fit the config's scheme")

    def scaled(
        self,
        codes: Codes,
        factors: Sequence[Expression],
        tile: Shape | None,
        index: str = "",
        is_permuted: bool = False,
    ) -> Expression:
        """The codes' values, less the second factor if there is one, times the first.

        `tile` is what one factor covers of the last axes; None means a whole row or tensor.
        `index` names a part that may give each column's group, and has to if `is_permuted`.
        """
        shape = codes.shape
        if len(shape) < len(tile or (1,)):
            raise self.misfit()
        padded = factors[0].shape + (1,) * len(shape)
        outline = padded[: len(shape)]  # how many factors there are along each axis
        if tile is None or math.prod(factors[0].shape) == 1:
            sizes = _whole_axes(shape, outline)
        else:
            sizes = [1] * (len(shape) - len(tile)) + list(tile)
        expected = tuple(-(-size // step) for size, step in zip(shape, sizes, strict=True))
        counts = {math.prod(factor.shape) for factor in factors}
        if outline != expected or counts != {math.prod(expected)}:
            raise self.misfit()
        factors = [reshape(factor, expected) for factor in factors]
        if index in self or (is_permuted and expected[-1] > 1):
            groups = self._groups(index, shape, expected[-1])
            in_order = np.arange(shape[1]) // sizes[1]
            if groups[0] >= 0 and (groups != in_order).any():
                factors = [ByGroup(factor, groups) for factor in factors]
                sizes[1] = 1
                self.is_reordered = True
        self.tile = tuple(sizes)
        return Scaled(shape, codes.stored, codes.packing, codes.table, tuple(sizes), factors)

    def _groups(self, part: str, shape: Shape, count: int) -> Values:
        """Each column's group. All are -1 where no order was set."""
        groups = self.read(part, {DType.I32, DType.I64})
        if len(shape) != 2 or len(groups) != shape[1] or groups.max() >= count:
            raise self.misfit()
        if groups.min() < 0 <= groups.max():
            raise self.misfit()
        return groups


def _whole_axes(shape: Shape, counts: Shape) -> list[int]:
    """What one factor covers, if each axis has either a factor for each position or just one."""
    sizes = list(shape)
    for axis, count in enumerate(counts):
        if count == shape[axis]:
            sizes[axis] = 1
    return sizes


@functools.cache
def values_of(dtype: DType) -> Values:
    """What each code of a narrow dtype stands for. The usual ones spare ml_dtypes' slow import."""
    codes = np.arange(1 << dtype.bits)
    if dtype is DType.F8_E8M0:
        return np.where(codes < 255, 2.0 ** (codes - 127), np.nan).astype(np.float32)
    if dtype not in _SHAPES_OF_FLOATS:
        return codes.astype(np.uint8).view(NUMPY[dtype]).astype(np.float32)
    steps, bias = _SHAPES_OF_FLOATS[dtype]
    exponents, fractions = np.divmod(codes[: len(codes) // 2], steps)
    sizes = np.ldexp((exponents > 0) + fractions / steps, np.maximum(exponents, 1) - bias)
    sizes[127:] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
