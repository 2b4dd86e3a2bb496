"""Asks transformers which stored tensors make each of a model's parameters when it is loaded."""

import copy
import functools
from typing import Any, NamedTuple

from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from tensorhaul._convert.models.meta_model import MetaModel
from tensorhaul._convert.models.places import Place, Whole
from tensorhaul._convert.models.tracing import NotAMoveError, Tracer
from tensorhaul._lazy.tensor import LazyTensors


class _Conversion(NamedTuple):
    """Stored tensors that are converted together."""

    first_result: str
    converter: Any
    patterns: dict[str, str]  # for each stored name, the converter's pattern that it matched


class Loading:
    def __init__(self, meta: MetaModel, stored: LazyTensors) -> None:
        self._meta = meta
        self._stored = stored
        transforms = get_model_conversion_mapping(meta.model)
        self._renamings = [t for t in transforms if isinstance(t, core.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, core.WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}
        self._places: dict[str, Place] = {}
        self._conversions: dict[str, _Conversion] = {}  # by the parameters that they make
        self.unused: dict[str, str] = {}  # stored names, and what the loader renames them to
        for name in sorted(stored, key=core.dot_natural_key):
            self._add(name)
        self._used_renamings = [t for t in self._renamings if t.was_used()]
        for conversion in list(self._conversions.values()):
            self._add_other_results(conversion)

    def route(self, stored_name: str) -> tuple[str, str | None]:
        """The parameter that a tensor of this name would load into, and its converter's pattern."""
        state = self._meta.state
        prefix = self._meta.model.base_model_prefix
        route: tuple[str, str | None] = core.rename_source_key(
            stored_name, self._renamings, self._converters, prefix, state
        )
        if route[0] not in state and stored_name in state:
            route = core.rename_source_key(stored_name, [], [], prefix, state)
        return route

    def sources_of(self, name: str) -> list[str]:
        """The stored tensors that make a parameter."""
        if name in self._conversions:
            return list(self._conversions[name].patterns)
        place = self._places.get(name)
        return [place.name] if isinstance(place, Whole) else []

    def has(self, name: str) -> bool:
        return name in self._places or name in self._conversions

    def place_of(self, name: str) -> Place:
        """Raises NotAMoveError if its conversion does more than move values."""
        if name not in self._places:
            self._places |= self._traced(self._conversions[name])
        if name not in self._places:
            raise NotAMoveError("a conversion that gives it another name")
        return self._places[name]

    def take_as_stored(self, name: str, stored_name: str) -> None:
        """Let `name` mean a stored tensor itself, as it did before transformers converted it."""
        self._conversions.pop(name, None)
        self._places[name] = Whole(stored_name, self._stored[stored_name].shape)

    def name_to_store(self, name: str) -> str | None:
        """A free name that loads into a parameter unconverted, like the file's others if it can."""
        like_the_others = core.apply_renamings(name, self._renamings_back)
        for candidate in (like_the_others, name):
            if candidate not in self._stored and self.route(candidate) == (name, None):
                return candidate
        return None

    @functools.cached_property
    def _renamings_back(self) -> list[Any]:
        return [renaming.reverse_transform() for renaming in reversed(self._used_renamings)]

    def _add(self, stored_name: str) -> None:
        name, pattern = self.route(stored_name)
        if name not in self._meta.state:
            self.unused[stored_name] = name
        elif pattern is None:
            self._places.setdefault(name, Whole(stored_name, self._stored[stored_name].shape))
        else:
            empty = _Conversion(name, self._by_pattern[pattern], {})
            self._conversions.setdefault(name, empty).patterns[stored_name] = pattern

    def _add_other_results(self, conversion: _Conversion) -> None:
        """Only running a conversion tells all of its results. Most have one, and can wait."""
        targets = conversion.converter.target_patterns
        if len(targets) == 1 and "*" not in targets[0]:
            return
        try:
            places = self._traced(conversion)
        except NotAMoveError:  # that is an error only if an adapter changes one of them
            names = [conversion.first_result.replace(targets[0], target) for target in targets]
        else:
            self._places |= places
            names = list(places)
        self._conversions |= dict.fromkeys(names, conversion)

    def _traced(self, conversion: _Conversion) -> dict[str, Place]:
        tracer = Tracer()
        converter = copy.deepcopy(conversion.converter)
        for name, pattern in conversion.patterns.items():
            stand_in = tracer.stand_in(Whole(name, self._stored[name].shape))
            converter.add_tensor(conversion.first_result, name, pattern, stand_in)
        model = self._meta.model
        try:
            with tracer:
                results = converter.convert(
                    conversion.first_result, model=model, config=model.config
                )
        except (RuntimeError, ValueError, IndexError) as error:  # such as shapes that do not fit
            raise NotAMoveError(str(error)) from None
        places = {}
        for name, result in results.items():
            places[name] = tracer.place_of(result[0] if isinstance(result, list) else result)
        return places
