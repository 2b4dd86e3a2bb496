"""Changes the metadata of local files, by writing each anew."""

import errno
import os
from collections.abc import Container, Mapping

from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable
from tensorhaul._formats.base import FormatWriter
from tensorhaul._storage.destination import file_destination
from tensorhaul._write import tensor_source
from tensorhaul._write.plan import SavePlanner
from tensorhaul._write.session import run_plan


def rewrite_metadata(catalog: Catalog, removed: Container[str], added: Mapping[str, str]) -> None:
    for file in catalog.files:
        _metadata_writer(file)  # before the first is changed
    for file in catalog.files:
        old = file.table.metadata or {}
        metadata = {key: value for key, value in old.items() if key not in removed}
        metadata.update(added)
        if metadata != old:
            _rewrite(catalog, file, metadata)


def _metadata_writer(file: OpenFile) -> FormatWriter:
    writer = file.format.writer()
    name = file.store.name
    if writer is None or not writer.holds_metadata or not os.path.isfile(name):
        raise UnsupportedError(
            f"{printable(name)}: only local safetensors files have metadata to update"
        )
    return writer


def _rewrite(catalog: Catalog, file: OpenFile, metadata: dict[str, str]) -> None:
    def check_unchanged() -> None:
        if not file.store.is_current():
            raise OSError(errno.EBUSY, "The file was replaced meanwhile; try again", path)

    path = file.store.name
    stored = file.table.tensors.values()
    tensors = [tensor_source.from_catalog(tensor.name, catalog, tensor) for tensor in stored]
    plan = SavePlanner(_metadata_writer(file).layout, metadata, path, None).plan(tensors)
    run_plan(plan, tensors, lambda: file_destination(path, durable=None), Meter(), check_unchanged)
