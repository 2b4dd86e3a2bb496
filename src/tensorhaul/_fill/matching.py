"""Matches a checkpoint's names with those of a model or a mapping, for `load_into`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import NoMatchError
from tensorhaul._common.text.messages import listing, near, printable, quote, warn
from tensorhaul._common.text.renaming import suggestion
from tensorhaul._fill import exports
from tensorhaul._fill.fill import Fill
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession


def holders_of(target: Any) -> list[FillTarget]:
    """What fills the target: one holder for a model, and one for each framework in a mapping."""
    holder = frameworks.model_holder(target) or frameworks.tree_holder(target)
    if holder is not None:
        return [holder]
    if not isinstance(target, Mapping) or hasattr(target, "state_dict"):
        raise TypeError(
            "load_into fills a torch module, a Paddle layer, an NNX module or a mapping of "
            f"tensors, not a {type(target).__name__}"
        )
    groups: dict[Framework, dict[str, Any]] = defaultdict(dict)
    for name, tensor in target.items():
        framework = frameworks.of(tensor)
        if framework is None:
            raise TypeError(
                f"the target's {quote(name)} is a {type(tensor).__name__}, not a tensor"
            )
        groups[framework][name] = tensor
    return [
        frameworks.mapping_holder(framework, target, tensors)
        for framework, tensors in groups.items()
    ]


class Match:
    """The fills of a target, and the names that only one side has. Creation changes nothing."""

    def __init__(
        self,
        target: object,
        holders: list[FillTarget],
        options: list[ReadOptions],
        catalog: Catalog,
        convention: str | None,
        ranks: Ranks,
    ) -> None:
        """`options` has an item for each holder."""
        holders = _unwrapped(target, holders, catalog)
        catalog, self._doubt = exports.by_layers_names(catalog, holders)
        catalog = _without_variables(catalog, holders)
        layout = catalog.convention() if convention is None else None  # or else it is ported
        catalog, not_stored = _ported(catalog, holders, convention)
        self._catalog = catalog
        if options:
            options[0].warn_of_idle_patterns(catalog)
        self.fills = []
        for holder, its_options in zip(holders, options, strict=True):
            session = LoadSession(catalog, its_options, ranks)
            self.fills.append(Fill(holder, session, catalog.tensors, convention=layout))
        self.requests = [request for fill in self.fills for request in fill.requests]
        self._wanted = _names_of(holders)  # only now, since a fill may add some
        missing = (name for fill in self.fills for name in fill.missing)
        self.missing = [name for name in missing if name not in not_stored]
        known = self._wanted.union(*(holder.passed_over for holder in holders))
        self.unexpected = [name for name in catalog.tensors if name not in known]

    def check(self, strict: bool, has_own_rules: bool) -> None:
        """Raise if the names differ and that is not allowed; warn if none of them matches."""
        if not (self.missing or self.unexpected) or (self.requests and not strict):
            return
        mismatch = self._mismatch()
        if self._doubt and not self.requests:
            mismatch += f" {self._doubt}"
        advice = self._advice(has_own_rules)
        if strict:
            cause = self.fills[0].likely_cause() if self.fills else ""
            cause = cause or (self._doubt if self.requests else "")
            raise NoMatchError(f"{mismatch} Nothing was changed; {advice}. {cause}".rstrip())
        warn(f"{mismatch} Nothing was loaded; {advice}.", UserWarning)

    def _mismatch(self) -> str:
        faults = []
        hint = ""
        if self.missing:
            faults.append(f"it lacks {listing(self.missing)}")
            hint = near(self.missing[0], self.unexpected)
        if self.unexpected:
            faults.append(f"the target lacks {listing(self.unexpected)}")
        name = printable(self._catalog.name)
        return f"{name} does not fit the target: {'; '.join(faults)}.{hint}"

    def _advice(self, has_own_rules: bool) -> str:
        if self._doubt and not self.requests:
            return "to match them yourself, pass rename="
        if self.missing and (cure := suggestion(self._catalog.tensors, self._wanted, self.missing)):
            order = ", after your own rules" if has_own_rules else ""
            return f"the names fit better with {cure}{order}"
        if self.requests:
            return "pass strict=False to load the names that match"
        return "no name matches, so look for a prefix that only one side has"


def _names_of(holders: list[FillTarget]) -> set[str]:
    return {name for holder in holders for name in holder.tensors}


def _unwrapped(target: object, holders: list[FillTarget], catalog: Catalog) -> list[FillTarget]:
    """`save` leaves out the prefix that a data-parallel or compiled model's names have."""
    model = frameworks.as_model(target)
    if model is None or model.module is target:
        return holders
    fits = any(name in catalog.tensors for name in holders[0].tensors)
    return holders if fits else holders_of(model.module)


def _ported(
    catalog: Catalog, holders: list[FillTarget], convention: str | None
) -> tuple[Catalog, set[str]]:
    """The checkpoint in the model's layout, and the names that its framework does not store."""
    if convention is None:
        return catalog, set()
    if not holders or not holders[0].is_model:
        raise TypeError("convention looks at a model's layers; pass the module or the layer")
    from tensorhaul._fill import porting

    return porting.for_model(catalog, holders[0], convention)


def _without_variables(catalog: Catalog, holders: list[FillTarget]) -> Catalog:
    """Orbax stores the array of an NNX variable under its `value`."""
    if [holder.convention for holder in holders] != ["flax"]:
        return catalog
    wanted = {*holders[0].tensors, *holders[0].passed_over}.difference(catalog.tensors)
    names = {f"{name}.value": name for name in wanted}
    return catalog.renamed({name: names.get(name, name) for name in catalog.tensors})
