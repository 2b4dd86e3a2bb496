"""A transformers model on the meta device, built from a config.json alone."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub.constants
import torch
import transformers

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.models.model import CLASSIFYING_TASKS, Config, Training

TIE = "tie_word_embeddings"
_AUTO_CLASSES = {
    "CAUSAL_LM": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "SEQ_2_SEQ_LM": ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
    "SEQ_CLS": ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
    "TOKEN_CLS": ("TOKEN_CLASSIFICATION",),
    "QUESTION_ANS": ("QUESTION_ANSWERING",),
}


@contextlib.contextmanager
def quiet_and_offline() -> Iterator[None]:
    """transformers' remarks are about running a model, and some configs would make it download."""
    verbosity = transformers.logging.get_verbosity()
    was_offline = huggingface_hub.constants.HF_HUB_OFFLINE
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        # Each full collection would walk all that torch and transformers have imported.
        with warnings.catch_warnings(action="ignore"), paused_collector(worthwhile=True):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        huggingface_hub.constants.HF_HUB_OFFLINE = was_offline


def parsed(settings: Config) -> Any:
    """transformers' own config class for the model's type. A repository's is never used."""
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    return kind.from_dict(kind._decode_special_floats(_without_code(settings)))  # such as infinity


def _without_code(settings: Config) -> Config:
    """These settings can name code in a repository, such as an attention kernel on the Hub."""
    kept = {}
    for key, value in settings.items():
        if key != "auto_map" and "_implementation" not in str(key):
            kept[key] = _without_code(value) if isinstance(value, dict) else copy.deepcopy(value)
    return kept


def classes_to_try(settings: Config, training: Training) -> Iterator[Any]:
    """Those that an adapter may have been trained on, the likeliest first."""
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    own = list(settings.get("architectures") or ())
    yield from _named([training.class_name])
    # A language model's task also goes with classes that see images, or hear.
    if training.task not in CLASSIFYING_TASKS:
        yield from _named([*(training.config.get("architectures") or ()), *own])
    for kind in _AUTO_CLASSES.get(training.task or "", ()):
        yield from _mapped(getattr(transformers, f"MODEL_FOR_{kind}_MAPPING"), config_class)
    yield from _named(own)
    yield from _mapped(transformers.MODEL_MAPPING, config_class)


def related_classes(kind: Any) -> Iterator[Any]:
    """All that its file defines: those with other heads, and those of its towers."""
    return _named(list(getattr(sys.modules[kind.__module__], "__all__", ())))


def _named(names: list[Any]) -> Iterator[Any]:
    for name in names:
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            yield found


def _mapped(mapping: Any, config_class: Any) -> Iterator[Any]:
    found = mapping.get(config_class, ())
    yield from found if isinstance(found, tuple | list) else [found]


class MetaModel:
    def __init__(self, kind: Any, settings: Config) -> None:
        self.kind = kind
        self.settings = settings
        self._whole_config = parsed(settings)
        # The class may be for one tower of the model.
        own = (each for each in _configs_in(self._whole_config) if type(each) is kind.config_class)
        config = next(own, self._whole_config)
        with torch.device("meta"):
            self.model = kind._from_config(config, attn_implementation="eager")
        self.modules: dict[str, Any] = dict(self.model.named_modules(remove_duplicate=False))
        self.state: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self._names_by_id: dict[int, list[str]] = {}
        for name, tensor in self.state.items():
            self._names_by_id.setdefault(id(tensor), []).append(name)

    def shape(self, name: str) -> Shape:
        return tuple(self.state[name].shape)

    def ties_of(self, name: str) -> list[str]:
        return self._names_by_id[id(self.state[name])]

    def is_buffer(self, name: str) -> bool:
        return not isinstance(self.state[name], torch.nn.Parameter)

    def names_of(self, getter: str) -> list[str]:
        """Those of the weight of the layer that a method such as get_input_embeddings gives."""
        try:
            layer = getattr(self.model, getter)()
        except (NotImplementedError, AttributeError):
            return []
        paths = [path for path, module in self.modules.items() if module is layer]
        return [f"{path}.weight" for path in paths if f"{path}.weight" in self.state]

    def vocabulary(self) -> int:
        """0 for a model that has none."""
        return getattr(self.model.config.get_text_config(), "vocab_size", None) or 0

    def with_vocabulary(self, rows: int) -> "MetaModel":
        def resize(scrap: MetaModel) -> None:
            # A model's own method may change further settings. Some fail on the meta device, and
            # the shapes of the result then show whether the usual setting was enough.
            with contextlib.suppress(Exception), torch.device("meta"):
                scrap.model.resize_token_embeddings(rows, mean_resizing=False)
            scrap.model.config.get_text_config().vocab_size = rows

        settings = self._settings_after(resize)
        if settings.get("vocab_size") == self.vocabulary():
            settings["vocab_size"] = rows  # a copy at the top, which other programs read
        return MetaModel(self.kind, settings)

    def with_settings(self, new: Config) -> "MetaModel":
        def change(scrap: MetaModel) -> None:
            for key, value in new.items():
                setattr(scrap.model.config, key, value)

        settings = self._settings_after(change)
        if "id2label" in new:
            for count in settings.keys() & {"num_labels", "_num_labels"}:
                settings[count] = len(new["id2label"])
        return MetaModel(self.kind, settings)

    def untied(self) -> "MetaModel | None":
        """With the config's ties off. None if that setting also changes what the model computes."""
        if any(_reads_setting(type(module), TIE) for module in self.modules.values()):
            return None

        def untie(scrap: MetaModel) -> None:
            for config in _configs_in(scrap._whole_config):
                if getattr(config, TIE, False):
                    setattr(config, TIE, False)

        result = MetaModel(self.kind, self._settings_after(untie))
        return result if result._outline() == self._outline() else None

    def _outline(self) -> object:
        """All that it is made of, apart from its ties."""
        shapes = {name: self.shape(name) for name in self.state}
        modules = {path: (type(m), _plain_attributes(m)) for path, m in self.modules.items()}
        configs = [_plain_attributes(config) for config in _configs_in(self._whole_config)]
        return shapes, modules, configs

    def _settings_after(self, edit: Callable[["MetaModel"], None]) -> Config:
        """The config.json, with whatever an edit does to a copy of the model's config."""
        scrap = MetaModel(self.kind, self.settings)
        before = copy.deepcopy(scrap._whole_config)
        edit(scrap)
        settings = copy.deepcopy(self.settings)
        _copy_changes(before, scrap._whole_config, settings)
        return settings


def _copy_changes(before: Any, after: Any, settings: Config) -> None:
    for key, value in vars(after).items():
        old = vars(before).get(key)
        if isinstance(value, transformers.PreTrainedConfig):
            # Older files have the language model's settings at their top.
            inner = settings[key] if isinstance(settings.get(key), dict) else settings
            _copy_changes(old, value, inner)
        elif value != old and not key.startswith("_"):
            settings[key] = value


def _configs_in(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _configs_in(value)


def _plain_attributes(owner: object) -> dict[str, object]:
    plain = bool | int | float | str
    return {k: v for k, v in vars(owner).items() if isinstance(v, plain) and k != TIE}


def _reads_setting(module_class: Any, setting: str) -> bool:
    """T5 and its kin scale their outputs in `forward` if the head is tied."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return code is not None and setting in (*code.co_names, *code.co_consts)
