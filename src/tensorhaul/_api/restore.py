"""Puts a saved state together again, in the caller's objects where there are some."""

import collections
import contextlib
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import Any

import msgspec
import numpy as np

from tensorhaul._api.conforming import by_models_names, conformed, is_hollow
from tensorhaul._api.fill import Fill
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.dtypes import CASTABLE
from tensorhaul._common.errors import NoMatchError
from tensorhaul._common.messages import listing, near, printable, quote, warn
from tensorhaul._common.progress import ProgressOption
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef, Unbuilt, joined
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.roles import Branch, Convertible, Model, Stateful, Template
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.request import TensorRequest
from tensorhaul._read.session import LoadSession, loading_meter

NOTHING: Any = object()  # in the place of a target, where the caller has none
_IN_TRANSIT = 256 << 20
Result = Callable[[], Any]  # to call once the tensors are read


class Restore:
    """`plan` and `check` change nothing; `run` reads; and the plan's result hands over the rest."""

    def __init__(self, catalog: Catalog, framework: str | None, device: object, io: IoMode) -> None:
        self._catalog, self._framework, self._device, self._io = catalog, framework, device, io
        self._sessions: dict[tuple[Framework, bool], LoadSession] = {}
        self._new: dict[LoadSession, dict[object, TensorRequest]] = collections.defaultdict(dict)
        self._loaded: dict[tuple[LoadSession, object], Any] = {}
        self._fills: list[Fill] = []
        self._loose: dict[Framework, dict[str, Any]] = collections.defaultdict(dict)
        self._stored: dict[str, Any] = {}  # for the loose tensors, by their paths
        self._missing: list[str] = []
        self.unexpected: list[str] = []
        self.claimed: list[str] = []  # the models' names
        self._kept: list[str] = []
        self._is_foreign = structure.is_foreign(catalog.metadata, catalog.name)

    def plan(self, target: Any) -> Result:
        result = self._node(self._catalog.structure(), target, "", False)
        for framework, tensors in self._loose.items():
            holder = framework.holder(tensors, tensors)
            assert holder is not None
            self._fills.append(Fill(holder, self._session(framework, False), self._stored))
        return result

    def check(self, strict: bool, claimed_elsewhere: Container[str]) -> None:
        """A pipeline's other stages may hold what this rank's model lacks."""
        self.unexpected = [name for name in self.unexpected if name not in claimed_elsewhere]
        if self._kept:
            cause = "are objects that are never built from a file, and keep their present values"
            warn(f"{printable(self._catalog.name)}: {listing(self._kept)} {cause}", UserWarning)
        faults = [f"it lacks {listing(self._missing)}"] if self._missing else []
        faults += [f"`into` lacks {listing(self.unexpected)}"] if self.unexpected else []
        if faults:
            text = f"{printable(self._catalog.name)} does not fit `into`: {'; '.join(faults)}."
            text += near(self._missing[0], self.unexpected) if self._missing else ""
            if strict:
                cure = "pass strict=False to restore the rest"
                raise NoMatchError(f"{text} Nothing was changed; {cure}.")
            warn(text, UserWarning)

    def run(self, progress: ProgressOption) -> None:
        requests = [request for fill in self._fills for request in fill.requests]
        requests += [request for group in self._new.values() for request in group.values()]
        with loading_meter(progress, requests, self._catalog.name) as meter:
            for session, group in self._new.items():
                is_moved = any(request.device is not None for request in group.values())
                pairs = session.stream([*group.values()], _IN_TRANSIT if is_moved else None, meter)
                with contextlib.closing(pairs):
                    for key, (_, tensor) in zip(group, pairs, strict=True):
                        self._loaded[session, key] = tensor
            for fill in self._fills:
                fill.run(Ranks(), meter)

    def _session(self, framework: Framework, is_private: bool) -> LoadSession:
        """Tensors that an object will keep are read into host memory of their own."""
        if (framework, is_private) not in self._sessions:
            takes_device = not is_private and (self._framework or framework.name != "numpy")
            options = ReadOptions.parse(
                framework.name, self._device if takes_device else None, io=self._io
            )
            options = options.preferring_reads() if is_private else options
            self._sessions[framework, is_private] = LoadSession(self._catalog, options)
        return self._sessions[framework, is_private]

    def _node(self, saved: Any, target: Any, path: str, is_private: bool) -> Result:
        """`is_private` inside an object's state, where `target` has only some tensors to fill."""
        saved, notes = (saved.value, saved.notes) if isinstance(saved, Noted) else (saved, None)
        is_plain = target is NOTHING or type(target) in structure.SCALARS
        is_container = type(target) in (dict, list, tuple) or structure.is_named_tuple(target)
        role = None if is_plain or is_container else frameworks.role_of(target)
        if isinstance(role, Model):
            return self._model(saved, role, target, path)
        if isinstance(role, Stateful):
            return self._object(saved, notes, role, target, path)
        if isinstance(saved, Converted):
            target = role.value if isinstance(role, Convertible) else NOTHING
            if self._framework not in (None, saved.framework) and not is_private and role is None:
                return self._node(saved.value, NOTHING, path, is_private)
            value = self._node(saved.value, target, path, True)
            return lambda: frameworks.get(saved.framework).revive(saved.kind, value())
        if isinstance(saved, TensorRef):
            return self._tensor(saved, target, role, path, is_private)
        if isinstance(role, Template) and not role.shape and type(saved) in (int, float):
            return lambda: saved  # as a step count is before its first update
        items = structure.parts(saved)
        if not isinstance(role, Branch) and (role is not None or _is_fillable(target)):
            raise self._misfit(path, f"it is a tensor, and what is saved is {quote(saved, 80)}")
        if items is None:
            if isinstance(role, Branch) or any(map(_holds_state, _values(target))):
                raise self._misfit(path, f"what is saved there is only {quote(saved, 80)}")
            return lambda: str(saved) if isinstance(saved, Unbuilt) else saved
        return self._container(saved, items, target, role, path, is_private)

    def _container(
        self, saved: Any, items: dict[Any, Any], target: Any, role: Any, path: str, is_private: bool
    ) -> Result:
        own = role.children if isinstance(role, Branch) else _parts(target)
        if isinstance(saved, Mapping) and not is_private:
            items = _grouped(items, own)
        if not is_private:
            is_sequence = isinstance(target, list | collections.deque)
            absent = [
                k for k in own if k not in items and (not is_sequence or _holds_state(own[k]))
            ]
            absent = [key for key in absent if not (self._is_foreign and _has_no_state(own[key]))]
            self._missing += [joined(path, key) for key in absent]
            if isinstance(role, Branch) and not isinstance(target, MutableMapping):
                self.unexpected += [joined(path, key) for key in items if key not in own]
        results = {
            key: self._node(item, own.get(key, NOTHING), joined(path, key), is_private)
            for key, item in items.items()
        }

        def result() -> Any:
            values = {key: make() for key, make in results.items()}
            if is_private:
                return structure.rebuilt(saved, values)
            return _put_back(saved, values, target, own, role)

        return result

    def _tensor(
        self, saved: TensorRef, target: Any, role: Any, path: str, is_private: bool
    ) -> Result:
        stored = self._catalog.find(saved.name)
        if _is_fillable(target):
            framework = frameworks.of(target)
            assert framework is not None
            tensors = self._loose[framework]
            key = f"{path}#{len(self._stored)}" if path in self._stored else path
            tensors[key], self._stored[key] = target, stored
            return lambda: tensors[key]
        if isinstance(role, Template):
            if role.shape != stored.shape:
                raise self._misfit(path, f"it has shape {role.shape}, and the saved {stored.shape}")
            session = self._session(role.framework, True)
            dtype = role.dtype if {role.dtype, stored.dtype} <= CASTABLE else stored.dtype
            request = msgspec.structs.replace(
                session.request(stored), dtype=dtype, device=role.device
            )
        elif role is not None or any(map(_holds_state, _values(target))):
            raise self._misfit(path, "what is saved there is one tensor")
        else:
            session = self._session(self._framework_of(saved, is_private), is_private)
            request = session.request(stored)
        request.check(session.options.framework)
        # Tied names that ask for the very same result are one tensor again.
        same = self._catalog.ties.get(saved.name, saved.name), request.dtype, repr(request.device)
        self._new[session].setdefault(same, request)
        is_scalar = saved.is_scalar and session.options.framework.name == "numpy"
        return lambda: self._loaded[session, same][()] if is_scalar else self._loaded[session, same]

    def _framework_of(self, saved: TensorRef, is_private: bool) -> Framework:
        if self._framework is not None and not is_private and not saved.is_scalar:
            return frameworks.get(self._framework)
        try:
            return frameworks.get(saved.framework)
        except (frameworks.MissingFrameworkError, ValueError):
            return frameworks.get(self._framework or "numpy")

    def _model(self, saved: Any, model: Model, target: Any, path: str) -> Result:
        if not isinstance(saved, Mapping):
            raise self._misfit(path, "it is a model, and what is saved there is no state dict")
        holder = frameworks.model_holder(model.module)
        assert holder is not None
        saved = by_models_names(saved, holder.tensors)
        self.claimed += [joined(path, name) for name in holder.tensors]
        stored = {
            k: self._catalog.find(v.name) for k, v in saved.items() if isinstance(v, TensorRef)
        }
        self._fills.append(fill := Fill(holder, self._session(holder.framework, False), stored))
        self._missing += [joined(path, name) for name in fill.missing]
        others = [key for key in saved if key not in stored or key not in holder.tensors]
        own = model.state() if others else {}
        unknown = [key for key in others if key not in own]
        if not path:  # a model that was taken out of a run has the run's plain values beside it
            unknown = [key for key in unknown if _belongs_to_a_model(key, saved[key])]
        self.unexpected += [joined(path, key) for key in unknown]
        extras = self._node({key: saved[key] for key in others if key in own}, NOTHING, path, True)

        def result() -> Any:
            if values := extras():
                model.restore_extras(values)
            return target

        return result

    def _object(self, saved: Any, notes: Any, role: Stateful, target: Any, path: str) -> Result:
        if self._is_foreign:
            saved = conformed(saved, role.state(), path, self._kept)
        outline = structure.with_tensors(saved, lambda ref: self._catalog.find(ref.name).info())
        try:
            targets = role.targets(outline, notes)
        except ValueError as error:
            raise self._misfit(path, str(error)) from None
        state = self._node(saved, _placed(role.state()) if targets is None else targets, path, True)

        def result() -> Any:
            for fill in self._fills:
                role.follow(fill.holder.replaced)
            role.restore(state())
            return target

        return result

    def _misfit(self, path: str, cause: str) -> Exception:
        where = f"{quote(path)} of `into`" if path else "`into`"
        return ValueError(
            f"{printable(self._catalog.name)} does not fit {where}: {cause}. Nothing was changed."
        )


