"""A model of which only the stored names, and perhaps a config, are known.

It does what is unambiguous. Where it goes by the usual name of a head, it says so.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._convert import embeddings
from tensorhaul._convert.models.model import (
    CLASSIFYING_TASKS,
    Base,
    Change,
    Config,
    Merged,
    Model,
    Training,
)
from tensorhaul._convert.models.places import Written, are_equal, without_ties
from tensorhaul._convert.models.stored_names import StoredNames, is_in_a_layer
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors

_TIE = "tie_word_embeddings"
_WITH_A_HEAD = ("_LM", "ForCausalLM", "ForMaskedLM", "LMHeadModel", "ConditionalGeneration")
_PACKED = ("qweight", "weight_packed")
_CAUSAL = ("CAUSAL_LM", "ForCausalLM", "LMHeadModel")
_HEAD = "lm_head.weight"


class NamedModel(Model):
    def __init__(self, base: Base, training: Training, cure: str) -> None:
        self.cure = cure
        self._base = base
        self._tensors = base.tensors
        self._training = training
        self._where = printable(training.source)
        self._names = StoredNames(base.tensors, training)

    def find(self, name: str) -> str | None:
        stored = self._names.tensor(name)
        return stored or (name if self._is_surely_new(name) else None)

    def _is_surely_new(self, name: str) -> bool:
        """Whether it is a saved head, and no stored tensor that its library renames."""
        shape = self._training.saved.get(name)
        if shape is None or self._names.may_be_renamed(name, shape):
            return False
        if self._training.task in CLASSIFYING_TASKS or len(shape) < 2:
            return True
        alike = [n for n, t in self._tensors.items() if t.shape == shape and not is_in_a_layer(n)]
        return not alike or alike == self._token_matrices[:1] == self._token_matrices

    def parameters_of(self, module: str) -> list[str]:
        return self._names.parameters_of(module)

    def knows_order(self) -> bool:
        return False

    def value(self, name: str) -> LazyTensor | None:
        return self._tensors.get(name)

    def is_quantized(self, name: str) -> bool:
        if name in self._tensors:
            return self._base.holds_codes([name])
        return any(last in _PACKED for last in self.parameters_of(_module(name)))

    def ties_of(self, name: str) -> Sequence[str]:
        if name not in self._tensors:
            return [name]
        if self._base.config is not None and self._may_tie and name in self._token_matrices:
            return self._equal_token_matrices[name]
        return self._by_identity[self._tensors[name]._expression.identity()]

    @functools.cached_property
    def _by_identity(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = {}
        for name, tensor in self._tensors.items():
            found.setdefault(tensor._expression.identity(), []).append(name)
        return found

    @functools.cached_property
    def _equal_token_matrices(self) -> dict[str, list[str]]:
        """A file may hold a tied head as a copy."""
        first, *others = self._token_matrices
        tied = [first, *(n for n in others if are_equal(self._tensors[first], self._tensors[n]))]
        return {name: [name] for name in others} | dict.fromkeys(tied, tied)

    @functools.cached_property
    def _token_matrices(self) -> list[str]:
        """The stored matrices that have a row for each token."""
        outside = {n: t.shape for n, t in self._tensors.items() if not is_in_a_layer(n)}
        if (embedding := embeddings.input_name(outside)) is not None:
            return [name for name, shape in outside.items() if shape == outside[embedding]]
        sizes = list(_values_of(self._base.config or {}, "vocab_size"))
        return [name for name, shape in outside.items() if len(shape) == 2 and shape[0] in sizes]

    @property
    def _may_tie(self) -> bool:
        if self._base.config is None:
            return (self._training.task or self._training.class_name or "").endswith(_WITH_A_HEAD)
        settings = list(_values_of(self._base.config, _TIE))
        return not settings or any(settings)

    def is_input_embedding(self, name: str) -> bool:
        return name == embeddings.input_name(self._tensors)

    def has_inputs_first(self, name: str) -> bool | None:
        if name not in self._tensors or len(self._tensors[name].shape) != 2:
            return None
        if embeddings.is_head(name):
            return False
        return self._layouts.get(_module(_module(name)))

    @functools.cached_property
    def _layouts(self) -> dict[str, bool]:
        """By module: whether a layer of it is (in, out), where its bias tells."""
        layouts = {}
        for name, weight in self._tensors.items():
            bias = self._tensors.get(name.removesuffix("weight") + "bias")
            if bias is not None and len(weight.shape) == len(set(weight.shape)) == 2:
                layouts[_module(_module(name))] = bias.shape == weight.shape[1:]
        return layouts

    def merged(self, changes: Mapping[str, Change]) -> Merged:
        written = Written(self._tensors)
        for name, change in changes.items():
            written.put(name, self._tensors.get(name), change)
        result = written.tensors
        sizes = self._vocabulary_sizes(result)
        config = self._base.config
        if sizes is not None:
            config = self._with_vocabulary(result, *sizes)
        has_new_head = self._has_new_head(result, sizes)
        if config is not None and (has_new_head or self._training.task in CLASSIFYING_TASKS):
            warn(f"{self._where}: the config does not get its class and labels; {self.cure}")
        if self._untie(changes, result):
            result = without_ties(result)
            if config is None:
                warn(f"{self._where} unties tensors that were tied; set {_TIE} to false")
            else:
                config = _with_setting(config, _TIE, False) | {_TIE: False}
        new_tokens = 0 if sizes is None else sizes[1] - sizes[0]
        return Merged(tensors=result, config=config, new_tokens=new_tokens)

    def _has_new_head(self, result: LazyTensors, sizes: tuple[int, int] | None) -> bool:
        """Raises if a tensor has a new shape that neither tokens nor labels explain."""
        old_size, new_size = sizes or (0, 0)
        has_one = False
        for name, tensor in result.items():
            if name not in self._tensors:
                has_one |= not embeddings.is_head(name)
                continue
            old = self._tensors[name].shape
            if tensor.shape == old or tensor.shape == tuple(
                new_size if size == old_size else size for size in old
            ):
                continue
            changed_axes = sum(ours != theirs for ours, theirs in zip_longest(tensor.shape, old))
            if changed_axes > 1 or is_in_a_layer(name):
                raise ValueError(
                    f"{self._where}: its {quote(name)} of shape {tensor.shape} does not fit the "
                    f"base's, of shape {old}. Merge it into the model that it was trained on."
                )
            has_one = True
        return has_one

    def _vocabulary_sizes(self, result: LazyTensors) -> tuple[int, int] | None:
        """Before and after, if they differ."""
        for name in self._token_matrices:
            if result[name].shape[:1] != self._tensors[name].shape[:1]:
                return self._tensors[name].shape[0], result[name].shape[0]
        return None

    def _with_vocabulary(self, result: LazyTensors, old: int, new: int) -> Config | None:
        if left := [n for n, t in result.items() if old in t.shape and not is_in_a_layer(n)]:
            raise self._unclear(f"changes the vocabulary, which {listing(left)} may follow")
        config = self._base.config
        if config is None:
            return None
        if set(map(repr, _values_of(config, "vocab_size"))) != {repr(old)}:
            raise self._unclear("changes the vocabulary, and the config has several sizes, or none")
        return _with_setting(config, "vocab_size", new)

    def _untie(self, changes: Mapping[str, Change], result: LazyTensors) -> bool:
        """Whether the adapter parts tied tensors. It may add a head that was not stored."""
        groups = {ties[0]: ties for ties in map(self.ties_of, changes)}
        is_parted = any(len(set(map(changes.get, ties))) > 1 for ties in groups.values())
        if not self._may_tie or not self._token_matrices:
            return is_parted
        shape = result[self._token_matrices[0]].shape
        matrices = [n for n, t in result.items() if t.shape == shape and not is_in_a_layer(n)]
        apart = [name for name in matrices if name in changes and changes[name].is_apart]
        if not apart:
            return is_parted
        # An encoder and a decoder may each have one more name for the embedding.
        is_causal = (self._training.task or self._training.class_name or "").endswith(_CAUSAL)
        if not is_causal and (len(matrices) == 1 or self._base.config is not None):
            cause = f"changes {quote(apart[0])} alone, and other layers may be tied to it"
            raise self._unclear(cause)
        if len(matrices) == 1:
            self._add_head(result, apart[0])
            return True
        is_new = any(name not in self._tensors for name in matrices)
        return is_parted or (is_new and not are_equal(*(result[name] for name in matrices[:2])))

    def _add_head(self, result: LazyTensors, embedding: str) -> None:
        """The head keeps the embedding's old values."""
        if result[embedding].shape != self._tensors[embedding].shape:
            raise self._unclear(
                f"resizes {quote(embedding)}, but lacks the head that was tied to it"
            )
        result[_HEAD] = self._tensors[embedding]
        warn(
            f"{self._where} changes {quote(embedding)} alone, so the head that was tied to it is "
            f"stored as {quote(_HEAD)}, which most models call it. To be sure, {self.cure}."
        )

    def _unclear(self, cause: str) -> Exception:
        return UnsupportedError(f"{self._where} {cause}; {self.cure}")


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _values_of(config: Config, setting: str) -> Iterator[object]:
    """Also from the configs inside it."""
    for key, value in config.items():
        if key == setting:
            yield value
        elif isinstance(value, dict):
            yield from _values_of(value, setting)


def _with_setting(config: Config, setting: str, new: object) -> Config:
    """Wherever it stands."""
    result = dict(config)
    for key, value in config.items():
        if key == setting:
            result[key] = new
        elif isinstance(value, dict):
            result[key] = _with_setting(value, setting, new)
    return result
