"""Gives a model the vocabulary and the labels that an adapter's saved tensors show."""

import contextlib
from collections.abc import Iterator, Mapping

from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.models.meta_model import MetaModel
from tensorhaul._convert.models.model import CLASSIFYING_TASKS, Config, Training

_SET_FOR_TRAINING = ("pad_token_id", "bos_token_id", "eos_token_id", "problem_type")


def fitted(meta: MetaModel, shapes: Mapping[str, Shape], training: Training) -> MetaModel:
    """The model in which the saved tensors, by their parameters' names, have these shapes."""
    name = _misfit(meta, shapes)
    with contextlib.suppress(Exception):  # a model's code can refuse a size in any way
        resized = _with_saved_vocabulary(meta, shapes)
        name = _misfit(resized, shapes)
        for settings in _settings_to_try(resized, shapes, training):
            with contextlib.suppress(Exception):
                result = resized.with_settings(settings) if settings else resized
                if _misfit(result, shapes) is None:
                    return result
    raise ValueError(
        f"{printable(training.source)}: its {quote(name)} does not fit the base's "
        f"{meta.kind.__name__}, with any vocabulary or labels. Merge it into the model that it was "
        "trained on, with the config that it was trained with."
    )


def not_saved(where: str, name: str, old: Shape, new: Shape) -> Exception:
    return ValueError(
        f"{where}: in training, {quote(name)} grew from {old} to {new}, but the adapter does not "
        "hold its new values. Merge it into the base as it was saved after that, or save the "
        "adapter with save_embedding_layers=True, and any further embedding in modules_to_save."
    )


def _misfit(meta: MetaModel, shapes: Mapping[str, Shape]) -> str | None:
    return next((name for name in shapes if shapes[name] != meta.shape(name)), None)


def _with_saved_vocabulary(meta: MetaModel, shapes: Mapping[str, Shape]) -> MetaModel:
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        tied = (other for name in meta.names_of(getter) for other in meta.ties_of(name))
        for name in filter(shapes.__contains__, tied):
            if shapes[name][:1] != meta.shape(name)[:1]:
                return meta.with_vocabulary(shapes[name][0])
    return meta


def _settings_to_try(
    meta: MetaModel, shapes: Mapping[str, Shape], training: Training
) -> Iterator[Config]:
    """PEFT records no labels, so they are numbered unless a config beside the adapter has them."""
    config = meta.model.config
    told = _settings_beside(training)
    if labels := _labels_in(training):
        yield {"problem_type": None} | _labelled(labels) | told
    name = _misfit(meta, shapes)
    if name is None and not _has_another_tasks_labels(meta, training):
        yield told
    growth = 0  # and not the number of rows, since a detector has one more than labels
    if name is not None and shapes[name]:
        growth = shapes[name][0] - meta.shape(name)[0]
    numbered = [f"LABEL_{number}" for number in range(len(config.id2label or ()) + growth)]
    yield {"problem_type": None} | _labelled(numbered) | told
    # A model of speech has a vocabulary only in its head.
    yield {"vocab_size": config.vocab_size + growth} | told


def _has_another_tasks_labels(meta: MetaModel, training: Training) -> bool:
    classes = list(map(str, meta.settings.get("architectures") or ()))
    was_classifier = any(name.endswith("Classification") for name in classes)
    return (
        training.task in CLASSIFYING_TASKS and was_classifier and meta.kind.__name__ not in classes
    )


def _settings_beside(training: Training) -> Config:
    """What a training script usually sets. A classifier finds a text's end by the padding."""
    return {key: training.config[key] for key in _SET_FOR_TRAINING if key in training.config}


def _labelled(labels: list[str]) -> Config:
    return {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }


def _labels_in(training: Training) -> list[str]:
    labels = training.config.get("id2label")
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        return []
    return [str(labels[str(number)]) for number in range(len(labels))]
