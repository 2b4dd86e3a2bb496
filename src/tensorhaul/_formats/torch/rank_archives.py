"""Reads the `torch.save` files that ranks wrote, one each."""

import errno
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import MissingShardError
from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._formats.base import Siblings, Table, bad_file
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor
from tensorhaul._formats.structure import TensorRef
from tensorhaul._formats.torch import archive

_FIRST_VALUES = 256
FROM_ONE_SAVE = "Take all of the folder's files from one save."


class Archive:
    def __init__(self, source: ByteSource, table: Table) -> None:
        self.source = source
        self.name = source.name
        self.table = table

    def root(self) -> Any:
        assert self.table.nesting is not None
        return self.table.nesting()

    def tensor(self, ref: Any) -> StoredTensor:
        if not isinstance(ref, TensorRef):
            raise TypeError("a tensor is missing")
        return self.table.tensors[ref.name]

    def number(self, value: Any) -> Any:
        """A step count, which may be a tensor of one value."""
        if not isinstance(value, TensorRef):
            return value
        tensor = self.tensor(value)
        return self.start_of(tensor).tolist() if tensor.is_plain else None

    def start_of(self, tensor: StoredTensor) -> NDArray[Any]:
        """The first values of a tensor that lies plainly in the file."""
        nbytes = min(tensor.nbytes, _FIRST_VALUES * tensor.dtype.bits // 8)
        return np.frombuffer(self.source.read(tensor.offset, nbytes), NUMPY[tensor.dtype])


def check_present(names: Sequence[str], present: Sequence[str], folder: Siblings) -> None:
    there = set(present)
    if missing := [name for name in names if name not in there]:
        cause = f"The files {listing(missing)} of its ranks are missing; download or copy them"
        raise MissingShardError(errno.ENOENT, cause, folder.name)


def read_archives(names: Sequence[str], folder: Siblings) -> list[Archive]:
    sources = folder.parts(names)
    archives = {}

    def read(name: str) -> None:
        source = sources[name]
        if isinstance(source, OSError):
            raise source
        archives[name] = Archive(source, archive.parse(source))

    with paused_collector(len(names) > 8):
        for_each(names, lambda: read, folder.threads())
    return [archives[name] for name in names]


def check_one_step(steps: Mapping[str, Any]) -> None:
    """`steps` has what each file says of its step."""
    first = next(iter(steps), "")
    for file, step in steps.items():
        if step != steps[first]:
            cause = f"it is of another step than {quote(first)}, which has {quote(steps[first])}."
            raise bad_file(file, f"{cause} {FROM_ONE_SAVE}")
