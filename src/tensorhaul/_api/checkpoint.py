"""An open checkpoint."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.messages import listing, plural
from tensorhaul._common.values.tensors import TensorInfo
from tensorhaul._read.session import Handle, LoadSession
from tensorhaul._read.slices import Slice

if TYPE_CHECKING:
    from tensorhaul._lazy.tensor import LazyTensor

T = TypeVar("T")
_ROWS_IN_A_NOTEBOOK = 300


class _ByName(Mapping[str, T]):
    """A catalog's names. Only `[name]` pays for the near matches that its `KeyError` offers."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.tensors)

    def __len__(self) -> int:
        return len(self._catalog.tensors)


class Checkpoint(_ByName[T], Handle):
    """A read-only, thread-safe mapping of names to tensors, made by `tensorhaul.open`.

    Each lookup reads afresh, so two results never share memory. Tensors outlive the handle.
    Use it in a `with` block, or call `close`.
    """

    def __init__(self, _session: LoadSession) -> None:
        super().__init__(_session.catalog)
        self._session = _session

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the file's metadata, without tensorhaul's own keys.

        GGUF's numbers, flags and arrays are JSON text, which is made when it is looked at.
        """
        return self._catalog.own_metadata()

    @property
    def info(self) -> Mapping[str, TensorInfo]:
        """What is stored under each name, before any cast. Reads nothing."""
        return _Info(self._catalog)

    def slice(self, name: str) -> Slice[T]:
        """A stand-in for the tensor `name`: index it by NumPy's rules to read only that part.

        Raises:
            NoMatchError: There is no such tensor.
        """
        return Slice(self._session, self._catalog.find(name))

    def lazy(self) -> "dict[str, LazyTensor]":
        """A stand-in for each tensor, to reshape, join and compute with. Reads nothing.

        They are valid while the checkpoint is open. A mapping of them can be saved or loaded.
        """
        from tensorhaul._lazy.tensor import lazy_tensors_of

        return lazy_tensors_of(self._session)

    def close(self) -> None:
        """Let go of the files. Tensors that were read stay valid; further reads raise."""
        self._catalog.close()

    def __getitem__(self, name: str) -> T:
        """Read the tensor `name`.

        Raises:
            NoMatchError: There is no such tensor. It is a `KeyError`, and offers near matches.
            UnsupportedError: The framework cannot hold it.
            ValueError: The checkpoint is closed.
        """
        self._catalog.check_open()
        tensor: T = self._session.one(self._catalog.find(name))
        return tensor

    def get(self, name: str, default: Any = None) -> T | Any:
        """Read the tensor `name`, or give `default` if there is none."""
        return self[name] if name in self._catalog.tensors else default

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
        state = "closed" if self._catalog.is_closed else self._session.options.framework.name
        return f"<Checkpoint {self._catalog.name!r}: {len(self)} tensors, {state}>"

    def _repr_html_(self) -> str:
        """For notebooks: the tree of names, in which repeated layers fold together."""
        import html

        from tensorhaul._common.values import tree

        rows = [row.cells() for row in tree.rows(self.info.values())]
        if (hidden := len(rows) - _ROWS_IN_A_NOTEBOOK) > 0:
            rows[_ROWS_IN_A_NOTEBOOK:] = [[f"and {plural(hidden, 'more row')}"]]
        cell = '<td style="text-align: left; white-space: pre">{}</td>'.format
        lines = ("".join(cell(html.escape(text)) for text in row) for row in (tree.COLUMNS, *rows))
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        caption = f"<caption>{html.escape(repr(self))}</caption>"
        return f'<table style="font-family: monospace">{caption}{body}</table>'


class _Info(_ByName[TensorInfo]):
    def __getitem__(self, name: str) -> TensorInfo:
        return self._catalog.find(name).info()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._catalog.tensors else default

    def __repr__(self) -> str:
        return f"<TensorInfo of {plural(len(self), 'tensor')}: {listing(self, 3)}>"
