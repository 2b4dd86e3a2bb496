"""A stored tensor that has not been read."""

from typing import Generic, TypeVar

from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.session import LoadSession

T = TypeVar("T")


class Slice(Generic[T]):
    """A tensor that has not been read, from `Checkpoint.slice`.

    Index it to read only that part. `save` takes it too, and copies it piece by piece.
    """

    __slots__ = ("_session", "_tensor")

    def __init__(self, _session: LoadSession, _tensor: StoredTensor) -> None:
        self._session = _session
        self._tensor = _tensor

    @property
    def shape(self) -> Shape:
        """That of the whole tensor."""
        return self._tensor.shape

    @property
    def dtype(self) -> DType:
        """What indexing gives: the stored dtype, or the one that `open` was asked to cast to."""
        is_cast = self._session.options.dtype(self._tensor.name) is not None
        return self._session.request(self._tensor).dtype if is_cast else self._tensor.dtype

    def __getitem__(self, index: object) -> T:
        """Read a part, by NumPy's indexing rules in every framework.

        Raises:
            IndexError: The index does not fit the shape.
            ValueError: The checkpoint is closed.
        """
        self._session.catalog.check_open()
        part: T = self._session.one(self._tensor, index)
        return part

    def __repr__(self) -> str:
        return f"<Slice {self._tensor.name!r}: {self.dtype} {self.shape}>"
