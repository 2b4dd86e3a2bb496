"""Transposes the matrices of a checkpoint that may be quantised."""

import functools
import math
from collections.abc import Collection

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import Advice, printable, quote
from tensorhaul._compute.decoding import Scaled
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors
from tensorhaul._quantization import config, fused_scales, layers, schemes
from tensorhaul._quantization.parts import FLOAT8, MisfitError, Parts
from tensorhaul._read.leaves import Stored


def transposed(tensors: LazyTensors, names: Collection[str], source: str) -> LazyTensors:
    """The tensors, with the named matrices transposed. All have their stored names.

    A quantised weight takes its scales along, or is refused.
    """
    result = dict(tensors)
    made: dict[object, LazyTensor] = {}  # so that what is tied stays tied
    for name in _with_their_scales(tensors, names, source):
        tensor = tensors[name]
        result[name] = made.setdefault(tensor._expression.identity(), tensor.T)
    return result


def _with_their_scales(tensors: LazyTensors, names: Collection[str], source: str) -> set[str]:
    """The named matrices, and the scales that have to be transposed with them."""
    chosen = set(names)
    for name in names:
        if _holds_blocks(tensors[name]):
            raise _refusal(source, name, "its bytes are blocks that run along its rows")
        if scale := fused_scales.scale_of(name, tensors):
            raise _refusal(source, name, f"it shares {quote(scale)} with other experts")
    models_of = functools.cache(config.by_file)
    for plain, layer in layers.find(tensors, has_config=False).items():
        asked = [name for name in layer.values() if name in chosen]
        if not asked or _is_a_plain_matrix(layer):
            continue
        try:
            if layer.get("weight") not in asked:
                raise MisfitError(f"it is only a part of the quantised weight {quote(plain)}")
            if not _has_one_scale(layer, tensors):
                catalog = _catalog_of(tensors[plain])
                file = catalog.tensors[plain].file
                model = models_of(catalog).get(file, config.Model())
                _check_square_blocks(catalog, model, plain, layer)
        except MisfitError as error:
            raise _refusal(source, asked[0], str(error)) from None
        chosen.update(name for name in layer.values() if len(tensors[name].shape) == 2)
    return chosen


def _holds_blocks(tensor: LazyTensor) -> bool:
    stored = tensor._expression
    if not isinstance(stored, Stored):
        return False
    return any(stored.tensor.name in file.table.blocks for file in stored.catalog.files)


def _is_a_plain_matrix(layer: layers.Layer) -> bool:
    """Whether it is a narrow matrix with nothing to say that it is packed or scaled."""
    return layer.keys() == {"weight"}


def _has_one_scale(layer: layers.Layer, tensors: LazyTensors) -> bool:
    """Whether it is 8-bit floats whose other parts are single values, whatever the scheme."""
    others = [tensors[name] for part, name in layer.items() if part != "weight"]
    is_float8 = tensors[layer["weight"]].dtype in FLOAT8
    return is_float8 and all(math.prod(tensor.shape) == 1 for tensor in others)


def _catalog_of(tensor: LazyTensor) -> Catalog:
    if not isinstance(tensor._expression, Stored):
        raise MisfitError("no config says what its scales cover")
    return tensor._expression.catalog


def _check_square_blocks(
    catalog: Catalog, model: config.Model, plain: str, layer: layers.Layer
) -> None:
    """Raise unless the config would describe the transposed codes and scales as well."""
    if model.settings is None:
        raise MisfitError("no config says what its scales cover")
    scheme = schemes.from_settings(model.settings)
    stored = {part: catalog.tensors[name] for part, name in layer.items()}
    parts = Parts(catalog, plain, stored, io="read", warn=lambda message: None)
    values = scheme.decode(parts).values
    parts.check_all_used(scheme.activation_scales, values.shape)
    if not isinstance(values, Scaled) or values.shape != stored["weight"].shape:
        raise MisfitError("its codes are packed along its rows")
    height, width = values.tile
    is_whole = values.tile == values.shape
    if not is_whole and (height != width or height == 1):
        raise MisfitError("its scales are for rows or parts of rows, as its config says")


def _refusal(source: str, name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(source)}: {quote(name)} cannot be transposed as it is stored: {cause}; pass "
        + Advice("dequantize=True", "--dequantize")
    )
