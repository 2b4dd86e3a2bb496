"""`LazyTensor`, and the ways between it and catalogs."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import check_text, quote
from tensorhaul._common.values.dtypes import DType, parse_dtype
from tensorhaul._common.values.tensors import MAX_RANK, Shape
from tensorhaul._compute.arithmetic import (
    FLOATS,
    Constant,
    Elementwise,
    Product,
    converted,
    rounded,
    working_dtype,
)
from tensorhaul._compute.moves import Taken, moved, transposed
from tensorhaul._compute.reshape import reshape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._read.indexing import resolve
from tensorhaul._read.leaves import InMemory, Stored, expression_of, stored_io
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession
from tensorhaul._read.slices import Slice


class _DTypeError(TypeError, ValueError):
    pass


class LazyTensor:
    """A tensor that is read, and computed, only when it is saved, loaded or `read`.

    `Checkpoint.lazy` makes them. Basic indexing, `+ - * /` and `@` follow NumPy's rules, and give
    lazy tensors. Arithmetic runs in float32, or float64 if an operand is, and is rounded once at
    the end: to the first tensor's dtype, unless the result is cast.
    """

    __module__ = "tensorhaul"
    __slots__ = ("_expression",)
    __array_ufunc__ = None  # so that NumPy leaves `array * lazy` to us

    def __init__(self, _expression: Expression) -> None:
        self._expression = _expression

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self._expression.shape

    @property
    def dtype(self) -> DType:
        """That of its values."""
        return self._expression.dtype

    def read(self, framework: str = "numpy", device: object = None) -> Any:
        """Make its values now, in memory of their own.

        Args:
            framework: As for `load`.
            device: As for `load`.

        Raises:
            UnsupportedError: The framework or the device cannot hold it.
            ValueError: A checkpoint that it comes from is closed.
        """
        catalog = catalog_of({repr(self): self})
        session = LoadSession(catalog, ReadOptions.parse(framework, device))
        return session.read(session.requests(catalog.tensors.values()))[0]

    def __getitem__(self, index: object) -> "LazyTensor":
        resolved = resolve(self.shape, index)
        if resolved.advanced:
            raise IndexError(
                "a lazy tensor takes integers, slices, ellipsis and None; for arrays, "
                "`concatenate` its parts, or index what `read` gives"
            )
        taken = tuple(
            positions[::-1] if axis in resolved.backwards else positions
            for axis, positions in enumerate(resolved.ranges)
        )
        part = self._expression
        if taken != tuple(map(range, self.shape)):
            part = moved(part, lambda source: Taken(source, taken))
        return LazyTensor(reshape(part, tuple(resolved.shape)))

    def __iter__(self) -> Iterator["LazyTensor"]:
        if not self.shape:
            raise TypeError("a tensor of no dimensions has no rows")
        return map(self.__getitem__, range(self.shape[0]))

    @property
    def T(self) -> "LazyTensor":
        """With its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "LazyTensor":
        """With its axes in this order, as in NumPy; by default reversed.

        Args:
            axes: Every axis once, or one sequence of them.
        """
        rank = len(self.shape)
        given = _integers(axes) if axes and axes[0] is not None else range(rank)[::-1]
        order = [positive_axis(axis, rank) for axis in given]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"the axes {tuple(given)} do not name each of shape {self.shape} once")
        if order == sorted(order):
            return self
        return LazyTensor(moved(self._expression, lambda source: transposed(source, order)))

    def reshape(self, *shape: Any) -> "LazyTensor":
        """The same values, in row-major order, in another shape.

        Args:
            shape: The sizes, or one sequence of them. One may be -1.
        """
        asked = _integers(shape)
        count = math.prod(self.shape)
        known = math.prod(size for size in asked if size != -1)
        sizes = tuple(count // known if size == -1 and known else size for size in asked)
        is_valid = asked.count(-1) < 2 and min(sizes, default=0) >= 0 and len(sizes) <= MAX_RANK
        if not is_valid or math.prod(sizes) != count:
            raise ValueError(f"a tensor of shape {self.shape} cannot take the shape {asked}")
        return LazyTensor(reshape(self._expression, sizes))

    def astype(self, dtype: object) -> "LazyTensor":
        """Cast as NumPy does, with one rounding.

        Args:
            dtype: A name, or any framework's dtype.
        """
        wanted = parse_dtype(dtype)
        if self.dtype is DType.C64 is not wanted:
            raise _DTypeError(f"a cast of C64 to {wanted} would lose the imaginary parts")
        return LazyTensor(converted(self._expression, wanted))

    def __add__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.add, self, other)

    def __radd__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.add, other, self)

    def __sub__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.subtract, self, other)

    def __rsub__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.subtract, other, self)

    def __mul__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.multiply, self, other)

    def __rmul__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.multiply, other, self)

    def __truediv__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.divide, self, other)

    def __rtruediv__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.divide, other, self)

    def __matmul__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.matmul, self, other)

    def __rmatmul__(self, other: object) -> "LazyTensor":
        return _arithmetic(np.matmul, other, self)

    def __neg__(self) -> "LazyTensor":
        return _arithmetic(np.negative, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.read(), dtype)

    def __reduce__(self) -> str:
        raise TypeError("a LazyTensor cannot be pickled; `read` it, or open its source again")

    def __repr__(self) -> str:
        return f"<LazyTensor {self.dtype} {self.shape}>"


