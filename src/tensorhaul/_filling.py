"""`load_into`."""

import contextlib
import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tensorhaul import _frameworks
from tensorhaul._dtypes import CASTABLE
from tensorhaul._engine import outgoing, staging
from tensorhaul._engine.cast import warn_overflow
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.progress import Meter, ProgressOption, check_progress, metering
from tensorhaul._engine.ranks import Membership
from tensorhaul._engine.read import Want
from tensorhaul._engine.reader import Reader
from tensorhaul._frameworks.base import Framework, GpuMemory, Holder
from tensorhaul._sources import open_catalog
from tensorhaul._tensors import Bytes, Shape, flat_bytes
from tensorhaul._text import NoMatchError, listing, near, printable, quote, warn
from tensorhaul.errors import UnsupportedError

_IN_TRANSIT = 128 << 20
_LOAD_THE_REST = "pass strict=False to load the names that match"
_NONE_MATCH = "no name matches, so look for a prefix that only one side has"


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """The target's names that the checkpoint lacks, and the checkpoint's that the target lacks."""

    missing: list[str]
    unexpected: list[str]


@runtime_checkable
class _Adaptable(Protocol):
    """A holder whose names or shapes depend on what the checkpoint has."""

    def adapt(self, stored: Container[str], shape_of: Callable[[str], Shape]) -> None: ...


def load_into(
    target: Any,
    source: Any,
    *,
    strict: bool = True,
    device: Any = None,
    split: Any = None,
    group: Any = None,
    io: str = "auto",
    format: str | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
) -> LoadReport:
    """Fill a torch module, a Paddle layer or a mapping of tensors in place.

    Floats are cast to the target's dtypes. One stored name fills all that are tied to it.
    A DTensor gets its local part; with `split`, the target holds this rank's parts.
    Meta tensors are replaced by real ones on `device`, by default the CPU, and lazy modules take
    the stored shapes. Names, shapes and dtypes are checked before anything changes; an I/O error
    midway leaves the target part filled.
    """
    members = Membership(group)
    with contextlib.ExitStack() as cleanup:
        with members.together():
            check_progress(progress)
            holders = _holders(target)
            readers = [members.reader(h.framework.name, device, None, io, split) for h in holders]
            catalog = cleanup.enter_context(contextlib.closing(open_catalog(source, format, names)))
            fills = [_Fill(*pair, catalog) for pair in zip(holders, readers, strict=True)]
            known = {name for holder in holders for name in holder.tensors}
            report = LoadReport(
                [name for fill in fills for name in fill.missing],
                [name for name in catalog.info if name not in known],
            )
            differs = bool(report.missing or report.unexpected)
            some_match = any(fill.wants for fill in fills)
            if strict and differs:
                advice = _LOAD_THE_REST if some_match else _NONE_MATCH
                raise NoMatchError(f"{_mismatch(report, catalog)} Nothing was changed; {advice}.")
        if members.team is not None:
            members.team.agree({"has another kind of target than {other}": str(len(fills))})
        for fill in fills:
            fill.agree(members)
        total = sum(want.stored for fill in fills for want, _ in fill.wants)
        overflowed: set[str] = set()
        with metering(progress, total, "Loading") as meter:
            for fill in fills:
                fill.run(meter, members, overflowed)
    warn_overflow(overflowed, catalog.name)
    if differs and not some_match:
        warn(f"{_mismatch(report, catalog)} Nothing was loaded; {_NONE_MATCH}.", UserWarning)
    return report


def _holders(target: Any) -> list[Holder]:
    if not isinstance(target, Mapping) or hasattr(target, "state_dict"):
        holder = _frameworks.model_holder(target)
        if holder is None:
            raise TypeError(
                "load_into fills a torch module, a Paddle layer or a mapping of tensors, "
                f"not a {type(target).__name__}"
            )
        return [holder]
    groups: dict[Framework, dict[str, Any]] = defaultdict(dict)
    for name, tensor in target.items():
        framework = _frameworks.of(tensor)
        if framework is None:
            raise TypeError(
                f"the target's {quote(name)} is a {type(tensor).__name__}, not a tensor"
            )
        groups[framework][name] = tensor
    holders = (framework.holder(target, tensors) for framework, tensors in groups.items())
    return [holder for holder in holders if holder is not None]


def _mismatch(report: LoadReport, catalog: Catalog) -> str:
    parts = [f"it lacks {listing(report.missing)}"] if report.missing else []
    if report.unexpected:
        parts.append(f"the target lacks {listing(report.unexpected)}")
    hint = near(report.missing[0], report.unexpected) if report.missing else ""
    return f"{printable(catalog.name)} does not fit the target: {'; '.join(parts)}.{hint}"


