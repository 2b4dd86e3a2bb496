"""Puts a saved state together again, in the caller's objects where there are some."""

import collections
import functools
import itertools
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import Any

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote, warn
from tensorhaul._fill.fill import Fill, prepare_all
from tensorhaul._fill.overlap import Targets, span_of
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef, Unbuilt, joined
from tensorhaul._frameworks import python_objects
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.roles import (
    Branch,
    Convertible,
    Model,
    Optimizer,
    Role,
    Stateful,
    Template,
)
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import IoMode
from tensorhaul._read.request import TensorRequest
from tensorhaul._state import conforming, containers, flat_optimizer, parameters, rank_keys
from tensorhaul._state.containers import NOTHING
from tensorhaul._state.findings import Findings
from tensorhaul._state.independence import Independence
from tensorhaul._state.models import ModelMatch
from tensorhaul._state.reading import NewTensors, Result
from tensorhaul._state.restore_order import Step, Steps


class Restore:
    """One call of `load_state`: its methods in order, and at the end `finish` or `undo`.

    A node `is_private` inside an object's state. There the target is only `containers.examples`.
    """

    def __init__(
        self,
        catalog: Catalog,
        ranks: Ranks,
        *,
        framework: str | None,
        device: object,
        io: IoMode,
        convention: str | None,
    ) -> None:
        self._convention = convention
        self._has_model = False
        self._catalog = catalog
        self._ranks = ranks
        self._framework = framework
        self._is_foreign = structure.is_foreign(catalog.metadata, catalog.name)
        self.findings = Findings(catalog.name)
        self.claimed: list[str] = []  # the paths of the models' tensors
        self._new = NewTensors(catalog, framework, device, io)
        self._fills: list[Fill] = []
        self._doubts: list[str] = []  # why models' names may not match
        self._loose: dict[Framework, dict[str, Any]] = collections.defaultdict(dict)
        self._loose_sources: dict[str, Any] = {}  # by the same keys
        self._parameters = parameters.KnownParameters()
        self._shared = containers.Shared(catalog.ties)
        self._steps = Steps(self.findings)
        self._independence = Independence(self._is_filled)
        self._postponed: collections.deque[Callable[[], None]] = collections.deque()
        self._result: Result = lambda: None

    def plan(self, saved: Any, target: Any) -> None:
        """Match the saved structure with the caller's state. This changes nothing."""
        with paused_collector(worthwhile=len(self._catalog.tensors) > 1000):
            is_model = isinstance(self._role_of(target, ""), Model)
            if self._is_foreign and (is_model or containers.parts(target)):
                saved = conforming.without_unwanted_wrapper(saved, containers.parts(target))
                saved = conforming.with_own_keys(saved, target)
            self._result = self._node(saved, target, "", is_private=False)
            while self._postponed:
                self._postponed.popleft()()
            for framework, tensors in self._loose.items():
                holder = frameworks.mapping_holder(framework, tensors, tensors)
                session = self._new.session(framework)
                layout = self._convention or self._catalog.convention()
                self._fills.append(Fill(holder, session, self._loose_sources, convention=layout))
        if self._convention is not None and not self._has_model:
            raise TypeError("convention looks at a model's layers; put the model in `into`")

    def check(self, strict: bool, claimed_elsewhere: Container[str]) -> None:
        """Raise or warn of what does not fit. A pipeline's other stages may hold some tensors."""
        causes = itertools.chain(self._doubts, (fill.likely_cause() for fill in self._fills))
        self.findings.report(strict, claimed_elsewhere, likely_causes=filter(None, causes))
        prepare_all(self._fills)

    def requests(self) -> list[TensorRequest]:
        return [request for fill in self._fills for request in fill.requests] + self._new.requests()

    def read_new_tensors(self, meter: Meter) -> None:
        self._new.read(meter)

    def begin(self) -> None:
        """Do all that can still be undone."""
        self._steps.run_early(self._independence.holds_for)

    def undo(self) -> None:
        self._steps.undo()

    def finish(self, meter: Meter) -> Any:
        """Fill the models and optimizers, and return the whole state."""
        replaced: dict[int, Any] = {}
        for fill in self._fills:
            fill.run(Ranks(), meter)
            replaced |= fill.holder.replaced
        self._steps.begin_late(replaced)
        return self._result()

    @functools.cached_property
    def _filled_memory(self) -> Targets:
        return Targets(span for fill in self._fills for span in fill.spans())

    def _is_filled(self, framework: Framework, tensor: Any) -> bool:
        span = span_of(framework, tensor)
        return span is not None and self._filled_memory.count_in(span) > 0

    def _node(self, saved: Any, target: Any, path: str, is_private: bool) -> Result:
        """Plan one saved node. The result makes its value, once the tensors are read."""
        saved, notes = structure.without_notes(saved)
        if isinstance(saved, conforming.Kept):
            return lambda: saved.value
        if is_private and saved is None:  # an object may make its parts only when it needs them
            return lambda: None
        if is_private and target is NOTHING and structure.NESTED in notes:
            self.findings.classless.append(path)

        role = self._role_of(target, path)
        if self._is_foreign and not is_private:
            saved = conforming.as_orbax_restores(saved, target, role)
        if isinstance(role, Model):
            return self._model(saved, notes, role, target, path)
        if notes.get(structure.FOR_TORCH):
            warn(
                f"{printable(self._catalog.name)}: its trainer stored {quote(path)} in torch's "
                "layout, and it is given as it is; to undo that, put the model in `into`",
                UserWarning,
            )
        if isinstance(role, Stateful):
            return self._object(saved, notes, role, path, is_private)
        if isinstance(saved, Converted):
            return self._converted(saved, target, role, path, is_private)
        if isinstance(saved, TensorRef):
            return self._tensor(saved, target, role, path, is_private)
        return self._plain(saved, target, role, path, is_private)

    def _plain(
        self, saved: Any, target: Any, role: Role | None, path: str, is_private: bool
    ) -> Result:
        """Plan a saved container or plain value."""
        if isinstance(role, Template) and not role.shape and type(saved) in (int, float):
            return lambda: saved  # as a step count is before its first update

        is_tensor = containers.is_fillable(target) or isinstance(role, Template | Convertible)
        if is_tensor and containers.holds_state(target):
            cause = f"it is a tensor, and what is saved is {quote(saved, 80)}"
            raise self.findings.misfit(path, cause)
        if structure.parts(saved) is not None:
            return self._container(saved, target, role, path, is_private)
        if containers.holds_state(target):
            raise self.findings.misfit(path, f"what is saved there is only {quote(saved, 80)}")
        if not isinstance(saved, Unbuilt):
            return lambda: saved
        if role is None:
            return lambda: str(saved)
        return self._node(self._conformed(saved, target, path), NOTHING, path, is_private)

    def _role_of(self, target: Any, path: str) -> Role | None:
        try:
            return self._ported_model(target) or containers.role_of(target)
        except UnsupportedError as error:
            raise UnsupportedError(*self.findings.misfit(path, str(error)).args) from None

    def _ported_model(self, target: Any) -> Model | None:
        """An NNX module is a tree like any other, unless it is filled from another framework's."""
        model = None if self._convention is None else frameworks.as_model(target)
        if model is None:
            return None
        self._has_model = True
        return None if frameworks.of_model(target).convention == self._convention else model

    def _conformed(self, saved: Any, own: Any, path: str) -> Any:
        return conforming.conformed(saved, own, path, self.findings.unbuilt)

    def _container(
        self, saved: Any, target: Any, role: Role | None, path: str, is_private: bool
    ) -> Result:
        if not is_private:
            target = self._shared.for_one_place(saved, target)
            role = self._role_of(target, path) if isinstance(role, Branch) else role
        items = structure.parts(saved) or {}
        own = role.children if isinstance(role, Branch) else containers.parts(target)
        is_new = is_private and not isinstance(role, Branch)
        if not is_private and not isinstance(target, tuple):
            self._independence.add_changing([target])
        if not is_new:
            if isinstance(saved, Mapping):
                items = containers.grouped(items, own)
            else:
                items = containers.without_gaps(items, own)
            self._compare_keys(items, own, target, role, path)
        items = self._for_this_rank(items, own, path, is_private)
        if is_private and isinstance(role, Branch):
            self._steps.on_undo(lambda: role.rebuild(role.children))
            own = containers.parts(containers.examples(own))

        results = {
            key: self._node(item, own.get(key, NOTHING), joined(path, key), is_private)
            for key, item in items.items()
        }

        def result() -> Any:
            values = {key: make() for key, make in results.items()}
            if is_new:
                return containers.made_anew(saved, values, target)
            return containers.put_back(saved, values, target, role)

        return result

    def _compare_keys(
        self, items: dict[Any, Any], own: dict[Any, Any], target: Any, role: Role | None, path: str
    ) -> None:
        may_shrink = isinstance(target, list | collections.deque)
        for key, item in own.items():
            if key in items or (may_shrink and not containers.holds_state(item)):
                continue
            if not (self._is_foreign and conforming.has_no_state(item)):
                self.findings.missing.append(joined(path, key))
        if self.findings.missing:
            self.findings.passed_over += [joined(path, key) for key in items if key not in own]
        if isinstance(role, Branch) and not (role.kind or isinstance(target, MutableMapping)):
            self.findings.unexpected += [joined(path, key) for key in items if key not in own]

    def _for_this_rank(
        self, items: dict[Any, Any], own: dict[Any, Any], path: str, is_private: bool
    ) -> dict[Any, Any]:
        """The items without other ranks' values, if the target takes one rank's own."""
        counts = {
            key: item.notes[structure.RANKS]
            for key, item in items.items()
            if isinstance(item, Noted) and structure.RANKS in item.notes
        }
        # An object gets all of them, and will pick its own.
        taken = list(counts)[:1] if is_private else rank_keys.taken_singly(counts, own)
        if not taken:
            return items
        rank = self._ranks.rank
        count = frameworks.process_count() if rank is None else rank.size
        for key in taken:
            if counts[key] != count:
                self.findings.add_other_ranks(joined(path, key), counts[key], count)
        if is_private:
            return items
        # They would go stale, and the next save would find that the ranks disagree.
        return {key: item for key, item in items.items() if key in own or key not in counts}

    def _converted(
        self, saved: Converted, target: Any, role: Role | None, path: str, is_private: bool
    ) -> Result:
        is_pythons = saved.framework == python_objects.PYTHON
        is_mapping = isinstance(role, Branch) or isinstance(target, Mapping)
        if is_pythons and is_mapping and isinstance(saved.value, Mapping):
            return self._container(saved.value, target, role, path, is_private)
        if not isinstance(role, Convertible | Template) and containers.holds_state(target):
            raise self.findings.misfit(path, f"what is saved there is a {quote(saved.kind)}")
        is_unwanted = not is_pythons and self._framework not in (None, saved.framework)
        if is_unwanted and not is_private and role is None:
            return self._node(saved.value, NOTHING, path, is_private)
        if is_private and python_objects.is_enum(saved.kind) and role is None:
            self.findings.classless.append(path)

        example = role.value if isinstance(role, Convertible) else NOTHING
        if is_pythons:
            value = self._node(saved.value, NOTHING, path, is_private)
        else:
            value = self._node(saved.value, example, path, is_private=True)

        def result() -> Any:
            try:
                return frameworks.revive(saved.framework, saved.kind, value(), target)
            except frameworks.MissingFrameworkError:
                return value()
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                cause = f"the saved {quote(saved.kind)} cannot be made: {printable(str(error))}"
                raise self.findings.misfit(path, cause) from error

        self._steps.try_first(result)
        return result

    def _tensor(
        self, saved: TensorRef, target: Any, role: Role | None, path: str, is_private: bool
    ) -> Result:
        stored = self._catalog.find(saved.name)
        if containers.is_fillable(target):
            framework = frameworks.of(target)
            assert framework is not None
            key = f"{path}#{len(self._loose_sources)}" if path in self._loose_sources else path
            tensors = self._loose[framework]
            tensors[key] = target
            self._loose_sources[key] = stored
            self._parameters.loose[saved.name] = target
            return lambda: tensors[key]  # a placeholder is replaced there
        if isinstance(role, Template):
            if role.shape != stored.shape:
                cause = f"it has shape {role.shape}, and the saved {stored.shape}"
                raise self.findings.misfit(path, cause)
            return self._new.like(saved, role)
        if containers.holds_state(target):
            raise self.findings.misfit(path, "what is saved there is one tensor")
        return self._new.as_saved(saved, is_private)

    def _model(
        self, saved: Any, notes: Mapping[str, Any], model: Model, target: Any, path: str
    ) -> Result:
        if isinstance(saved, Converted):  # a namespace, once a conversion has taken its model out
            saved = saved.value
        if not isinstance(saved, Mapping):
            cause = "it is a model, and what is saved there is no state dict"
            raise self.findings.misfit(path, cause)
        holder = frameworks.model_holder(model.module)
        assert holder is not None
        extras = holder.extras
        match = ModelMatch(
            saved,
            holder,
            self._new.session(holder.framework),
            convention=self._convention,
            is_foreign=self._is_foreign,
            is_for_torch=bool(notes.get(structure.FOR_TORCH)),
        )
        saved = match.state_dict
        self._fills.append(match.fill)
        self._doubts.append(match.doubt)
        self._parameters.add_model(
            path, model.parameters(), saved, structure.UNORDERED not in notes
        )
        self.claimed += [printable(joined(path, name)) for name in {**holder.tensors, **extras}]
        self.findings.missing += [joined(path, name) for name in match.missing]
        self.findings.unexpected += [joined(path, key) for key in match.unexpected(not path)]
        if not extras:
            return lambda: target
        restore_extras = self._extras({k: saved[k] for k in extras if k in saved}, holder, path)

        def result() -> Any:
            restore_extras()
            return target

        return result

    def _extras(self, saved: dict[str, Any], holder: FillTarget, path: str) -> Result:
        """Plan the entries of a model's state dict that only the model can put back."""
        own = dict(holder.extras)
        self._compare_keys(saved, own, target=own, role=None, path=path)
        role = Stateful(None, lambda: own, holder.load_extras)
        return self._object(saved, {}, role, path, is_nested=False)

    def _object(
        self, saved: Any, notes: Mapping[str, Any], role: Stateful, path: str, is_nested: bool
    ) -> Result:
        if isinstance(saved, Unbuilt):
            self.findings.unbuilt.append(path)
            return lambda: role.owner
        needs_example = self._is_foreign or not isinstance(role, Optimizer)
        own = role.state() if needs_example else None
        if self._is_foreign:
            if isinstance(role, Optimizer) and flat_optimizer.is_flat(saved):
                saved = flat_optimizer.nested(
                    saved, list(collections.Counter(role.groups).values())
                )
            if is_nested:
                saved = conforming.without_other_attributes(saved, own)
            saved = self._conformed(saved, own, path)
        else:
            saved = conforming.with_own_keys(saved, own)
        outline = structure.with_tensors(saved, lambda ref: self._catalog.find(ref.name).info())
        with self.findings.misfits(path):
            role.check(outline, notes)

        step = Step(path, role)
        if isinstance(role, Optimizer):
            self._independence.add_changing(role.parameters)
            # The models that name its parameters may come after it in the state.
            self._postponed.append(lambda: self._optimizer(step, role, saved, outline, notes))
        else:
            first_inner = len(self._steps)
            filled_before = len(self._loose_sources) + len(self._fills)
            step.state = self._node(saved, containers.examples(own), path, is_private=True)
            step.has_fills = len(self._loose_sources) + len(self._fills) > filled_before
            step.inner = self._steps.since(first_inner)
        self._steps.add(step)

        def result() -> Any:
            self._steps.reach(step)
            return role.owner

        return result

    def _optimizer(
        self, step: Step, role: Optimizer, saved: Any, outline: Any, notes: Mapping[str, Any]
    ) -> None:
        self._steps.on_undo(role.undo_prepare)
        with self.findings.misfits(step.path):
            theirs = role.saved_parameters(outline, notes)
            stored_names = notes.get(structure.STORED_NAMES, [[] for _ in theirs])
            positions = parameters.match(role, theirs, stored_names, self._parameters)
            targets = role.prepare(outline, notes, positions)
        step.state = self._node(saved, targets, step.path, is_private=True)