LazyTensors = dict[str, LazyTensor]


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis % rank


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    is_sequence = len(arguments) == 1 and isinstance(arguments[0], Iterable)
    return tuple(map(operator.index, arguments[0] if is_sequence else arguments))


def lazy_of(session: LoadSession, tensor: StoredTensor) -> LazyTensor:
    """As the handle would read it: cast, if it was opened with a dtype."""
    io = stored_io(session.options.io)
    if session.options.dtype(tensor.name) is None or tensor.refusal is not None:
        return LazyTensor(expression_of(session.catalog, tensor, io))
    request = session.request(tensor)
    return LazyTensor(converted(expression_of(session.catalog, request.tensor, io), request.dtype))


def lazy_tensors_of(session: LoadSession) -> LazyTensors:
    catalog = session.catalog
    catalog.check_open()
    tensors = {name: lazy_of(session, tensor) for name, tensor in catalog.tensors.items()}
    session.casts.report(catalog.name)
    return tensors


def lazy_tensors(catalog: Catalog, io: Any = "auto") -> LazyTensors:
    """Each of a catalog's tensors, as it is stored."""
    return lazy_tensors_of(LoadSession(catalog, ReadOptions.parse("raw", io=io)))


def as_lazy(tensor: Any) -> LazyTensor:
    if isinstance(tensor, LazyTensor):
        return tensor
    if isinstance(tensor, Slice):
        return lazy_of(tensor._session, tensor._tensor)
    if (framework := frameworks.of(tensor)) is None:
        raise TypeError(f"a {type(tensor).__name__} is not a tensor")
    if framework.spread(tensor) is not None:
        raise UnsupportedError("it is spread over ranks; give the whole tensor")
    return LazyTensor(InMemory(framework, tensor))


def catalog_of(tensors: Mapping[str, Any]) -> Catalog:
    """Of lazy or real tensors. One that stands under several names is tied."""
    name = f"<{type(tensors).__name__}>"
    stored = {}
    ties = {}
    firsts: dict[object, str] = {}
    for key, tensor in tensors.items():
        check_text(key, "a tensor's name")
        try:
            expression = as_lazy(tensor)._expression
        except (TypeError, UnsupportedError) as error:
            raise type(error)(f"the source's {quote(key)}: {error}") from None
        stored[key] = StoredTensor.computed(key, expression, name)
        if isinstance(expression, Stored) and expression.tensor.refusal is not None:
            stored[key] = msgspec.structs.replace(expression.tensor, name=key)
        if (first := firsts.setdefault(expression.identity(), key)) != key:
            ties[key] = first
    return Catalog(name, []).showing(stored, ties)


def _arithmetic(function: Callable[..., Any], *operands: Any) -> LazyTensor:
    try:
        terms = [_number_or_expression(operand) for operand in operands]
    except TypeError:
        return NotImplemented  # type: ignore[no-any-return]
    tensors = [term for term in terms if isinstance(term, Expression)]
    if others := [tensor.dtype for tensor in tensors if tensor.dtype not in FLOATS]:
        raise _DTypeError(
            f"arithmetic is for floats, and would round {others[0]} values; leave such a tensor as "
            'it is, or call astype("float32") first'
        )
    wide = working_dtype(tensors)
    inputs: list[Expression] = []
    for term in terms:
        if isinstance(term, Expression):
            inputs.append(converted(term, wide))
        else:
            inputs.append(Constant(term, wide))
    try:
        exact = _product(*inputs) if function is np.matmul else Elementwise(function, inputs)
    except ValueError:
        shapes = " and ".join(str(tensor.shape) for tensor in inputs)
        raise ValueError(f"the shapes {shapes} do not fit for {function.__name__}") from None
    return LazyTensor(rounded(exact, tensors[0].dtype))


def _number_or_expression(operand: Any) -> float | Expression:
    if isinstance(operand, numbers.Real):
        return float(operand)
    return as_lazy(operand)._expression


def _product(left: Expression, right: Expression) -> Expression:
    """A vector counts as a matrix for the product, and that axis goes again."""
    rows = reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
    columns = reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    if not (rows.shape and columns.shape) or rows.shape[-1] != columns.shape[-2]:
        raise ValueError
    product = Product(rows, columns)
    *stacks, height, width = product.shape
    kept = [height] * (rows is left) + [width] * (columns is right)
    return reshape(product, (*stacks, *kept))


def square_root(tensor: LazyTensor) -> LazyTensor:
    return _arithmetic(np.sqrt, tensor)
