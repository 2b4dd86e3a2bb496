"""Finds the class of transformers that an adapter was trained on."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorhaul._common.text.messages import quote
from tensorhaul._convert.models.by_transformers import TransformersModel
from tensorhaul._convert.models.loading import Loading
from tensorhaul._convert.models.meta_model import (
    MetaModel,
    classes_to_try,
    quiet_and_offline,
    related_classes,
)
from tensorhaul._convert.models.model import Base, Config, Training


class NoModelError(Exception):
    """transformers has no class with the adapter's layers. The text says why."""


def model_for(base: Base, training: Training) -> TransformersModel:
    """A likely class that has the adapter's names or once had them, or else a related one."""
    assert base.config is not None
    builder = _Builder(base.config)
    with quiet_and_offline():
        likely = []
        for meta in builder.built(classes_to_try(base.config, training)):
            if _has_names(meta, training):
                return TransformersModel(base, training, meta, has_older_names=False)
            likely.append(meta)
        if not likely:
            raise NoModelError(builder.failure)
        for meta in likely:
            if _had_names(meta, base, training):
                return TransformersModel(base, training, meta, has_older_names=True)
        related = builder.built(related_classes(likely[0].kind))
        fitting = [meta for meta in related if _has_names(meta, training)]
        if not fitting:
            raise NoModelError(f"transformers' {likely[0].kind.__name__} has other layers")
        if len({_meaning(meta, base, training) for meta in fitting}) > 1:
            names = " or ".join(meta.kind.__name__ for meta in fitting[:4])
            raise NoModelError(f"its config does not say whether it is for a {names}")
        return TransformersModel(base, training, fitting[0], has_older_names=False)


class _Builder:
    def __init__(self, settings: Config) -> None:
        self._settings = settings
        self._tried: set[Any] = set()
        self.failure = f"transformers has no class for a {quote(settings['model_type'])}"

    def built(self, kinds: Iterable[Any]) -> Iterator[MetaModel]:
        """Those that are new, and can be built."""
        try:
            for kind in kinds:
                if kind not in self._tried and (meta := self._build(kind)) is not None:
                    yield meta
        except (KeyError, ValueError, ImportError):  # an unknown type, or one that needs a package
            return

    def _build(self, kind: Any) -> MetaModel | None:
        self._tried.add(kind)
        try:
            return MetaModel(kind, self._settings)
        except Exception as error:  # a config can make a model's code fail in any way
            self.failure = f"transformers cannot build a {kind.__name__}: {quote(str(error))}"
            return None


def _has_names(meta: MetaModel, training: Training) -> bool:
    has_layers = all(layer in meta.modules for layer in training.layers)
    return has_layers and all(name in meta.state for name in training.saved)


def _had_names(meta: MetaModel, base: Base, training: Training) -> bool:
    """Before transformers 5, a model's names in memory were those of its files."""
    loading = Loading(meta, base.tensors)

    def loads(name: str) -> bool:
        parameter, converter = loading.route(name)
        return parameter in meta.state and (converter is None or name in base.tensors)

    def has_layer(layer: str) -> bool:
        return layer in meta.modules or loads(f"{layer}.weight")

    return all(map(has_layer, training.layers)) and all(map(loads, training.saved))


def _meaning(meta: MetaModel, base: Base, training: Training) -> object:
    """Equal for classes in which the adapter would change the same stored tensors, and add none."""
    loading = Loading(meta, base.tensors)
    if not all(any(map(loading.has, meta.ties_of(name))) for name in training.saved):
        return meta.kind
    layers = set(training.layers)
    changed = [n for n in meta.state if n in training.saved or n.rpartition(".")[0] in layers]
    return frozenset((name, *loading.sources_of(name)) for name in changed)
