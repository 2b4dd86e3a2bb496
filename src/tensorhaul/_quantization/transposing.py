"""Transposes the matrices of a checkpoint that may be quantised."""

from collections.abc import Collection

from tensorhaul._read.lazy import LazyTensor, Tensors


def transposed(tensors: Tensors, names: Collection[str], source: str) -> Tensors:
    """The tensors, with the named matrices transposed. All have their stored names."""
    result = dict(tensors)
    made: dict[object, LazyTensor] = {}  # so that what is tied stays tied
    for name in names:
        tensor = tensors[name]
        result[name] = made.setdefault(tensor._expression.identity(), tensor.T)
    return result