def _put_back(
    saved: Any, values: dict[Any, Any], target: Any, own: dict[Any, Any], role: Any
) -> Any:
    """A restored container: the target itself where it can change, and holds all that was saved."""
    kept = {key: values.get(key, value) for key, value in own.items()}
    if isinstance(role, Branch) and not isinstance(target, dict):
        return role.rebuild(kept)
    if structure.is_named_tuple(target):
        return structure.rebuilt(target, kept)
    if isinstance(target, MutableMapping) and isinstance(saved, Mapping):
        for key, value in (kept or values).items():
            target[key] = value
        values = values | kept
        return target if len(target) == len(values) else structure.rebuilt(saved, values)
    if isinstance(target, list | collections.deque) and not isinstance(saved, Mapping):
        target.clear()
        target.extend(values.values())
        return target
    return structure.rebuilt(saved, values)


def _belongs_to_a_model(key: Any, saved: Any) -> bool:
    return bool(structure.tensor_names(saved)) or str(key).endswith("_extra_state")


def _is_fillable(target: Any) -> bool:
    framework = None if isinstance(target, np.generic) else frameworks.of(target)
    return framework is not None and framework.writable


def _parts(target: Any) -> dict[Any, Any]:
    is_deque = isinstance(target, collections.deque)
    return structure.parts(list(target) if is_deque else target) or {}


