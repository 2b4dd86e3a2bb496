"""Orbax's arrays, as expressions that tensorstore reads."""

import functools
import math
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Step,
    Values,
    as_array,
    index_of,
    size_of,
)
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.values.dtypes import BY_LABEL, CARRIERS, DType
from tensorhaul._formats.base import Siblings, bad_file, damaged_tensor, unsupported_tensor
from tensorhaul._formats.stored_tensor import StoredTensor

_LEAST_CACHE = 64 << 20
_S3_OPTIONS = {"endpoint": "endpoint", "endpoint_url": "endpoint", "region": "aws_region"}


class Arrays:
    """Those of one tree, which lies in the folder under `path`."""

    def __init__(self, folder: Siblings, path: str, settings: Mapping[str, Any]) -> None:
        try:
            import tensorstore
        except ImportError:
            cause = 'it is a checkpoint of Orbax; pip install "tensorhaul[orbax]"'
            raise UnsupportedError(f"{printable(folder.name)}: {cause}") from None
        self._library: Any = tensorstore
        self.name = os.path.join(folder.name, path)
        self._base = _kvstore(folder, path)
        self._settings = settings
        self._largest_chunk = 0
        self._process = os.getpid()
        self._lock = threading.Lock()

    def tensors(self, paths: Mapping[str, str], file: str) -> dict[str, StoredTensor]:
        """`paths` has each array's path in the store, by the name that it is to have."""
        context = self._library.Context()
        openings = {name: self._open(path, context) for name, path in paths.items()}
        return {name: self._tensor(name, paths[name], openings[name], file) for name in paths}

    def _tensor(self, name: str, path: str, opening: Any, file: str) -> StoredTensor:
        try:
            array = opening.result()
        except ValueError as error:
            return damaged_tensor(name, "unknown", (), file, self.damaged(name, error))
        dtype = BY_LABEL.get(array.dtype.name)
        shape = tuple(array.shape)
        if dtype is None or dtype.bits < 8:
            return unsupported_tensor(name, array.dtype.name, shape, file)
        chunk = math.prod(array.chunk_layout.read_chunk.shape or ()) * dtype.bits // 8
        self._largest_chunk = max(self._largest_chunk, chunk)
        return StoredTensor.computed(name, _Array(self, name, path, dtype, shape), file)

    def opened(self, path: str) -> Any:
        if os.getpid() != self._process:
            cause = "tensorstore cannot read in a forked process; open it in the one that reads it"
            raise UnsupportedError(f"{printable(self.name)}: {cause}")
        with self._lock:
            context = self._caching_context
        return self._open(path, context).result()

    @functools.cached_property
    def _caching_context(self) -> Any:
        """A chunk is decoded whole, so it has to stay while the tiles in it are read."""
        limit = max(_LEAST_CACHE, 2 * self._largest_chunk + (1 << 20))
        return self._library.Context({"cache_pool": {"total_bytes_limit": limit}})

    def _open(self, path: str, context: Any) -> Any:
        # Releases before the setting was recorded leave it to the manifest.
        if self._settings["use_ocdbt"]:
            kvstore = {"driver": "ocdbt", "base": self._base, "path": f"{path}/"}
        else:
            kvstore = {**self._base, "path": f"{self._base['path']}{path}/"}
        spec = {
            "driver": "zarr3" if self._settings.get("use_zarr3") else "zarr",
            "kvstore": kvstore,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            # Where every chunk was stored, a missing one is damage, and not a run of zeros.
            "fill_missing_data_reads": not self._settings.get(
                "store_array_data_equal_to_fill_value"
            ),
        }
        return self._library.open(spec, read=True, open=True, context=context)

    def damaged(self, name: str, error: Exception) -> Exception:
        cause = printable(str(error).partition(" [")[0][:400])
        return bad_file(self.name, f"array {quote(name)} cannot be read: {cause}. Copy it again.")


class _Array(Expression):
    def __init__(
        self, arrays: Arrays, name: str, path: str, dtype: DType, shape: tuple[int, ...]
    ) -> None:
        super().__init__(dtype, shape)
        self._arrays = arrays
        self._name = name
        self._path = path

    def step(self, grid: Grid) -> Step:
        return Step([], lambda *_: self._values(grid), size_of(grid) * self.dtype.bits // 8)

    def _values(self, grid: Grid) -> Values:
        around = tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in grid)
        try:
            values = np.asarray(self._arrays.opened(self._path)[around].read().result())
        except ValueError as error:
            raise self._arrays.damaged(self._name, error) from None
        if values.size > size_of(grid):
            values = values[index_of(tuple(as_array(axis) - axis[0] for axis in grid))]
        return values.view(CARRIERS[self.dtype])


def _kvstore(folder: Siblings, path: str) -> dict[str, Any]:
    scheme, is_url, rest = folder.name.partition("://")
    if not is_url:
        return {"driver": "file", "path": os.path.join(os.path.abspath(folder.name), path, "")}
    bucket, _, prefix = rest.partition("/")
    options = folder.storage_options()
    understood = _S3_OPTIONS if scheme == "s3" else {}
    if scheme not in ("s3", "gs") or (others := sorted(options.keys() - understood.keys())):
        what = listing(others) if scheme in ("s3", "gs") else f"{quote(scheme)} URL"
        raise UnsupportedError(
            f"{printable(folder.name)}: tensorstore reads Orbax's arrays, and takes no {what}; "
            "give it keys through the environment, or download the folder"
        )
    kvstore = {"driver": "gcs", "bucket": bucket, "path": prefix + path}
    if scheme == "s3":
        kvstore["driver"] = "s3"
        for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            if os.environ.get(variable):
                kvstore["endpoint"] = os.environ[variable]
        kvstore |= {understood[key]: value for key, value in options.items()}
    return kvstore
