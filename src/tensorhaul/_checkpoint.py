"""An open checkpoint, and slices of its tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from numpy.typing import NDArray

from tensorhaul._dtypes import DType
from tensorhaul._engine import outgoing
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.reader import Reader
from tensorhaul._formats import annotations
from tensorhaul._tensors import Shape, Tensor, TensorInfo
from tensorhaul._text import printable


class Checkpoint(Mapping[str, Any]):
    """A read-only, thread-safe mapping of names to tensors, made by `tensorhaul.open`.

    Each lookup reads afresh, so two results never share memory. Tensors outlive the handle.
    """

    def __init__(self, _reader: Reader) -> None:
        self._reader, self._catalog = _reader, _reader.catalog
        self._closed = False

    @property
    def metadata(self) -> dict[str, str]:
        return annotations.without_ours(self._catalog.metadata or {})

    @property
    def info(self) -> Mapping[str, TensorInfo]:
        """What is stored, before any cast. Reads nothing."""
        return _Info(self._catalog)

    def slice(self, name: str) -> "Slice":
        """A stand-in for a tensor: index it by NumPy's rules to read only that part."""
        return Slice(self, self._catalog.find(name))

    def close(self) -> None:
        self._closed = True
        self._catalog.close()

    def _open_reader(self) -> Reader:
        if self._closed:
            raise ValueError(f"{printable(self._catalog.name)} is closed; open it again")
        return self._reader

    def __getitem__(self, name: str) -> Tensor:
        return self._open_reader().one(self._catalog.find(name))

    def get(self, name: str, default: Any = None) -> Tensor:
        return self[name] if name in self._catalog.info else default

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.info

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.info)

    def __len__(self) -> int:
        return len(self._catalog.info)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # A Mapping would read every tensor to compare.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        raise TypeError("a Checkpoint cannot be pickled; pass its source, and open that again")

    def __repr__(self) -> str:
        state = "closed" if self._closed else self._reader.framework.name
        return f"<Checkpoint {self._catalog.name!r}: {len(self)} tensors, {state}>"


class Slice:
    """A tensor that has not been read. `save` takes it, and copies it piece by piece."""

    __slots__ = ("_checkpoint", "_info")

    def __init__(self, checkpoint: Checkpoint, info: TensorInfo) -> None:
        self._checkpoint, self._info = checkpoint, info

    @property
    def shape(self) -> Shape:
        return self._info.shape

    @property
    def dtype(self) -> DType:
        reader = self._checkpoint._reader
        is_cast = reader.casts.wanted(self._info.name) is not None
        return reader.want(self._info).dtype if is_cast else self._info.dtype

    def __getitem__(self, index: object) -> Tensor:
        return self._checkpoint._open_reader().one(self._info, index)

    def _values(self) -> Iterator[NDArray[Any]]:
        return outgoing.values(self._checkpoint._open_reader(), self._info)

    def __repr__(self) -> str:
        return f"<Slice {self._info.name!r}: {self.dtype} {self.shape}>"


class _Info(Mapping[str, TensorInfo]):
    """A read-only view whose `KeyError` offers near matches."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __getitem__(self, name: str) -> TensorInfo:
        return self._catalog.find(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self._catalog.info.get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.info

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.info)

    def __len__(self) -> int:
        return len(self._catalog.info)

    def __repr__(self) -> str:
        return repr(dict(self._catalog.info))
