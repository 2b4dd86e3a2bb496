"""The stored tensors of one quantised weight, and the checks that all schemes need."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.dtypes import CASTABLE, NUMPY, DType
from tensorhaul._common.expression import Expression, Values
from tensorhaul._common.messages import listing, quote
from tensorhaul._common.tensors import Shape
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.decoding import ByGroup, Given, LookedUp, Scaled
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._compute.reshape import reshape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.scaled import Packing
from tensorhaul._read.leaves import expression_of

FLOAT8 = frozenset({DType.F8_E4M3, DType.F8_E5M2, DType.F8_E4M3FNUZ, DType.F8_E5M2FNUZ})
# Values between two powers of two, and the exponent's bias.
_SHAPES_OF_FLOATS = {DType.F8_E4M3: (8, 7), DType.F4: (2, 1)}
_OF_ACTIVATIONS = ("input_", "output_", "activation_")
_SMALL = 1 << 20  # values of a tensor that is read to describe another


class MisfitError(Exception):
    """The settings or the tensors are not what a scheme expects. It says what was found."""


class Parts:
    """Each is known by its name within the layer, in which the plain name counts as `weight`."""

    def __init__(
        self, catalog: Catalog, name: str, stored: Sequence[StoredTensor], io: str
    ) -> None:
        self.layer = name.removesuffix("weight").removesuffix(".")
        self._catalog, self._io = catalog, io
        self._stored = {_part_name(tensor.name, name): tensor for tensor in stored}
        self._unused = {part for part in self._stored if not part.startswith(_OF_ACTIVATIONS)}

    def __contains__(self, part: str) -> bool:
        return part in self._stored

    def take(self, part: str, dtypes: Collection[DType] = (), rank: int = 0) -> Expression:
        if (tensor := self._stored.get(part)) is None:
            raise MisfitError(f"it has {self.found()}, but no {part}")
        if tensor.refusal is not None:
            raise MisfitError(f"its {part} cannot be read: {tensor.refusal.cause}")
        is_wrong = (dtypes and tensor.dtype not in dtypes) or rank not in (0, len(tensor.shape))
        if is_wrong or 0 in tensor.shape:
            raise self.misfit()
        self._unused.discard(part)
        return expression_of(self._catalog, tensor, self._io)

    def factor(self, part: str) -> Expression:
        """As float32. A byte stands for a power of two."""
        stored = self.take(part, CASTABLE | FLOAT8 | {DType.U8, DType.F8_E8M0})
        if stored.dtype in CASTABLE:
            return converted(stored, DType.F32)
        return LookedUp(
            stored, values_of(DType.F8_E8M0 if stored.dtype is DType.U8 else stored.dtype)
        )

    def read(self, part: str, dtypes: Collection[DType]) -> Values:
        """A short vector, now."""
        if math.prod((stored := self.take(part, dtypes, 1)).shape) > _SMALL:
            raise self.misfit()
        return Evaluation(stored).values(tuple(map(range, stored.shape))).copy()

    def check_all_used(self) -> None:
        if self._unused:
            raise MisfitError(f"its scheme does not explain its {listing(sorted(self._unused))}")

    def found(self) -> str:
        stored = list(self._stored.items())[:8]
        return ", ".join(f"{quote(part)} ({t.dtype} {list(t.shape)})" for part, t in stored)

    def misfit(self) -> MisfitError:
        return MisfitError(f"its {self.found()} do not fit the config's scheme")

    def scaled(
        self,
        shape: Shape,
        codes: tuple[Expression, Packing, Expression],
        factors: Sequence[Expression],
        tile: Shape | None,
        index: str = "",
    ) -> Expression:
        """`tile` covers the last axes; None means that each factor is a whole row's or tensor's.

        `index` names a part that may give each column's group.
        """
        outline = (*factors[0].shape, *[1] * len(shape))[: len(shape)]
        if tile is None or math.prod(factors[0].shape) == 1:
            sizes = [
                1 if count == size else size for count, size in zip(outline, shape, strict=True)
            ]
        else:
            sizes = [*[1] * len(shape), *tile][len(tile) :]
        expected = tuple(-(-size // step) for size, step in zip(shape, sizes, strict=True))
        counts = {math.prod(factor.shape) for factor in factors}
        if not shape or outline != expected or counts != {math.prod(expected)}:
            raise self.misfit()
        factors = [reshape(factor, expected) for factor in factors]
        if index in self:
            groups = self.read(index, {DType.I32, DType.I64})
            if len(shape) != 2 or len(groups) != shape[1] or groups.max() >= expected[1]:
                raise self.misfit()
            if groups.min() < 0 <= groups.max():  # all are -1 where no order was set
                raise self.misfit()
            if groups[0] >= 0 and (groups != np.arange(shape[1]) // sizes[1]).any():
                factors, sizes[1] = [ByGroup(factor, groups) for factor in factors], 1
        return Scaled(shape, *codes, tuple(sizes), factors)


def _part_name(name: str, plain: str) -> str:
    if name.startswith(plain):
        return "weight" + name.removeprefix(plain)
    return name.removeprefix(plain.removesuffix("weight"))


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


def as_codes(stored: Expression) -> tuple[Expression, Packing, Expression]:
    """Of 8-bit floats or integers."""
    packing = Packing.E4M3 if stored.dtype is DType.F8_E4M3 else Packing.BYTES
    return stored, packing, Given(values_of(stored.dtype))


def as_e2m1(packed: Expression) -> tuple[Expression, Packing, Expression]:
    return packed, Packing.LOW_FIRST, Given(values_of(DType.F4))


def doubled(shape: Shape) -> Shape:
    """That of the values, if two are packed into each item."""
    return (*shape[:-1], 2 * shape[-1]) if shape else ()
