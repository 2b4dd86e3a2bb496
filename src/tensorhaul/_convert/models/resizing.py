"""Gives a model the vocabulary and the labels that an adapter's saved tensors show."""

from collections.abc import Mapping

from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.models.meta_model import MetaModel
from tensorhaul._convert.models.model import Training


def fitted(meta: MetaModel, shapes: Mapping[str, Shape], training: Training) -> MetaModel:
    """The model in which the saved tensors, by their parameters' names, have these shapes."""
    first_misfit = _misfit(meta, shapes)
    try:
        meta = _with_saved_vocabulary(meta, shapes)
        meta = _with_saved_labels(meta, shapes, training)
    except Exception as error:  # a model's code can refuse a size in any way
        if first_misfit is None:
            raise
        raise _does_not_fit(meta, first_misfit, shapes, training) from error
    if (name := _misfit(meta, shapes)) is not None:
        raise _does_not_fit(meta, name, shapes, training)
    return meta


def not_saved(where: str, name: str, old: Shape, new: Shape) -> Exception:
    return ValueError(
        f"{where}: in training, {quote(name)} grew from {old} to {new}, but the adapter does not "
        "hold its new values. Merge it into the base as it was saved after that, or save the "
        "adapter with save_embedding_layers=True, and any further embedding in modules_to_save."
    )


def _misfit(meta: MetaModel, shapes: Mapping[str, Shape]) -> str | None:
    return next((name for name in shapes if shapes[name] != meta.shape(name)), None)


def _does_not_fit(
    meta: MetaModel, name: str, shapes: Mapping[str, Shape], training: Training
) -> Exception:
    return ValueError(
        f"{printable(training.source)}: its {quote(name)} of shape {shapes[name]} does not fit the "
        f"base's {meta.kind.__name__}, which has {meta.shape(name)}, with any vocabulary or "
        "labels. Merge it into the model that it was trained on."
    )


def _with_saved_vocabulary(meta: MetaModel, shapes: Mapping[str, Shape]) -> MetaModel:
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        tied = (other for name in meta.names_of(getter) for other in meta.ties_of(name))
        for name in filter(shapes.__contains__, tied):
            if shapes[name][:1] != meta.shape(name)[:1]:
                return meta.with_vocabulary(shapes[name][0])
    return meta


def _with_saved_labels(
    meta: MetaModel, shapes: Mapping[str, Shape], training: Training
) -> MetaModel:
    """PEFT records no labels, so they are numbered unless a config beside the adapter has them."""
    labels = _labels_in(training)
    name = _misfit(meta, shapes)
    count = shapes[name][0] if name is not None else len(meta.model.config.id2label or ())
    if labels and len(labels) == count:
        return meta.with_labels(labels)
    if name is None:
        return meta
    return meta.with_labels([f"LABEL_{number}" for number in range(count)])


def _labels_in(training: Training) -> list[str]:
    labels = training.config.get("id2label")
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        return []
    return [str(labels[str(number)]) for number in range(len(labels))]