def _values(target: Any) -> list[Any]:
    return list(_parts(target).values())


def _holds_state(target: Any) -> bool:
    """Whether it is more than plain values, and so cannot just be replaced."""
    if type(target) in structure.SCALARS or isinstance(target, np.generic):
        return False
    if structure.parts(target) is not None:
        return any(map(_holds_state, _values(target)))
    return frameworks.of(target) is not None or frameworks.role_of(target) is not None


def _has_no_state(target: Any) -> bool:
    role = frameworks.role_of(target)
    return is_hollow(role.state() if isinstance(role, Stateful) else target)


def _placed(state: Any) -> Any:
    """Of an object's present state, the tensors whose place over devices a load has to keep."""
    if (items := structure.parts(state)) is not None:
        placed = {key: _placed(item) for key, item in items.items()}
        return {key: item for key, item in placed.items() if item is not NOTHING} or NOTHING
    framework = frameworks.of(state)
    is_placed = framework is not None and (framework.spread(state) or not framework.writable)
    return state if is_placed else NOTHING


def _grouped(items: dict[Any, Any], wanted: Mapping[Any, Any]) -> dict[Any, Any]:
    """A flat checkpoint's `model.weight` serves a target's `model`."""
    for key in (key for key in wanted if key not in items):
        prefix = f"{key}."
        inner = {k: v for k, v in items.items() if isinstance(k, str) and k.startswith(prefix)}
        if inner:
            items = {k: v for k, v in items.items() if k not in inner}
            items[key] = {name.removeprefix(prefix): value for name, value in inner.items()}
    return items
