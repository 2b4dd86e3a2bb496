"""A model of which transformers says how it is stored, what is tied, and what its config needs."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from transformers.pytorch_utils import Conv1D

from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._convert.models import resizing
from tensorhaul._convert.models.layer_kinds import does_more
from tensorhaul._convert.models.loading import Loading
from tensorhaul._convert.models.meta_model import (
    TIE,
    MetaModel,
    quiet_and_offline,
)
from tensorhaul._convert.models.model import (
    Base,
    Change,
    Merged,
    Model,
    Training,
)
from tensorhaul._convert.models.places import Place, Whole, Written, are_equal, cut, without_ties
from tensorhaul._convert.models.tracing import NotAMoveError
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, as_lazy

_USE_PEFT = "merge it with PEFT's merge_and_unload"


class TransformersModel(Model):
    cure = _USE_PEFT

    def __init__(
        self, base: Base, training: Training, meta: MetaModel, *, has_older_names: bool
    ) -> None:
        self._base = base
        self._training = training
        self._where = printable(training.source)
        self._has_older_names = has_older_names
        self._as_published = meta
        self._loading = Loading(meta, base.tensors)
        self._ties: dict[str, list[str]] = {}
        self._meta = meta
        shapes = {self.find(name) or name: shape for name, shape in training.saved.items()}
        shapes = {name: shape for name, shape in shapes.items() if name in meta.state}
        self._meta = resizing.fitted(meta, shapes, training)

    def find(self, name: str) -> str | None:
        if not self._has_older_names:
            return name if name in self._meta.state else None
        parameter, converter = self._loading.route(name)
        if converter is not None and name in self._base.tensors:
            self._loading.take_as_stored(name, name)
            return name
        return parameter if converter is None and parameter in self._meta.state else None

    def parameters_of(self, module: str) -> list[str]:
        if module not in self._meta.modules:
            return []
        return [name for name, _ in self._meta.modules[module].named_parameters(recurse=False)]

    def knows_order(self) -> bool:
        return True

    def value(self, name: str) -> LazyTensor | None:
        stored = next(filter(self._loading.has, (name, *self._meta_ties(name))), None)
        return None if stored is None else self._place_of(stored).read(self._base.tensors)

    def is_quantized(self, name: str) -> bool:
        # Codes under other names, such as `qweight`, load into no parameter.
        sources = self._loading.sources_of(name) or self._unused_by_module.get(_module(name), [])
        return self._base.holds_codes(sources)

    @functools.cached_property
    def _unused_by_module(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for stored, renamed in self._loading.unused.items():
            found.setdefault(_module(renamed), []).append(stored)
        return found

    def ties_of(self, name: str) -> Sequence[str]:
        """transformers does not tie tensors that are both stored, with different values."""
        if name not in self._ties:
            names = self._meta_ties(name)
            stored = [other for other in names if self._loading.has(other)]
            apart = [other for other in stored[1:] if not self._are_equal(stored[0], other)]
            together = [other for other in names if other not in apart]
            self._ties |= dict.fromkeys(together, together)
            self._ties |= {other: [other] for other in apart}
        return self._ties[name]

    def _meta_ties(self, name: str) -> list[str]:
        return self._meta.ties_of(name) if name in self._meta.state else [name]

    def _are_equal(self, one: str, other: str) -> bool:
        tensors = self._base.tensors
        return are_equal(self._place_of(one).read(tensors), self._place_of(other).read(tensors))

    def is_input_embedding(self, name: str) -> bool:
        return name in self._meta.names_of("get_input_embeddings")

    def has_inputs_first(self, name: str) -> bool | None:
        module = self._meta.modules.get(_module(name))
        return isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))

    def does_more(self, name: str) -> bool:
        return does_more(self._meta.modules.get(_module(name)))

    def _place_of(self, name: str) -> Place:
        try:
            return self._loading.place_of(name)
        except NotAMoveError as error:
            raise UnsupportedError(
                f"{self._where}: transformers makes {quote(name)} from the stored tensors in a way "
                f"that cannot be undone ({quote(str(error))}); {_USE_PEFT}"
            ) from None

    def merged(self, changes: Mapping[str, Change]) -> Merged:
        changes = {**changes, **self._resized_without_the_adapter(changes)}
        parted = [name for name in changes if self._is_parted(name, changes)]
        final = self._untied(parted, changes) if parted else self._meta
        written = Written(self._base.tensors)
        for name, change in changes.items():
            if self._loading.has(name):
                written.change(self._place_for(name, change), change)
        for name in self._to_store(final, parted, changes):
            written.put(self._new_name(name), self.value(name), changes.get(name))

        config = final.settings
        unused: list[str] = []
        if self._is_another_class(changes):
            self._check_complete(changes)
            config = config | {"architectures": [final.kind.__name__]}
            unused = [n for n, new in self._loading.unused.items() if self._has_no_place(new)]
        tensors = without_ties(written.tensors) if parted else written.tensors
        new_tokens = self._meta.vocabulary() - self._as_published.vocabulary()
        return Merged(tensors=tensors, config=config, new_tokens=new_tokens, unused=unused)

    def _place_for(self, name: str, change: Change) -> Place:
        place = self._place_of(name)
        if place.shape != change.tensor.shape and not isinstance(place, Whole):
            raise UnsupportedError(
                f"{self._where} changes the shape of {quote(name)}, which transformers converts as "
                f"it loads it; {_USE_PEFT}"
            )
        return place

    def _resized_without_the_adapter(self, changes: Mapping[str, Change]) -> dict[str, Change]:
        """What else follows the vocabulary, such as BART's `final_logits_bias`."""
        if self._meta is self._as_published:
            return {}
        resized: dict[str, Change] = {}
        for name in self._meta.state:
            shape = self._meta.shape(name)
            if name in changes or shape == self._as_published.shape(name):
                continue
            if (value := self.value(name)) is None:
                continue
            for axis, size in enumerate(shape):
                if size > value.shape[axis] and not self._meta.is_buffer(name):
                    raise resizing.not_saved(self._where, name, value.shape, shape)
                value = _with_length(value, axis, size)
            resized |= dict.fromkeys(set(self.ties_of(name)) - changes.keys(), Change(value))
        return resized

    def _is_parted(self, name: str, changes: Mapping[str, Change]) -> bool:
        return any(changes.get(other) is not changes[name] for other in self.ties_of(name))

    def _untied(self, parted: list[str], changes: Mapping[str, Change]) -> MetaModel:
        with quiet_and_offline():
            final = self._meta.untied() or self._meta
        still_tied = [name for name in parted if self._stays_tied(final, name, changes)]
        if not still_tied:
            return final
        # The loader undoes only the ties that it makes itself.
        by_loader = final.model.all_tied_weights_keys
        for name in still_tied:
            layers = [final.modules[_module(other)] for other in final.ties_of(name)]
            is_one_layer = len(set(map(id, layers))) < len(layers)
            if is_one_layer or not (name in by_loader or name in by_loader.values()):
                raise UnsupportedError(
                    f"{self._where} changes {listing(final.ties_of(name))} differently, but in a "
                    f"{final.kind.__name__} they are always one tensor; keep it as an adapter"
                )
        warn(
            f"{self._where} trained {listing(still_tied)} apart from what it was tied to, but this "
            f"model's {TIE} cannot say so. transformers 5 loads the result as it was trained; "
            "another program may tie them again."
        )
        return final

    def _stays_tied(self, final: MetaModel, name: str, changes: Mapping[str, Change]) -> bool:
        return any(changes.get(other) is not changes[name] for other in final.ties_of(name))

    def _to_store(
        self, final: MetaModel, parted: list[str], changes: Mapping[str, Change]
    ) -> Iterator[str]:
        """The parameters that are not stored, and that no tie will fill any longer."""
        no_longer_tied = {other for name in parted for other in self.ties_of(name)}
        for name in final.state:
            if self._loading.has(name):
                continue
            if name not in no_longer_tied and any(map(self._loading.has, final.ties_of(name))):
                continue
            if name in changes or any(map(self._loading.has, self._meta.ties_of(name))):
                yield name

    def _new_name(self, name: str) -> str:
        stored_name = self._loading.name_to_store(name)
        if stored_name is None:
            raise UnsupportedError(
                f"{self._where}: {quote(name)} has to be stored, but transformers would not load "
                f"it under that name; {_USE_PEFT}"
            )
        return stored_name

    def _is_in_base(self, name: str) -> bool:
        return any(map(self._loading.has, self._meta_ties(name)))

    def _is_another_class(self, changes: Mapping[str, Change]) -> bool:
        """An adapter for a part of the base, such as its body, leaves the base what it is."""
        if self._meta.kind.__name__ in (self._meta.settings.get("architectures") or ()):
            return False
        is_classifier = self._meta.kind.__name__.endswith(("Classification", "QuestionAnswering"))
        return is_classifier or not all(map(self._is_in_base, changes))

    def _has_no_place(self, name: str) -> bool:
        """A tensor of a layer that the model has, such as a scale, stays."""
        model = self._meta.model
        paths = (_module(name), f"{model.base_model_prefix}.{_module(name)}")
        return not _module(name) or not any(path in self._meta.modules for path in paths)

    def _check_complete(self, changes: Mapping[str, Change]) -> None:
        optional = self._meta.model._keys_to_ignore_on_load_missing or ()
        lacking = []
        for name in self._meta.state:
            if name in changes or self._is_in_base(name) or self._meta.is_buffer(name):
                continue
            if not self.is_quantized(name) and not any(re.search(p, name) for p in optional):
                lacking.append(name)
        if lacking:
            raise NoMatchError(
                f"{self._where}: its {self._meta.kind.__name__} has {listing(lacking)}, which "
                "neither it nor the base holds, so they were random in training. Merge it into a "
                "base that has those values, or train with them in modules_to_save."
            )


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _with_length(tensor: LazyTensor, axis: int, length: int) -> LazyTensor:
    """Cut, or continued with zeros."""
    if length <= tensor.shape[axis]:
        return cut(tensor, axis, 0, length)
    shape = list(tensor.shape)
    shape[axis] = length - shape[axis]
    zeros = as_lazy(np.zeros(shape, np.float32)).astype(tensor.dtype)
    return concatenate([tensor, zeros], axis)