class _Fill:
    """One framework's share of the work. Creation checks it, and changes nothing."""

    def __init__(self, holder: Holder, reader: Reader, catalog: Catalog) -> None:
        self._holder, self._reader, self._catalog = holder, reader, catalog
        reader.catalog = catalog
        if isinstance(holder, _Adaptable):
            holder.adapt(catalog.info, lambda name: reader.want(catalog.info[name]).shape)
        tied: dict[object, list[str]] = defaultdict(list)
        for name in holder.tensors:
            try:
                dtype, shape = holder.describe(name)
            except UnsupportedError as error:
                if name in catalog.info:
                    raise UnsupportedError(f"the target's {quote(name)}: {error}") from None
                tied[name].append(name)
            else:
                tied[holder.key(name), dtype, shape].append(name)
        self.missing: list[str] = []
        self.wants: list[tuple[Want, list[str]]] = []
        for names in tied.values():
            stored = [self._want(name) for name in names if name in catalog.info]
            if stored:
                self.wants.append((stored[0], names))
                self._check_tie(stored)
            else:
                self.missing += names

    def _want(self, name: str) -> Want:
        holder, info = self._holder, self._catalog.info[name]
        where = f"{printable(info.file)}: tensor {quote(name)}"
        dtype, shape = holder.describe(name)
        try:
            whole, index = holder.part(name) or (info.shape, ...)
        except UnsupportedError as error:
            raise UnsupportedError(f"the target's {quote(name)}: {error}") from None
        want = self._reader.want(info, index if whole == info.shape else ...)
        found, shape = (want.shape, shape) if whole == info.shape else (info.shape, whole)
        if found != shape:
            raise ValueError(
                f"{where} has shape {found}, but the target's has {shape}. "
                "Nothing was changed; check that the model's configuration fits the checkpoint."
            )
        # The want's dtype is what the stored one means to the framework: U16 is Paddle's BF16.
        if dtype in CASTABLE and want.info.dtype in CASTABLE:
            want.dtype = dtype
        elif dtype is not want.info.dtype:
            raise ValueError(
                f"{where} is {info.dtype}, but the target's is {dtype}, and only wide floats are "
                "cast. Nothing was changed; give the target that dtype."
            )
        if not holder.is_placeholder(name):
            want.device = None
            want.into = self._memory(name) if want.lands_whole else None
        return want

    def _memory(self, name: str) -> Bytes | GpuMemory | None:
        """The tensor's own bytes, if the file's can go straight there."""
        framework, tensor = self._holder.framework, self._holder.tensors[name]
        view = framework.view(tensor)
        if view is None:
            on_gpu = framework.gpu_memory(tensor)
            return (
                None
                if on_gpu is None or not staging.checked_ring(framework, on_gpu.index)
                else on_gpu
            )
        dtype = self._catalog.info[name].dtype
        unpacked = dtype.bits < 8 and view.dtype != np.uint8
        straight = view.flags.c_contiguous and view.dtype.isnative and not unpacked
        return flat_bytes(view) if straight else None

    def _check_tie(self, wants: list[Want]) -> None:
        catalog, names = self._catalog, [want.info.name for want in wants]
        infos = {catalog.ties.get(w.info.name, w.info.name): w.info for w in wants}
        if len(infos) > 1:
            items = [outgoing.from_catalog("", catalog, info) for info in infos.values()]
            held = (outgoing.converted(item, wants[0].dtype, set()) for item in items)
            sums = set(map(outgoing.checksum, held))
            if len(sums) > 1:
                raise ValueError(
                    f"{printable(catalog.name)}: {listing(names)} differ, but are tied in the "
                    "target. Nothing was changed; untie them there."
                )

    def agree(self, members: Membership) -> None:
        """Settle which tensors need no second copy. Ranks must read in one order."""
        self._reader.agree([want for want, _ in self.wants])
        is_placeholder = self._holder.is_placeholder
        mine = [want.into is not None or is_placeholder(names[0]) for want, names in self.wants]
        everyone = [mine] if members.team is None else members.team.share(mine)
        self._direct = [all(votes) for votes in zip(*everyone, strict=True)]

    def run(self, meter: Meter, members: Membership, overflowed: set[str]) -> None:
        holder, reader, framework = self._holder, self._reader, self._holder.framework
        reader.overflowed = overflowed
        with members.together():
            holder.begin(reader.device.default)
            for gpu in {w.into.index for w, _ in self.wants if isinstance(w.into, GpuMemory)}:
                framework.synchronize(gpu)
        direct = list(itertools.compress(self.wants, self._direct))
        indirect = list(itertools.compress(self.wants, map(operator.not_, self._direct)))
        for want, _ in indirect:
            want.into = None
        try:
            loaded = reader.read([want for want, _ in direct], meter)
            for (want, names), tensor in zip(direct, loaded, strict=True):
                if want.into is None:
                    holder.replace(names, tensor)
            stream = reader.stream([want for want, _ in indirect], _IN_TRANSIT, meter)
            with contextlib.closing(stream):
                for (_, names), values in zip(indirect, stream, strict=True):
                    tensor = holder.tensors[names[0]]
                    if holder.is_placeholder(names[0]):
                        holder.replace(names, values)
                    elif (view := framework.view(tensor)) is not None:
                        np.copyto(view, framework.view(values))  # type: ignore[arg-type]
                    else:
                        framework.assign(tensor, values)
        finally:
            holder.end([name for _, names in self.wants for name in names])
