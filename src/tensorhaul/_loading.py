"""`open` and `load`."""

import contextlib
from typing import Any

from tensorhaul._checkpoint import Checkpoint
from tensorhaul._engine.progress import ProgressOption, metering
from tensorhaul._engine.reader import Reader
from tensorhaul._rules import Select, selected, settled
from tensorhaul._sources import finish_streams, open_catalog


def open(
    source: Any,
    framework: str = "numpy",
    device: Any = None,
    *,
    dtype: Any = None,
    io: str = "auto",
    format: str | None = None,
) -> Checkpoint:
    """Read a checkpoint's headers, and leave its tensors until they are asked for.

    A file object is read from its current position, and is not closed. One that cannot seek
    is first copied to a temporary file; `load` needs no such copy.
    """
    reader = Reader(framework, device, dtype, io)
    reader.catalog = open_catalog(source, format)
    return Checkpoint(reader)


def load(
    source: Any,
    framework: str = "numpy",
    device: Any = None,
    *,
    dtype: Any = None,
    select: Select = None,
    io: str = "auto",
    format: str | None = None,
    progress: ProgressOption = False,
) -> dict[str, Any]:
    """Read a checkpoint's tensors, or the selected ones, in the header's order.

    >>> import numpy, tensorhaul
    >>> data = tensorhaul.dumps({"w": numpy.ones(2), "step": numpy.array(7)})
    >>> tensorhaul.load(data, dtype="float16")
    {'w': array([1., 1.], dtype=float16), 'step': array(7)}
    """
    reader, select = Reader(framework, device, dtype, io), settled(select)
    with contextlib.closing(open_catalog(source, format, one_pass=True)) as catalog:
        reader.catalog = catalog
        infos = catalog.info
        if select is not None:
            infos = {name: infos[name] for name in selected(select, infos, catalog.name)}
        wants = reader.wants(infos.values())
        total = sum(want.stored for want in wants) if progress else 0
        with metering(progress, total, "Loading") as meter:
            tensors = reader.read(wants, meter)
        finish_streams(catalog)
    return dict(zip(infos, tensors, strict=True))
