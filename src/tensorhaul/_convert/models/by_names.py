"""A model of which only the stored names, and perhaps a config, are known.

It does what is unambiguous. The usual names of embeddings and heads serve only to notice doubt.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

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
from tensorhaul._convert.models.places import Written, are_equal
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors

_TIE = "tie_word_embeddings"
_WITH_A_HEAD = ("_LM", "ForCausalLM", "ForMaskedLM", "LMHeadModel", "ConditionalGeneration")
_PACKED = ("qweight", "weight_packed")
_MOST_PREFIXES = 10


class NamedModel(Model):
    def __init__(self, base: Base, training: Training, cure: str) -> None:
        self.cure = cure
        self._base = base
        self._tensors = base.tensors
        self._training = training
        self._where = printable(training.source)
        self._by_module: dict[str, list[str]] = {}
        for name in self._tensors:
            module, _, last = name.rpartition(".")
            self._by_module.setdefault(module, []).append(last)
        self._dropped, self._added = self._prefixes()

    def _prefixes(self) -> tuple[str, str]:
        """What to drop and to add. A body is under a prefix in a model with a head."""
        layers = self._training.layers
        dropped = ["", *_first_parts(layers)][:_MOST_PREFIXES]
        added = ["", *_first_parts(self._tensors)][:_MOST_PREFIXES]
        pairs = [(old, new) for old in dropped for new in added]
        if not self._training.renames_prefix:
            pairs = [pair for pair in pairs if not all(pair)]
        parents = {_module(module) for module in self._by_module}

        def found(pair: tuple[str, str]) -> tuple[int, int]:
            moved = [pair[1] + layer.removeprefix(pair[0]) for layer in layers]
            # A fused layer is not stored itself, but beside its parts.
            beside = sum(_module(layer) in parents for layer in moved)
            return sum(layer in self._by_module for layer in moved), beside

        return max(pairs, key=found)

    def _stored(self, name: str) -> str:
        moved = self._added + name.removeprefix(self._dropped)
        return moved if moved in self._tensors or moved in self._by_module else name

    def find(self, name: str) -> str | None:
        stored = self._stored(name)
        if stored in self._tensors or self._is_surely_new(name):
            return stored
        return None

    def _is_surely_new(self, name: str) -> bool:
        """Whether it is a saved head, and no stored tensor that its library renames."""
        shape = self._training.saved.get(name)
        if shape is None or name.partition(".")[0] + "." in self._stored_first_parts:
            return False
        if (tuple(name.split(".")[-2:]), shape) in self._endings:
            return False
        if self._training.task in CLASSIFYING_TASKS or len(shape) < 2:
            return True
        alike = [other for other, tensor in self._tensors.items() if tensor.shape == shape]
        return not alike or alike == self._token_matrices[:1] == self._token_matrices

    @functools.cached_property
    def _stored_first_parts(self) -> set[str]:
        return {self._dropped, *_first_parts(self._tensors)}

    @functools.cached_property
    def _endings(self) -> set[object]:
        return {(tuple(name.split(".")[-2:]), t.shape) for name, t in self._tensors.items()}

    def parameters_of(self, module: str) -> list[str]:
        return self._by_module.get(self._stored(module), [])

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
        sizes = list(_values_of(self._base.config or {}, "vocab_size"))
        if (embedding := embeddings.input_name(self._tensors)) is not None:
            shape = self._tensors[embedding].shape
            return [name for name, tensor in self._tensors.items() if tensor.shape == shape]
        return [n for n, t in self._tensors.items() if len(t.shape) == 2 and t.shape[0] in sizes]

    @property
    def _may_tie(self) -> bool:
        if self._base.config is None:
            return (self._training.task or self._training.class_name or "").endswith(_WITH_A_HEAD)
        settings = list(_values_of(self._base.config, _TIE))
        return not settings or any(settings)

    def is_input_embedding(self, name: str) -> bool:
        return name == embeddings.input_name(self._tensors)

    def has_inputs_first(self, name: str) -> bool | None:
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
        if self._is_untied(changes, result):
            if config is None:
                warn(f"{self._where} unties tensors that were tied; set {_TIE} to false")
            else:
                config = _with_setting(config, _TIE, False) | {_TIE: False}
        if config is not None and self._training.task in CLASSIFYING_TASKS:
            warn(f"{self._where}: the config does not get its class and labels; {self.cure}")
        has_new_tokens = sizes is not None and sizes[1] > sizes[0]
        return Merged(tensors=result, config=config, has_new_tokens=has_new_tokens)

    def _vocabulary_sizes(self, result: LazyTensors) -> tuple[int, int] | None:
        """Before and after, if they differ."""
        for name in self._token_matrices:
            if result[name].shape[:1] != self._tensors[name].shape[:1]:
                return self._tensors[name].shape[0], result[name].shape[0]
        return None

    def _with_vocabulary(self, result: LazyTensors, old: int, new: int) -> Config | None:
        if left := [name for name, tensor in result.items() if old in tensor.shape]:
            raise self._unclear(f"changes the vocabulary, which {listing(left)} may follow")
        config = self._base.config
        if config is None:
            return None
        if set(map(repr, _values_of(config, "vocab_size"))) != {repr(old)}:
            raise self._unclear("changes the vocabulary, and the config has several sizes, or none")
        return _with_setting(config, "vocab_size", new)

    def _is_untied(self, changes: Mapping[str, Change], result: LazyTensors) -> bool:
        """Whether the adapter parts tied tensors. Raises if more may be tied than is stored."""
        is_parted = any(
            changes.get(other) is not changes[name]
            for name in changes
            for other in self.ties_of(name)
        )
        if not self._may_tie or not self._token_matrices:
            return is_parted
        shape = result[self._token_matrices[0]].shape
        matrices = [name for name, tensor in result.items() if tensor.shape == shape]
        apart = [name for name in matrices if name in changes and changes[name].is_apart]
        if not apart:
            return is_parted
        # An encoder and a decoder may each have one more name for the embedding.
        is_clear = self._base.config is None or self._training.task == "CAUSAL_LM"
        if len(matrices) == 1 or not is_clear:
            cause = f"changes {quote(apart[0])} alone, and other layers may be tied to it"
            raise self._unclear(cause)
        is_new = any(name not in self._tensors for name in matrices)
        return is_parted or (is_new and not are_equal(*(result[name] for name in matrices[:2])))

    def _unclear(self, cause: str) -> Exception:
        return UnsupportedError(f"{self._where} {cause}; {self.cure}")


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _first_parts(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"(?s)\..*", ".", name) for name in names))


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
