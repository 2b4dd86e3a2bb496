"""Reads the tensors of a state that have no place to be filled."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._formats.structure import TensorRef
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.roles import Template
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.request import TensorRequest
from tensorhaul._read.session import LoadSession

_IN_TRANSIT = 256 << 20
Result = Callable[[], Any]  # to call once the tensors are read


class NewTensors:
    """Private tensors are those that an object will keep. They get host memory of their own."""

    def __init__(self, catalog: Catalog, framework: str | None, device: object, io: IoMode) -> None:
        self._catalog = catalog
        self._framework = framework
        self._device = device
        self._io = io
        self._sessions: dict[tuple[Framework, bool], LoadSession] = {}
        self._wanted: dict[LoadSession, dict[object, TensorRequest]] = collections.defaultdict(dict)
        self._loaded: dict[tuple[LoadSession, object], Any] = {}

    def session(self, framework: Framework, is_private: bool = False) -> LoadSession:
        if (framework, is_private) not in self._sessions:
            takes_device = not is_private and (self._framework or framework.name != "numpy")
            device = self._device if takes_device else None
            options = ReadOptions.parse(framework.name, device, io=self._io)
            if is_private:
                options = options.preferring_reads()
            self._sessions[framework, is_private] = LoadSession(self._catalog, options)
        return self._sessions[framework, is_private]

    def as_saved(self, saved: TensorRef, is_private: bool) -> Result:
        session = self.session(self._framework_of(saved, is_private), is_private)
        return self._want(saved, session, session.request(self._catalog.find(saved.name)))

    def like(self, saved: TensorRef, template: Template) -> Result:
        stored = self._catalog.find(saved.name)
        session = self.session(template.framework, is_private=True)
        dtype = template.dtype if {template.dtype, stored.dtype} <= CASTABLE else stored.dtype
        request = session.request(stored)
        request = msgspec.structs.replace(request, dtype=dtype, device=template.device)
        return self._want(saved, session, request)

    def _want(self, saved: TensorRef, session: LoadSession, request: TensorRequest) -> Result:
        request.check(session.options.framework)
        # Tied names that ask for the very same result are one tensor again.
        key = self._catalog.ties.get(saved.name, saved.name), request.dtype, repr(request.device)
        self._wanted[session].setdefault(key, request)
        if saved.is_scalar and session.options.framework.name == "numpy":
            return lambda: self._loaded[session, key][()]
        return lambda: self._loaded[session, key]

    def _framework_of(self, saved: TensorRef, is_private: bool) -> Framework:
        if self._framework is not None and not is_private and not saved.is_scalar:
            return frameworks.get(self._framework)
        try:
            return frameworks.get(saved.framework)
        except (frameworks.MissingFrameworkError, ValueError):
            return frameworks.get(self._framework or "numpy")

    def requests(self) -> list[TensorRequest]:
        return [request for wanted in self._wanted.values() for request in wanted.values()]

    def read(self, meter: Meter) -> None:
        for session, wanted in self._wanted.items():
            requests = list(wanted.values())
            is_moved = any(request.device is not None for request in requests)
            pairs = session.stream(requests, _IN_TRANSIT if is_moved else None, meter)
            with contextlib.closing(pairs):
                for key, (_, tensor) in zip(wanted, pairs, strict=True):
                    self._loaded[session, key] = tensor
