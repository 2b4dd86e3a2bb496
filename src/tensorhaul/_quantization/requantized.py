"""One weight, to be stored as the reference stores its own."""

import contextlib
import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorhaul._common.expression import Expression, Values
from tensorhaul._common.values.dtypes import CASTABLE, NUMPY, DType
from tensorhaul._common.values.tensors import Box, flat_bytes
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.encoding import Made, Mapped
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._compute.moves import swapped
from tensorhaul._compute.reshape import reshape
from tensorhaul._kernels.cast import cast
from tensorhaul._kernels.encoding import CodeKind, Squares
from tensorhaul._quantization.bands import Band, Bands, Once
from tensorhaul._quantization.encoder import Coded, Encoder, Kept, Method
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.rounding import POWERS_OF_TWO, Rule, usual_error


class Requantized:
    """A scheme's `encode` calls `coded`, and lays the result out with `as_part`."""

    def __init__(
        self, name: str, values: Expression, reference: Expression, parts: Parts, kept: Kept
    ) -> None:
        """`reference` has the values of the reference's `parts`, in the layout of `values`."""
        self.name = name
        self.parts = parts
        self.is_unchanged = Once(self._compare)
        self.siblings: list[Requantized | None] = []  # in its module; None for one left out
        self.is_transposed = False  # whether its quantiser took it the other way round
        self.was_written = False
        self._values = values
        self._reference = reference
        self._kept = kept
        self._encoder: Encoder | None = None
        self._whole: Callable[[], np.float32] = lambda: np.float32(1)
        self._old_whole: Once[np.float32] | None = None
        self._usual_error = 0.0
        self._change = 0.0  # of its first row from the reference's, over that row's norm

    def coded(self, kind: CodeKind, rule: Rule, is_swapped: bool = False) -> Coded:
        """With `is_swapped`, the codes have the weight's last two axes exchanged."""
        if self.parts.is_reordered:
            raise MisfitError("its columns were ordered by calibration; use llm-compressor")
        values = swapped(self._values) if is_swapped != self.is_transposed else self._values
        if is_swapped:
            # Each stored row takes from every band of a matrix, and threads overlap two matrices.
            self._kept.codes.make_room(2 * math.prod(values.shape[-2:]))
        self._usual_error = usual_error(kind)
        method = Method(kind, rule, self._whole)
        self._encoder = Encoder(self.name, values, self.parts.tile, method, self._kept)
        return self._encoder.coded()

    def whole_factor(self, part: str, rule: Callable[[np.float32], np.float32]) -> Expression:
        """The part that scales the whole weight, by its largest value. Call it before `coded`."""
        stored = Evaluation(self.parts.single_factor(part))
        self._old_whole = Once(lambda: np.float32(stored.values_once(())))
        dtype = NUMPY[self.parts.take(part, CASTABLE).dtype]
        self._whole = Once(lambda: np.float32(self._shared_whole(rule).astype(dtype)))
        made = Made(DType.F32, (), lambda _: np.array(self._whole()), [self._values])
        return self.as_part(part, made)

    def _shared_whole(self, rule: Callable[[np.float32], np.float32]) -> np.float32:
        """Servers fuse q, k and v, and need the factor that they share to stay shared."""
        assert self._old_whole is not None
        old = self._old_whole()
        sharing = []
        for other in self.siblings:
            if other is None:
                return old
            if other._old_whole is not None and other._old_whole() == old:
                sharing.append(other)
        if any(other.is_unchanged() for other in sharing):
            return old
        largest = max(other._encoder.largest() for other in sharing if other._encoder)
        return rule(largest) if largest else old

    def as_part(self, part: str, values: Expression) -> Expression:
        """Bytes of codes, or float32 scales, in the dtype and shape of the reference's part."""
        stored = self.parts.take(part)
        values = reshape(values, stored.shape)
        if values.dtype is not DType.F32:
            return Mapped(values, stored.dtype, lambda codes: codes)
        if stored.dtype in POWERS_OF_TWO:
            return Mapped(values, stored.dtype, _exponents)
        return converted(values, stored.dtype)

    def stored(self, new_parts: Mapping[str, Expression]) -> dict[str, Expression]:
        """Each of its tensors by name. An unchanged weight has the reference's very bytes."""
        tensors = {}
        for part, new in new_parts.items():
            tensors[self.parts.name_of(part)] = self._either(self.parts.take(part), new)
        return tensors

    def _either(self, old: Expression, new: Expression) -> Expression:
        evaluations = {True: Evaluation(old), False: Evaluation(new)}

        def make(box: Box) -> Values:
            self.was_written = True
            return evaluations[self.is_unchanged()].values_once(box)

        return Made(old.dtype, old.shape, make, [self._values, self._reference])

    def squares(self) -> Squares | None:
        """None if this process made none of its codes."""
        if self._encoder is None or not self._encoder.squares:
            return None
        return Squares(*map(math.fsum, zip(*self._encoder.squares.values(), strict=True)))

    def loses_its_change(self) -> bool:
        """Whether it is so near the reference's values that most of it rounds back to them."""
        return 0 < self._change < 0.7 * self._usual_error

    def _compare(self) -> bool:
        dtype = self._values.dtype
        if self._equals(converted(self._reference, dtype)):
            return True
        # It may have been dequantised in the reference's own dtype, and widened since.
        is_wider = self._reference.exact is not None and dtype.bits > self._reference.dtype.bits
        return is_wider and self._equals(self._reference)

    def _equals(self, reference: Expression) -> bool:
        *_, columns = self._values.shape
        shape = (1, math.prod(self._values.shape) // columns, columns)
        bands = Bands(shape, tile=(1, 1, 1))
        sides = [Evaluation(reshape(side, shape)) for side in (self._values, reference)]

        def is_equal(band: Band) -> bool:
            ours, theirs = (side.values_once(bands.box(band)) for side in sides)
            if self._values.dtype is reference.dtype and np.array_equal(ours, theirs):
                return True
            # A maker's decoder may give a zero the other sign.
            return np.array_equal(_wide(ours, self._values.dtype), _wide(theirs, reference.dtype))

        # Nearly every weight that changed did so in its first row, which is little to read.
        ours, theirs = (side.values_once(bands.box(Band(0, range(1)))) for side in sides)
        ours = _wide(ours, self._values.dtype)
        theirs = _wide(theirs, reference.dtype)
        if not np.array_equal(ours, theirs):
            with np.errstate(all="ignore"):
                self._change = math.sqrt(np.square(ours - theirs).sum() / np.square(ours).sum())
            return False
        both = Made(DType.F32, (), lambda _: np.zeros(()), [self._values, reference])
        with contextlib.closing(bands.each(is_equal, both)) as results:
            return all(results)


def _wide(values: Values, dtype: DType) -> Values:
    if dtype is DType.F64:
        return values
    cast(flat_bytes(values), dtype, flat_bytes(wide := np.empty(values.shape)), DType.F64)
    return wide


def _exponents(powers: Values) -> Values:
    return (np.ascontiguousarray(powers).view(np.uint32) >> 23).astype(np.uint8)
