"""An opened checkpoint, as the engine sees it."""

from collections.abc import Mapping

import msgspec

from tensorhaul._dtypes import DType
from tensorhaul._formats.annotations import Tie
from tensorhaul._formats.base import Table
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Shape, TensorInfo
from tensorhaul._text import unknown_name


class Catalog(msgspec.Struct):
    name: str
    info: Mapping[str, TensorInfo]
    stores: dict[str, Store]  # by `TensorInfo.file`
    metadata: dict[str, str] | None = None
    strides: dict[str, Shape] = {}  # in elements, for tensors that are not stored row-major
    ties: dict[str, str] = {}  # each alias, and the name whose bytes it shares
    tables: dict[str, Table] = {}  # what each file says for itself
    lost_ties: list[tuple[str, Tie]] = []  # with their file: aliases of tensors that are not here

    def find(self, name: str) -> TensorInfo:
        try:
            return self.info[name]
        except KeyError:
            raise unknown_name(name, self.info, self.name) from None

    def dtype_of(self, name: str) -> DType | None:
        return self.info[name].dtype if name in self.info else None

    def is_mappable(self, file: str) -> bool:
        return file in self.tables and self.tables[file].mappable

    def close(self) -> None:
        for store in self.stores.values():
            store.close()
