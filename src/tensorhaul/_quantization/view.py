"""A catalog in which each quantised weight stands once, as its values."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tensorhaul._catalog.catalog import Catalog, Quantized
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import Advice, listing, printable, quote, warn
from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.arithmetic import rounded
from tensorhaul._compute.decoding import Blocks
from tensorhaul._compute.moves import swapped
from tensorhaul._compute.reshape import reshape
from tensorhaul._formats.base import damaged_tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.blocks import UNPACKERS
from tensorhaul._quantization import config, fused_scales, layers, schemes
from tensorhaul._quantization.conv1d import is_conv1d
from tensorhaul._quantization.parts import MisfitError, MissingPartError, Parts
from tensorhaul._quantization.schemes.base import Decoded, Scheme
from tensorhaul._quantization.schemes.fp8 import Fp8
from tensorhaul._read.leaves import expression_of

_AS_STORED = Advice("dequantize=False", "--no-dequantize")


class IncompleteError(UnsupportedError):
    """A quantised weight lacks one of its parts."""


class DecodedWeight(NamedTuple):
    """How a weight was decoded, and so how another is to be encoded."""

    scheme: Scheme
    parts: Parts
    is_transposed: bool


def of_blocks(catalog: Catalog, io: str) -> Catalog:
    """A view of a catalog with GGUF's blocks decoded."""
    tensors = dict(catalog.tensors)
    quantized = {}
    for file in catalog.files:
        for name, kind in file.table.blocks.items():
            stored = catalog.tensors[name]
            values: Expression = Blocks(expression_of(catalog, stored, io), kind)
            values = reshape(values, file.table.block_shapes.get(name, values.shape))
            quantized[name] = Quantized(kind.name, stored.nbytes)
            if kind.name in UNPACKERS:
                tensors[name] = StoredTensor.computed(name, values, stored.file, stored.offset)
            else:
                listed = msgspec.structs.replace(stored, shape=values.shape)
                tensors[name] = _refused(listed, f"it is {kind.name}, which is not decoded")
    view = catalog.showing(tensors, catalog.ties)
    view.quantized = quantized
    view.is_dequantized = True
    return view


def of_schemes(catalog: Catalog, models: Mapping[str, config.Model], io: str) -> Catalog:
    """As `of_scheme`, with each tensor decoded by the model that goes with its file."""
    distinct: list[config.Model] = []
    for model in models.values():
        if model not in distinct:
            distinct.append(model)
    if len(distinct) <= 1:
        return of_scheme(catalog, distinct[0] if distinct else config.Model(), io)
    tensors: dict[str, StoredTensor] = {}
    ties: dict[str, str] = {}
    quantized: dict[str, Quantized] = {}
    for model in distinct:
        own = {
            name: tensor
            for name, tensor in catalog.tensors.items()
            if models.get(tensor.file, distinct[0]) == model
        }
        part = of_scheme(catalog.showing(own, catalog.ties), model, io)
        if both := sorted(tensors.keys() & part.tensors.keys()):
            raise UnsupportedError(
                f"{printable(catalog.name)}: parts of {listing(both)} lie in folders whose configs "
                "differ; put the files in one folder"
            )
        tensors |= part.tensors
        ties |= part.ties
        quantized |= part.quantized
    places = {file: place for place, file in enumerate(models)}
    in_order = sorted(tensors.items(), key=lambda item: places.get(item[1].file, 0))
    view = catalog.showing(dict(in_order), ties)
    view.quantized = quantized
    view.is_dequantized = True
    return view


def of_scheme(
    catalog: Catalog, model: config.Model, io: str, decoded: dict[str, DecodedWeight] | None = None
) -> Catalog:
    """A view with each tensor decoded, refused, left out as a scale of activations, or kept.

    `decoded` is filled with the weights that are.
    """
    scheme = _scheme_of(catalog, model)
    kept = {
        name: tensor
        for name, tensor in catalog.tensors.items()
        if scheme is None
        or not (_is_runtime_scale(tensor, scheme) or scheme.is_left_over(name, catalog.tensors))
    }
    if isinstance(scheme, Fp8):
        block_rows = scheme.weight_block_size[0] if scheme.weight_block_size else None
        kept = fused_scales.taken_apart(catalog, kept, block_rows, io)
    found = layers.find(kept, has_config=scheme is not None)
    weights = _Weights(catalog, kept, model, scheme, found, io)
    # Some schemes store a weight's shape as a tensor, which takes a request to a server.
    threads = min((store.tuning().threads for store in catalog.stores.values()), default=1)
    for_each(list(found), lambda: weights.make, threads if threads > 8 else 1)
    if decoded is not None:
        decoded |= {name: weights.decoded[name] for name in found if name in weights.decoded}

    plain_names = {name: plain for plain, layer in found.items() for name in layer.values()}
    tensors = {}
    for name, tensor in kept.items():
        if name in plain_names:
            tensors[plain_names[name]] = weights.made[plain_names[name]]
        else:
            tensors[name] = tensor
    unchanged = kept.keys() - plain_names.keys()
    ties = {alias: name for alias, name in catalog.ties.items() if {alias, name} <= unchanged}
    view = catalog.showing(tensors, ties)
    view.quantized = {**catalog.quantized, **weights.quantized}
    view.is_dequantized = True
    return view


def _scheme_of(catalog: Catalog, model: config.Model) -> Scheme | None:
    """The config's scheme. Raises if it is not understood: no tensor is then known to be plain."""
    if model.settings is None:
        return None
    try:
        return schemes.from_settings(model.settings)
    except MisfitError as error:
        cure = "; load it with its own library, or pass " + _AS_STORED
        raise UnsupportedError(f"{printable(catalog.name)}: {error}" + cure) from None


def _is_runtime_scale(tensor: StoredTensor, scheme: Scheme) -> bool:
    """Whether the config says that it is for what the model computes, and its shape agrees."""
    if tensor.name.endswith(scheme.cache_offsets):  # as (batch, heads, tokens, channels)
        return len(tensor.shape) == 4 or math.prod(tensor.shape) == 1
    if tensor.name.rpartition(".")[2] not in scheme.runtime_scales:
        return False
    is_for_each_head = tensor.shape[1:] == (1, 1)
    return math.prod(tensor.shape) == 1 or is_for_each_head


class _Weights:
    """Makes each quantised weight of one checkpoint, from any thread."""

    def __init__(
        self,
        catalog: Catalog,
        tensors: Mapping[str, StoredTensor],
        model: config.Model,
        scheme: Scheme | None,
        found: dict[str, layers.Layer],
        io: str,
    ) -> None:
        self.made: dict[str, StoredTensor] = {}
        self.quantized: dict[str, Quantized] = {}
        self.decoded: dict[str, DecodedWeight] = {}
        self._catalog = catalog
        self._tensors = tensors
        self._model = model
        self._scheme = scheme
        self._layers = found
        self._io = io
        self._warnings = _Warnings(catalog.name)

    def make(self, name: str) -> None:
        stored = {part: self._tensors[key] for part, key in self._layers[name].items()}
        largest = max(stored.values(), key=lambda tensor: tensor.nbytes)
        if len(stored) == 1 and largest.refusal is not None:  # it has a reason of its own
            self.made[name] = msgspec.structs.replace(largest, name=name)
            return
        warn_of_weight = functools.partial(self._warnings.warn, name)
        parts = Parts(self._catalog, name, stored, io=self._io, warn=warn_of_weight)
        try:
            label, values = self._decode(name, parts)
        except MisfitError as error:
            cause = str(error)
            if isinstance(self._scheme, Fp8) and len(stored) == 1:
                cause = fused_scales.cause_of_refusal(name, self._tensors) or cause
            is_incomplete = isinstance(error, MissingPartError) and cause == str(error)
            kind = IncompleteError if is_incomplete else UnsupportedError
            self.made[name] = _refused(msgspec.structs.replace(largest, name=name), cause, kind)
            return
        values = rounded(values, self._model.dtype)
        self.made[name] = StoredTensor.computed(name, values, largest.file, largest.offset)
        self.quantized[name] = Quantized(label, sum(tensor.nbytes for tensor in stored.values()))

    def _decode(self, name: str, parts: Parts) -> Decoded:
        if parts.layer.endswith(".act.scales"):
            raise MisfitError("it scales an activation as the model runs, which no weight can hold")
        scheme = self._scheme or schemes.from_parts(parts)
        if scheme is None:
            raise MisfitError(
                f"it looks quantised, with {parts.found()}, but no config.json beside it has a "
                "quantization_config; if the model has one, put it there"
            )
        label, values = scheme.decode(parts)
        parts.check_all_used(scheme.activation_scales, values.shape)
        may_be_transposed = scheme.TRANSPOSES_CONV1D and len(values.shape) == 2
        architecture = self._model.architecture
        is_transposed = may_be_transposed and is_conv1d(parts.layer, architecture, parts.warn)
        self.decoded[name] = DecodedWeight(scheme, parts, is_transposed)
        return Decoded(label, swapped(values) if is_transposed else values)


class _Warnings:
    """Gives each warning once for a checkpoint, for the first tensor that it is true of."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._given: set[str] = set()
        self._lock = threading.Lock()

    def warn(self, name: str, message: str) -> None:
        with self._lock:
            is_new = message not in self._given
            self._given.add(message)
        if is_new:
            warn(f"{printable(self._source)}: tensor {quote(name)}, and perhaps others: {message}")


def _refused(
    tensor: StoredTensor, cause: str, kind: type[Exception] = UnsupportedError
) -> StoredTensor:
    where = f"{printable(tensor.file)}: tensor {quote(tensor.name)}"
    cure = "; select the other tensors, or get what is stored with " + _AS_STORED
    error = kind(f"{where}: {cause}" + cure)
    return damaged_tensor(tensor.name, DType.F32, tensor.shape, tensor.file, error, cause)
